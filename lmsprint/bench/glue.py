"""An encoder's scores after fine-tuning: finetune.py on each task's folder, with each seed."""

import os
import queue
import shutil
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import finetune
from lmsprint.bench.measure import finished_run
from lmsprint.errors import InputError, say
from lmsprint.text.tables import find_tables, plain_name

GLUE = {  # by a folder's name: the figures of result.json whose mean is the task's score
    "cola": ("matthews",),
    "stsb": ("pearson", "spearman"),
    **dict.fromkeys(["mrpc", "qqp"], ("accuracy", "binary_f1")),
    **dict.fromkeys(["sst2", "mnli", "qnli", "rte", "wnli"], ("accuracy",)),
}


def task_folders(paths: Sequence[str]) -> dict[str, Path]:
    """By their names. A folder that holds GLUE's folders stands for those."""
    tasks: dict[str, Path] = {}
    for path in (Path(path).expanduser().resolve() for path in paths):
        if not path.is_dir():
            raise InputError(f"--tasks takes folders of labelled files, and {path} is none")
        inner = [x for x in sorted(path.iterdir()) if x.is_dir() and plain_name(x.name) in GLUE]
        for folder in inner or [path]:
            if tasks.setdefault(folder.name, folder) != folder:
                raise InputError(f"{folder} and {tasks[folder.name]} share a name; rename one")
    return tasks


def task_flags(folder: Path) -> list[str]:
    words, name = ["--train_data", str(folder)], plain_name(folder.name)
    if name == "stsb":
        words += ["--task", "regress"]
    if name == "cola" and find_tables(str(folder))[0].suffix == ".tsv":  # GLUE's has no header
        words += ["--text_field", "4", "--label_field", "2"]
    return words


def free_devices() -> queue.Queue[dict[str, str]]:
    """An environment for each GPU that shows only that one; or one for the CPU."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    free = queue.Queue[dict[str, str]]()
    for device in visible.split(",")[:count] or [""]:
        free.put(os.environ | {"CUDA_VISIBLE_DEVICES": device})
    return free


def task_scores(
    model: str, tasks: dict[str, Path], seeds: int, home: Path, words: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """A row for each task. `words` are more flags for finetune.py. Finished runs are kept."""
    free, flags = free_devices(), {name: task_flags(folder) for name, folder in tasks.items()}

    def tuned(name: str, seed: int) -> dict[str, Any]:
        folder, environment = home / name / f"seed_{seed}", free.get()
        say(f"tuning on {name} with seed {seed} into {folder}")
        # With one validation, no checkpoint is chosen on the set that is scored.
        command = [sys.executable, finetune.__file__, "--base_model", model, *flags[name]]
        command += ["--valid_loss_every", "0", "--export", "false", *words]
        try:
            result = finished_run(command, seed, folder, environment)
        finally:
            free.put(environment)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        return result

    with ThreadPoolExecutor(free.qsize()) as pool:
        try:
            runs = {name: [pool.submit(tuned, name, i) for i in range(seeds)] for name in tasks}
            for name in tasks:
                yield task_row(name, [run.result() for run in runs[name]])
        finally:
            pool.shutdown(cancel_futures=True)


def task_row(name: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    own = next(metric for metric in ("accuracy", "spearman", "f1") if metric in results[0])
    metrics = [m for m in GLUE.get(plain_name(name), ()) if m in results[0]] or [own]
    scores = [statistics.fmean(result[metric] for metric in metrics) for result in results]
    return {
        "task": name,
        "metric": " and ".join(metrics),
        "score": statistics.fmean(scores),
        "its deviation": statistics.stdev(scores) if scores[1:] else None,
        "details": {"scores": scores, "results": results},
    }
