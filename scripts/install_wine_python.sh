#!/usr/bin/env bash
# Installs a Windows build of Python, with Tilewright's dependencies, for tests/windows to run
# under Wine. It needs wine, micromamba and Python 3.11 or later. All goes into build/wine.
set -euo pipefail
cd "$(dirname "$0")/.."
root="$PWD/build/wine"
rm -rf "$root"

# Python 3.12 calls a function that Wine 8 lacks.
micromamba create --quiet --yes --platform win-64 --prefix "$root/python" --channel conda-forge \
    --no-pyc python=3.11

# pip judges markers by this system, so it would leave out colorama, which only Windows needs.
# Later versions of typer load a library that Wine 8 lacks.
python3 -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    python3 -m pip install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts \
        --target "$root/python/Lib/site-packages" --upgrade \
        --platform win_amd64 --python-version 3.11 --only-binary=:all: \
        --requirement /dev/stdin colorama onnxruntime pytest typer==0.18.0
TILEWRIGHT_AHEAD="" python3 -m pip install --quiet --disable-pip-version-check --no-compile \
    --no-deps --target "$root/python/Lib/site-packages" --upgrade .

# Without the overrides, Wine would offer to download .NET and a browser engine.
export WINEPREFIX="$root/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml="
wine winecfg -v win10
wineserver --wait
