#!/usr/bin/env bash
# Takes a triton-omni command, serve's flags alone, or any other program.
set -euo pipefail

case "${1:-}" in
--help | --version) exec triton-omni "$@" ;;
"" | -*) set -- serve "$@" ;;
esac

case "$1" in
serve)
    shift
    if [[ -n "${REQUIRE_MODEL:-}" && ! " $* " =~ \ --(model[\ =]|help\ ) ]]; then
        echo "triton-omni: error: this image needs --model, such as --model ByteDance-Seed/BAGEL-7B-MoT" >&2
        exit 2
    fi
    # A published port does not reach the container's loopback. A later --host wins.
    # With an API key, this opens the OpenAI port only.
    exec triton-omni serve --host 0.0.0.0 "$@"
    ;;
batch | bench | doctor | export | generate | health | migrate | repository) exec triton-omni "$@" ;;
*) exec "$@" ;;
esac
