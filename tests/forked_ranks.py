"""forked_ranks.py RANKS SCRIPT FLAG...: torchrun's job, with one import of torch for all ranks."""

import gc
import os
import runpy
import signal
import sys

import torch._dynamo  # noqa: F401

import finetune_decoder  # noqa: F401  (and with it, torch's parallel engines)

_, count, *sys.argv = sys.argv
ranks = set()
gc.freeze()  # or each rank would look over, and so copy, all that was imported
for rank in range(int(count)):
    if not (child := os.fork()):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    ranks.add(child)

while ranks:
    child, status = os.wait()
    ranks.remove(child)
    if status:
        for other in ranks:
            os.kill(other, signal.SIGKILL)
        sys.exit(1)
