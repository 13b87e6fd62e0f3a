#!/usr/bin/env bash
# Runs a command with Debian's Python for 64-bit Arm, under qemu, with the oldest torch and llvmlite that we support.
# Usage: arm.sh UV FOLDER ARGUMENT...   It sets FOLDER up at first use, and needs a Debian 12 host.
set -euo pipefail
uv=$1 folder=$(realpath -m "$2") && shift 2
root=$folder/root

install() {
    "$uv" pip install --quiet --target "$root/usr/lib/python3/dist-packages" \
        --python-platform aarch64-manylinux_2_28 --python-version 3.11 "$@"
}

if [ ! -e "$folder/ready" ]; then
    command -v qemu-aarch64-static >/dev/null || { apt-get update -qq && apt-get install -qq -y qemu-user-static >/dev/null; }
    mkdir -p "$folder"/apt/{lists,archives}/partial "$root" && touch "$folder/apt/status"
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
        -oDir::State="$folder/apt" -oDir::State::status="$folder/apt/status" -oDir::Cache="$folder/apt")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6 libgomp1 zlib1g
    for package in "$folder"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
    # Python takes this script for its own executable, so the processes that it starts are emulated too.
    printf '#!/bin/sh\nexec qemu-aarch64-static -cpu neoverse-n1 -L "%s" -0 "$0" "%s" "$@"\n' \
        "$root" "$root/usr/bin/python3.11" >"$root/usr/bin/python"
    chmod +x "$root/usr/bin/python"
    install 'torch==2.6.0' 'llvmlite==0.45.*' pytest '.[segment]'
    touch "$folder/ready"
fi
install --no-deps --reinstall .
exec "$root/usr/bin/python" "$@"
