"""How earlier releases chose files, a BPE's sample and held-out text. Their runs resume only on
the same data."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError
from lmsprint.old_runs import kept_run
from lmsprint.text.earlier import base_folder
from lmsprint.text.paths import (
    DATASET_PREFIX,
    RAW_SUFFIXES,
    download_from_dataset,
    is_saved_split,
    list_dataset,
    parse_address,
)

NOT_DATA = re.compile(
    r"\..*|(readme|licen[sc]e)\.\w+|merges\.txt|(tokenizer.*|vocab|config|dataset_infos?|labels)\.json",
    re.IGNORECASE,
)


def follows_old_release(flags: Any) -> bool:
    """Whether release 0.1 or 0.2 began this run, its sweep or its base's run. Those held out other
    text, which must stay held out."""
    runs = [kept_run(base / "run.json", {})] if (base := base_folder(flags)) else []
    if name := vars(flags).get("output_dir"):
        folder = Path(name).expanduser()
        sweeps = [home for home in (folder, folder.parent) if (home / "sweep.json").exists()]
        paths = [folder / "run.json", *(run for home in sweeps for run in home.glob("*/run.json"))]
        runs += [kept_run(path, vars(flags)) for path in paths]
    return any(run and "release" not in run for run in runs)


def find_files(pattern: str) -> list[Path]:
    """The files of all splits. 0.1 unpacked only gzip, and its `*` crossed the Hub's folders."""
    if pattern.startswith(DATASET_PREFIX):
        repo, revision, wanted = parse_address(pattern)
        names = [wanted]
        if set(wanted) & set("*?[") or not Path(wanted).suffix:
            names = sorted(list_dataset(repo, revision, ""))
            names = [n for n in names if fnmatch(n, wanted or "*") or n.startswith(f"{wanted}/")]
        files = [download_from_dataset(pattern, name) for name in _data_only(names)]
    elif is_saved_split(path := Path(pattern).expanduser()) or os.path.isfile(path):
        files = [path]
    else:
        root = next(part for part in (path, *path.parents) if os.path.exists(part))
        names = sorted(glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
        matches = [root / name for name in names if not NOT_DATA.fullmatch(Path(name).name)]
        files = [file for match in matches for file in _under(match)]
    if not files:
        raise InputError(f"no data files at {pattern}; check the path")
    return files


def _under(path: Path) -> list[Path]:
    inside = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    visible = [str(file) for file in inside if not any(part[0] == "." for part in file.parts)]
    return [path / name for name in _data_only(visible)] if path.is_dir() else [path]


def _data_only(names: Sequence[str]) -> list[str]:
    usable = [name for name in names if not NOT_DATA.fullmatch(Path(name).name)]
    shards = [name for name in usable if name.lower().endswith(".bin")]
    return shards or [n for n in usable if n.lower().removesuffix(".gz").endswith(RAW_SUFFIXES)]


def sample_texts(
    files: Sequence[Path], documents_in: Callable[[Path], Iterable[Iterable[str]]]
) -> Iterator[str]:
    """Text to train a BPE on: equal shares from the starts of at most 256 files."""
    chosen = files[:: -(-len(files) // 256)]
    for path in chosen:
        left = 2**25 // len(chosen)
        for block in itertools.chain.from_iterable(documents_in(path)):
            yield from (block[i : i + 4096] for i in range(0, min(left, len(block)), 4096))
            if (left := left - len(block)) <= 0:
                break
