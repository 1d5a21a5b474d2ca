"""faulty_ranks.py RUNS: decoder runs in which the last rank alone meets faults, on a CPU."""

import json
import os
import sys

import torch
from torch._dynamo.exc import BackendCompilerFailed

import finetune_decoder
from lmsprint.devices import start_world


def faulty_compile(broken, most_tokens):
    """In place of torch.compile. It compiles nothing."""

    def compile(forward, **_):
        if getattr(forward, "__name__", None) != "forward":  # masks and RoPE tables are no block
            return forward

        def run(block, x, *more):
            if not torch.is_grad_enabled():  # validation is never compiled
                return forward(block, x, *more)
            if len(x) > most_tokens:
                raise torch.OutOfMemoryError("CUDA out of memory")
            if broken:
                raise BackendCompilerFailed(compile, RuntimeError("no compiler"), None)
            return forward(block, x, *more)

        return run

    return compile


if __name__ == "__main__":
    with start_world() as world:
        last = int(os.environ["RANK"]) == world.size - 1
        for broken, words in json.loads(sys.argv[1]):
            torch.compile = faulty_compile(broken and last, 64 if last else 10**9)
            assert finetune_decoder.finetune(*finetune_decoder.configure(words), world) == 0
            world.gather(None)
