#!/usr/bin/env bash
# Creates .venv with a torch that fits the driver, and the dependencies. Usage: ./install.sh [extra]
set -euo pipefail
cd "$(dirname "$0")"
torch=torch==2.13.0
triton="triton==3.7.*; sys_platform == 'linux'" # as that torch's CUDA builds bring, for tests too
stamp=".venv/installed-${1:-base}"
wanted=$(cat pyproject.toml install.sh | cksum)
[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || exit 0

if [ ! -x .venv/bin/pip ]; then
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
    [ -n "$python" ] || { echo "error: found no Python 3.11 or newer; name one with PYTHON=" >&2; exit 2; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv .venv
fi

gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) || gpus=
if [ -n "$gpus" ] && [ "${CUDA_VISIBLE_DEVICES-all}" != "" ]; then
  # Triton builds its launcher with these. Without it a GPU trains uncompiled, 4 or 5 times slower.
  headers=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
  if ! command -v "${CC:-gcc}" >/dev/null && { [ -n "${CC:-}" ] || ! command -v clang >/dev/null; }; then
    echo "error: Triton needs a C compiler; install gcc (apt install build-essential), or set CC" >&2
    exit 2
  elif [ ! -f "$headers/Python.h" ]; then
    echo "error: Triton needs $headers/Python.h; install Python's headers (apt install python3-dev)" >&2
    exit 2
  fi
fi

# Python compiles the few files that it imports; pip would take a minute over all of them.
echo "installing into .venv; the first time takes a few minutes" >&2
if ! .venv/bin/python -c 'import torch' 2>/dev/null; then
  # The default wheels need a CUDA 13 driver (version 580 or newer) and compute capability 7.5.
  # Of the CUDA 12 builds, only 12.6's go below 7.5, and only torch 2.11's reach 10 and above.
  build=("$torch" "$triton")
  cu126=("$torch" --index-url https://download.pytorch.org/whl/cu126)
  if [[ $gpus =~ ,\ ([1-6]\.|7\.[0-4]) ]]; then
    build=("${cu126[@]}")
  elif [[ $gpus =~ ^([0-9]+)[0-9.]*,\ ([0-9]+) ]] && ((BASH_REMATCH[1] < 580)); then
    build=("${cu126[@]}")
    ((BASH_REMATCH[2] < 10)) || build=(torch==2.11.0 --index-url https://download.pytorch.org/whl/cu128)
  fi
  .venv/bin/pip install --quiet --no-compile "${build[@]}" >&2
fi
packages=(--editable ".${1:+[$1]}")
# The tests run kernels in Triton's interpreter. In torch 2.11's Triton, it fails with numpy 2.4.
triton_version=$(.venv/bin/python -c 'import triton; print(triton.__version__)' 2>/dev/null) || true
if [[ ${1:-} == test && $triton_version == 3.6.* ]]; then
  packages+=("numpy<2.4")
fi
.venv/bin/pip install --quiet --no-compile "${packages[@]}" >&2
echo "$wanted" >"$stamp"
