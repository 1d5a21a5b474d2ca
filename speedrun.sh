#!/usr/bin/env bash
# Installs what is missing, then runs train_mlm.py on every GPU, or on the CPU. Flags pass through.
set -euo pipefail
home=$(dirname "$0")
"$home/install.sh" bench # with all that the README's other commands need
python="$home/.venv/bin/python"
gpus=0
if command -v nvidia-smi >/dev/null; then
  gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
fi
if ((gpus > 1)); then
  # Without the `--`, torchrun takes some of the script's flags for abbreviations of its own.
  exec "$python" -m torch.distributed.run --standalone --nproc_per_node="$gpus" -- "$home/train_mlm.py" "$@"
fi
exec "$python" "$home/train_mlm.py" "$@"
