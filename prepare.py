"""Tokenize text, JSON, CSV and Parquet files into shards, on all cores.

    python prepare.py FILE... --output_dir DIR [--tokenizer gpt2 | --train_bpe 8192]
    python prepare.py train.csv --output_dir DIR --tokenizer BASE_MODEL --task classify

Prints one JSON object: documents, tokens, skipped, and the sha256 of the token stream.
"""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lmsprint import hub
from lmsprint.errors import InputError, clean_exit
from lmsprint.files import locked
from lmsprint.flags import Command, Positive, build, refuse_together
from lmsprint.hf import loading
from lmsprint.shards import MOVING_IN, SHARD_PATTERN, SHARD_TOKENS, open_shard
from lmsprint.tasks.classify import choose_labels
from lmsprint.text.flags import DataFlags, ReadFlags
from lmsprint.text.labelled import LABELS_FILE, LabelledReader, TaskFlags, write_labelled_shards
from lmsprint.text.paths import RAW_SUFFIXES, each_file_once, find_split, suffix, without_tests
from lmsprint.text.raw_text import report_short_vocabulary, sample_texts, write_shards
from lmsprint.text.tables import TABLE_SUFFIXES, TableFlags
from lmsprint.tokenizer import Tokenizer, load_tokenizer, train_bpe


@dataclass(frozen=True)
class Prepare(ReadFlags, TableFlags):
    files: tuple[str, ...] = ()  # files, folders, globs or hf://datasets/ addresses
    output_dir: str | None = None  # where the shards and their tokenizer.json go
    overwrite_output_dir: bool = False  # replace the shards that --output_dir already holds
    tokenizer: str = "gpt2"  # a tiktoken name, a Hub id, a tokenizer.json or its folder
    train_bpe: int | None = None  # train a byte-level BPE tokenizer of this size on the files
    task: Literal["text", "gpt", "classify"] = "text"  # classify reads rows with labels
    label_field: str | None = None  # classify: the column of the label; by default guessed
    label_names: tuple[str, ...] = ()  # classify: the classes in order
    ignore_labels: tuple[str, ...] = ()  # classify: label values that mean that a row has no label
    shard_tokens: Positive[int] = SHARD_TOKENS  # tokens in each shard but the last
    workers: Positive[int] | None = None  # tokenizing threads; by default one for each core

    def __post_init__(self) -> None:
        ReadFlags.__post_init__(self)
        TableFlags.__post_init__(self)
        if self.shard_tokens >= 2**31:
            raise InputError("--shard_tokens must be less than 2^31, for the header to hold it")


COMMON = "files output_dir tokenizer train_bpe text_field split_on task label_field"
ALIASES = {"train_data": "files"}
COMMAND = Command(__doc__, {"prepare": Prepare}, ALIASES, common=COMMON, positional="files")


def find_input(flags: Prepare, output: Path) -> list[Path]:
    """The files of the training split. Shards count as input only for --task classify, and only
    from outside the output folder."""
    labelled = flags.task == "classify"

    def is_output(path: Path) -> bool:
        return suffix(path) == ".bin" and (not labelled or path.parent.resolve() == output)

    kinds = TABLE_SUFFIXES if labelled else RAW_SUFFIXES
    names = without_tests(flags.files)
    files = [path for name in names for path in find_split(name, kinds, "train", is_output)]
    return files if labelled else each_file_once(files)


def named_tokenizer(flags: Prepare) -> Tokenizer:
    """Labelled rows are tokenized as tuning will, with the base model's own settings."""
    if flags.task == "classify" and hub.model_file(flags.tokenizer, "config.json"):
        return loading.load_own_tokenizer(flags.tokenizer, loading.load_config(flags.tokenizer))
    return load_tokenizer(flags.tokenizer)


def write_labelled(
    files: Sequence[Path], folder: Path, tokenizer: Tokenizer, flags: Prepare
) -> dict[str, Any]:
    """Writes labelled shards, and returns the same counts as `write_shards`."""
    reader = LabelledReader(build(TaskFlags, vars(flags)), tokenizer)
    rows = reader.read(files)
    labels = choose_labels(reader.flags, rows, reader.class_names, ())
    sha256 = write_labelled_shards(rows, labels, folder, tokenizer, flags.shard_tokens)
    tokens = sum(open_shard(path).length for path in folder.glob(SHARD_PATTERN))
    skipped = sum(reader.counts.values())
    return {"documents": len(rows), "tokens": tokens, "skipped": skipped, "sha256": sha256}


@contextmanager
def replacing(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """Yields a folder to fill, whose files then replace those in `folder` that match `patterns`.
    Bad input leaves the old files whole, and a kill leaves them whole or marked as unfinished."""
    folder.mkdir(parents=True, exist_ok=True)
    partial, moving = folder / ".partial", folder / MOVING_IN
    with locked(folder):
        shutil.rmtree(partial, ignore_errors=True)  # left by a killed run
        try:
            partial.mkdir()
            yield partial
            moving.mkdir(exist_ok=True)
            for path in [path for pattern in patterns for path in folder.glob(pattern)]:
                path.unlink()
            for path in list(partial.iterdir()):
                path.rename(folder / path.name)
            moving.rmdir()
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def main(words: Sequence[str]) -> None:
    COMMAND.exit_if_help(words)
    given = COMMAND.parse(words)
    refuse_together(given, "tokenizer", "train_bpe")
    flags = build(Prepare, given)
    if not flags.files or not flags.output_dir:
        raise InputError("usage: python prepare.py FILE... --output_dir DIR; see --help")
    folder = Path(flags.output_dir).expanduser()
    labelled = flags.task == "classify"
    if labelled and "tokenizer" not in given:
        raise InputError("--task classify needs the base model as --tokenizer")
    if not labelled and (stray := set(given) & (set(vars(TaskFlags())) - set(vars(DataFlags())))):
        raise InputError(f"--{min(stray)} is for --task classify")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file; name a folder")
    own = SHARD_PATTERN, "tokenizer.json", LABELS_FILE
    old = [path for pattern in own for path in folder.glob(pattern)]
    if old and not (flags.overwrite_output_dir or (folder / MOVING_IN).exists()):
        raise InputError(
            f"{folder} already holds {old[0].name}; add --overwrite_output_dir to replace it"
        )
    files = find_input(flags, folder.resolve())
    if flags.train_bpe is None:
        tokenizer = named_tokenizer(flags)
    else:
        tokenizer = train_bpe(sample_texts(files, flags), flags.train_bpe)
        report_short_vocabulary(tokenizer, flags.train_bpe)

    with replacing(folder, own) as partial:
        if labelled:
            counts = write_labelled(files, partial, tokenizer, flags)
        else:
            counts = write_shards(
                files, partial, tokenizer, flags, flags.shard_tokens, flags.workers
            )
    print(json.dumps(counts))


if __name__ == "__main__":
    with clean_exit():
        main(sys.argv[1:])
