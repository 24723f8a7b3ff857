#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing.
set -euo pipefail

is_installed() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }

if ! command -v apt-get >/dev/null; then
    echo "no apt-get here; this needs what Debian calls $*" >&2
    exit 0
fi
missing=()
for package in "$@"; do
    is_installed "$package" || is_installed "${package}t64" || missing+=("$package") # t64: newer releases' name
done
[ "${#missing[@]}" -gt 0 ] || exit 0

as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
