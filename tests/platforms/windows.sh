#!/usr/bin/env bash
# Runs a command with Python for Windows, under Wine.
# Usage: windows.sh UV FOLDER ARGUMENT...   It sets FOLDER up at first use, and needs micromamba and a Debian 12 host.
set -euo pipefail
uv=$1 folder=$(realpath -m "$2") && shift 2
python=$folder/python

export WINEPREFIX=$folder/wine WINEPATH=$python/Library/bin WINEDEBUG=-all
# Nothing asks to be installed, and a crash waits for no debugger. The C and C++ runtimes are Microsoft's, which
# come with this Python: Wine's own know no UTF-8 file names, and corrupt the heap whenever torch raises an error.
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;vcruntime140,vcruntime140_1,msvcp140,ucrtbase=n'
export LC_ALL=C.UTF-8        # for Wine's file names. Python still gets a Western code page.
export KMP_AFFINITY=disabled # or Intel's OpenMP aborts

install() {
    "$uv" pip install --quiet --target "$python/Lib/site-packages" \
        --python-platform x86_64-pc-windows-msvc --python-version 3.11 "$@"
}

if [ ! -e "$folder/ready" ]; then
    command -v wine >/dev/null || { apt-get update -qq && apt-get install -qq -y --no-install-recommends wine wine64 >/dev/null; }
    micromamba create --quiet --yes --prefix "$python" --platform win-64 --override-channels -c conda-forge python=3.11
    # These releases of torch and NumPy are known to run under Wine 8.
    install 'torch==2.8.0' 'numpy==1.26.4' pytest '.[segment]'
    touch "$folder/ready"
fi
install --no-deps --reinstall .
# Python under Wine needs its three streams to be pipes.
: | wine "$python/python.exe" "$@" 2>&1 | cat
