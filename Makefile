# A target does its own set-up, in .venv, unless it says otherwise.

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PERF_ANALYZER := .venv/perf/perf_analyzer
LITELLM := .venv/litellm/.ready
MOONCAKE := .venv/.mooncake
TENSORRT := .venv/tensorrt/.ready
FRONT_ENDS := .venv/front-ends/.ready
GPU_KIT_PYTHON ?= 3.12
# With USE_UV set, uv installs all but torch. It is quicker than pip, but it ignores pip's configuration.
UV_INSTALL := $(BIN)/uv pip install --quiet --python
INSTALL := $(if $(USE_UV),$(UV_INSTALL) $(BIN)/python,$(BIN)/python -m pip install --quiet)
PIP_ALONE := $(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade
FRONT_END_TESTS ?= tests/smoke tests/system/faults/test_drain.py \
	$(patsubst %,tests/system/requests/test_%.py,refusals triton_clients text images cancellation overload)
TESTS ?= tests/smoke tests/integration tests/unit
# tests/support/scheduling.py groups the tests by their server, and sorts the groups.
GROUPED := --dist loadgroup --no-loadscope-reorder --durations 25
# Tests often wait for a server or a time limit, so there are more workers than cores.
WORKERS := --numprocesses 3 $(GROUPED)

.PHONY: setup demo playground lint configs test test-system test-cluster test-all cluster-setup transfers
.PHONY: gpu-kit gpu-check gpu-budget gpu-test image-test perf soak tensorrt-setup test-front-ends

setup: $(READY)

# Another Python must not take over an environment that exists.
# torch comes first and pinned, so that nothing else picks its version.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 $(if $(USE_UV),uv)
	$(INSTALL) --editable '.[dev]'
	touch $@

$(PERF_ANALYZER): | $(READY)
	$(BIN)/python build_scripts/fetch_perf_analyzer.py $(@D)

# In an environment of its own, as it would downgrade packages in ours.
$(LITELLM): | $(READY)
	$(PYTHON) -m venv --without-pip $(@D)
	$(if $(USE_UV),$(UV_INSTALL) $(@D)/bin/python,$(BIN)/python -m pip --python $(@D)/bin/python install --quiet) \
		--no-compile litellm==1.114.2
	touch $@

$(MOONCAKE): $(READY)
	$(INSTALL) --editable '.[mooncake]'
	touch $@

# Each in a folder of its own, off the path: the versions own the same files, and other tests need them absent.
$(TENSORRT): | $(READY)
	$(PIP_ALONE) --target $(@D)/rtx tensorrt-rtx-cu13-libs==1.7.1.116 tensorrt-rtx-cu13-bindings==1.7.1.116
	$(PIP_ALONE) --target $(@D)/10.14 tensorrt-cu13-bindings==10.14.1.48.post1
	$(PIP_ALONE) --target $(@D)/11.4 tensorrt-cu13-bindings==11.4.0.106
	touch $@

# The wheel needs Python 3.12, glibc 2.38 and a recent libstdc++, whatever the host has.
$(FRONT_ENDS): | $(READY)
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		python=3.12.15 sysroot_linux-64=2.39 libstdcxx=16.2.0
	$(PIP_ALONE) --target $(@D)/lib/python3.12/site-packages --python-version 3.12 \
		--ignore-requires-python --platform manylinux_2_39_x86_64 tritonfrontend==2.73.0
	touch $@

tensorrt-setup: $(TENSORRT)

cluster-setup: $(MOONCAKE)
	bash build_scripts/apt_install.sh iproute2 util-linux mount libibverbs1 libcurl4 libnuma1

demo: $(READY)
	$(BIN)/python -m triton_omni.cli.demo output/demo.png

playground: $(READY)
	$(BIN)/triton-omni serve --openai-port 8080 $(SERVE_FLAGS)

test: $(READY)
	$(BIN)/python -m pytest $(TESTS) $(WORKERS)

# These wait longest, for time-outs and unloads.
test-system: $(READY) $(PERF_ANALYZER) $(LITELLM) $(TENSORRT)
	$(BIN)/python -m pytest tests/system --numprocesses 4 $(GROUPED)

# The GPU checks only compute, so they run beside the system tests, which wait. With CI set, root is required.
# gpu-check runs tests/gpu, in Triton's interpreter if there is no GPU. Its part `served` runs in test-system,
# `neighbours` has run in test, and `fused` stands for the four parts that time.
test-all: test $(PERF_ANALYZER) $(LITELLM) $(TENSORRT)
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 test-system gpu-budget gpu-check \
		GPU_CHECK_FLAGS="--skip served neighbours plain fp8 int8 --time-scale 3 $(GPU_CHECK_FLAGS)"
	$(if $(CI)$(filter 0,$(shell id -u)),$(MAKE) test-cluster,@echo "test-cluster is left out: it needs root")
	@if $(PYTHON) -m pip show --quiet tensorrt-llm 2>/dev/null; then $(MAKE) gpu-test; \
		else echo "gpu-test is left out: it needs TensorRT-LLM"; fi

# Hosts are network namespaces, so these two need root. With CI set, a test that cannot run fails.
test-cluster: cluster-setup
	CI=true $(BIN)/python -m pytest tests/cluster $(WORKERS)

transfers: cluster-setup
	$(BIN)/python -m tests.cluster.transfers

# Triton 2.73's HTTP, gRPC and metrics front ends on the bundled core. It needs micromamba, so CI leaves it out.
test-front-ends: $(READY) $(FRONT_ENDS)
	$(BIN)/python -m tests.system.front_ends $(dir $(FRONT_ENDS)) $(FRONT_END_TESTS) $(WORKERS)

# Builds the CPU image and draws with it. It takes minutes, so neither `make test` nor CI runs it.
image-test: $(READY)
	$(BIN)/python -m pytest tests/system/deployment/image_check.py

# The Triton server, and what else an offline x86-64 GPU host with torch and the usual model libraries lacks.
gpu-kit:
	$(PYTHON) -m build_scripts.gpu_kit $(GPU_KIT_PYTHON)

# It installs nothing, so that it runs offline: in .venv if there is one, else in the host's Python with the kit.
gpu-check:
ifneq ($(wildcard $(READY)),)
	$(BIN)/python -m build_scripts.gpu_check $(GPU_CHECK_FLAGS)
else
	$(PYTHON) -m build_scripts.gpu_check $(if $(wildcard .gpu-kit),--kit) $(GPU_CHECK_FLAGS)
endif

gpu-budget: $(READY)
	TRITON_INTERPRET=0 $(BIN)/python -m build_scripts.gpu_budget
	TRITON_INTERPRET=0 $(BIN)/python -m build_scripts.gpu_budget.memory

# Not in .venv: TensorRT-LLM comes with the GPU image's own Python and torch.
gpu-test:
	$(PYTHON) -m tests.gpu.real_libraries

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

configs: $(READY)
	$(BIN)/python -m build_scripts.model_configs

perf: $(READY) $(PERF_ANALYZER)
	$(BIN)/python build_scripts/perf.py --analyzer $(PERF_ANALYZER) $(PERF_FLAGS)

soak: $(READY)
	$(BIN)/python -m tests.system.soak $(SOAK_FLAGS)
