#!/usr/bin/env bash
# The install steps of both images, into the python3 on PATH, which already has torch.
# They are two, so that a change to the code does not install the dependencies again.
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PIP_DISABLE_PIP_VERSION_CHECK=1

case "${1:-}" in
dependencies)
    apt-get update
    # The libraries are Mooncake's. A base's own RDMA stack stays as it is.
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends --no-upgrade \
        tini ibverbs-providers libcurl4 libibverbs1 libnuma1 \
        ${FUSED_KERNELS:+gcc libc6-dev python3-dev} # the kernel language builds its launchers in C, at start
    rm -rf /var/lib/apt/lists/*

    groupadd --gid 10001 omni
    useradd --uid 10001 --gid omni --create-home --no-log-init omni
    install -d -o omni -g omni /home/omni/.cache # a volume mounted here takes this owner

    lists=$(mktemp -d)
    python3 -m pip install packaging
    python3 docker/requirements.py pyproject.toml "$lists"
    python3 -m pip install --requirement "$lists/requirements.txt" --constraint "$lists/constraints.txt"
    rm -r "$lists"
    python3 -c "import mooncake.store" # a missing library must fail the build, and not a deployment
    if python3 -m pip show --quiet tensorrt-llm 2>/dev/null; then # importing that itself needs a GPU
        python3 -c "from openai.types.responses.response_content_part_added_event import PartReasoningText"
        python3 -c "import llguidance.torch; llguidance.LLMatcher, llguidance.LLTokenizer"
    fi
    if [ -n "${FUSED_KERNELS:-}" ]; then
        python3 -c "import triton; triton.knobs.nvidia.ptxas.path" # and so must a missing compiler
    fi
    ;;
package)
    chmod -R a+rX . # whatever the checkout's umask was
    python3 -m pip install --no-deps .
    triton-omni --version
    ;;
*)
    echo "usage: install.sh dependencies|package" >&2
    exit 2
    ;;
esac
