"""--minutes: chooses a run's number of steps, by timing a rehearsal that is then thrown away.

The run itself never reads the clock. It is the run that --num_steps gives for the chosen number.
"""

import gc
import itertools
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from data import plan_steps
from lmsprint.devices import World
from lmsprint.errors import say
from lmsprint.old_runs import kept_run
from lmsprint.training import folder
from lmsprint.training.run import run_identity

Flags = TypeVar("Flags", bound=Any)
TakeSteps = Callable[[int], Iterator[Any]]  # from the given step on, it trains one for each item
REHEARSED_STEPS = 512  # the length over which a rehearsal's schedules run
BURST_STEPS, BURST_SECONDS = 8, 0.25  # the most that is timed at one place in the schedules
FEWEST_PLACES, MOST_PLACES = 5, 32
BUDGET_SHARE = 1 / 3  # of --minutes, after which a rehearsal times no more places


def with_chosen_steps(
    flags: Flags, config: Any, world: World, rehearse: Callable[[Flags], TakeSteps]
) -> Flags:
    """The flags with the --num_steps that take --minutes. All ranks call this. `rehearse` starts
    and warms up a model of its own under the flags that it is given."""
    if not flags.minutes:
        return flags
    flags = replace(flags, epochs=None, min_epochs=None)
    folder.refuse_foreign(flags.output_path, flags.overwrite_output_dir, flags.base_model)
    if steps := world.gather(_chosen_earlier(flags, config))[0]:
        return replace(flags, num_steps=steps)
    say(f"timing a rehearsal, to choose the steps for --minutes {flags.minutes:g}")
    steps, budget = REHEARSED_STEPS, 60 * flags.minutes
    # Schedules are shares of the run, so the mean cost of a row is the same at any length. Only a
    # batch that grows over a fixed number of tokens needs rehearsing at about the right length.
    for _ in range(3 if flags.batch_ramp_tokens else 1):
        trial = replace(flags, num_steps=max(2, steps), max_epochs=None)
        seconds = mean_step_seconds(rehearse(trial), trial.num_steps, budget, world)
        gc.collect()
        torch.cuda.empty_cache()
        rows_a_step = plan_steps(trial, 2**31)[-1].stop / trial.num_steps
        rows = max(1, round(rows_a_step * budget / seconds))
        steps = len(plan_steps(replace(trial, epochs=1), rows))  # an epoch of just those rows
    say(f"--minutes {flags.minutes:g} is --num_steps {steps}, which repeats this run exactly")
    return replace(flags, num_steps=steps)


def _chosen_earlier(flags: Any, config: Any) -> int | None:
    """The steps of the run in --output_dir, unless this command is going to replace that run."""
    path, overwrite = flags.output_path, flags.overwrite_output_dir
    run = kept_run(path / "run.json", vars(flags)) if path and folder.has_begun(path) else {}
    if not run or (folder.is_edited(run) and (overwrite or not folder.has_checkpoint(path))):
        return None
    now = json.loads(json.dumps(vars(flags) | (vars(config) if config else {})))
    names = {name[2:] for name in run_identity(now, {})} - {"num_steps", "vocab_size"}
    names |= {"train_data", "tokenizer", "train_bpe", "base_model"}
    was = folder.logged_settings(path)
    if overwrite and any(was.get(name) != now.get(name) for name in names):
        return None
    return run.get("identity", {}).get("--num_steps")


def mean_step_seconds(take_steps: TakeSteps, num_steps: int, budget: float, world: World) -> float:
    """Windows, batches and the softmax grow during a run, so steps are timed at both of its ends,
    and then wherever the mean is least certain. Every rank gets the same result."""

    def burst(first: int, count: int) -> float:
        steps = take_steps(first)
        next(steps)  # which waits for the loader to start
        world.synchronize()
        began = time.perf_counter()
        for _ in itertools.islice(steps, count):
            pass
        world.synchronize()
        return max(world.gather(time.perf_counter() - began)) / count

    count = int(np.clip(BURST_SECONDS / burst(0, 1), 1, min(BURST_STEPS, num_steps - 1)))
    last = num_steps - 1 - count
    timed = {first: burst(first, count) for first in sorted({0, last})}
    while len(timed) < min(MOST_PLACES, last + 1):
        spent = (count + 1) * sum(timed.values())
        if len(timed) >= FEWEST_PLACES and spent > BUDGET_SHARE * budget:
            break
        # Two equal times may still be noise, so a wide gap always counts for something.
        doubt = {
            (a + b) // 2: (b - a) * (abs(timed[b] - timed[a]) + 0.1 * timed[a])
            for a, b in itertools.pairwise(sorted(timed))
            if b - a > 1
        }
        middle = max(doubt, key=doubt.__getitem__)
        timed[middle] = burst(middle, count)
    firsts, seconds = zip(*sorted(timed.items()), strict=True)
    # A step of a new shape may stall once. The median of three places drops that, and keeps a ramp.
    smooth = np.median([seconds[:1] + seconds[:-1], seconds, seconds[1:] + seconds[-1:]], axis=0)
    return float(np.interp(range(num_steps), np.add(firsts, (count + 1) / 2), smooth).mean())
