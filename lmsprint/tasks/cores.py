"""A map over all cores. It forks, as threads would mostly wait for the interpreter lock."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from lmsprint.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
JOB = 256  # items
FEW_JOBS = 16  # take less time than starting processes does
MAX_WORKERS = 32  # one process reads and writes for them all


class _Work(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]):
        self.function = function

    def __getitem__(self, job: list[Any]) -> list[Any] | InputError:
        try:
            return [self.function(item) for item in job]
        except InputError as error:  # raised, it would gain a traceback
            return error


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """In order, with few items in memory. Items and results must pickle. Whatever else `function`
    does, such as counting or saying something, is lost."""
    items = iter(items)
    jobs = iter(lambda: list(itertools.islice(items, JOB)), [])
    first = list(itertools.islice(jobs, FEW_JOBS))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, MAX_WORKERS) if len(first) == FEW_JOBS else 1
    # Here before the fork, so that the workers inherit whatever a first call sets up.
    yield from map(function, first[0] if first else [])
    rest, work = itertools.chain(first[1:], jobs), _Work(function)
    done: Iterable[Any] = map(work.__getitem__, rest)
    if workers > 1:
        done = DataLoader(
            work,
            batch_size=None,
            sampler=rest,
            num_workers=workers,
            collate_fn=lambda results: results,
            worker_init_fn=lambda _: os.environ.update(TOKENIZERS_PARALLELISM="false"),
            multiprocessing_context="fork",
            generator=torch.Generator(),  # leaves the run's random numbers alone
        )
    for results in done:
        if isinstance(results, InputError):
            raise results
        yield from results
