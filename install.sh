#!/usr/bin/env bash
# Creates .venv with a torch that fits the driver, and the dependencies. Usage: ./install.sh [extra]
set -euo pipefail
cd "$(dirname "$0")"
torch=torch==2.13.0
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

# Python compiles the few files that it imports; pip would take a minute over all of them.
echo "installing into .venv; the first time takes a few minutes" >&2
if ! .venv/bin/python -c 'import torch' 2>/dev/null; then
  # The default wheels need a CUDA 13 driver (version 580 or newer) and compute capability 7.5.
  # Of the CUDA 12 builds, only 12.6's go below 7.5, and only torch 2.11's reach 10 and above.
  gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) || true
  build=("$torch")
  cu126=("$torch" --index-url https://download.pytorch.org/whl/cu126)
  if [[ $gpus =~ ,\ ([1-6]\.|7\.[0-4]) ]]; then
    build=("${cu126[@]}")
  elif [[ $gpus =~ ^([0-9]+)[0-9.]*,\ ([0-9]+) ]] && ((BASH_REMATCH[1] < 580)); then
    build=("${cu126[@]}")
    ((BASH_REMATCH[2] < 10)) || build=(torch==2.11.0 --index-url https://download.pytorch.org/whl/cu128)
  fi
  .venv/bin/pip install --quiet --no-compile "${build[@]}" >&2
fi
.venv/bin/pip install --quiet --no-compile --editable ".${1:+[$1]}" >&2
echo "$wanted" >"$stamp"
