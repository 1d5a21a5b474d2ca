"""`save_to_disk` folders: their index files, and their `input_ids` as token shards."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmsprint.errors import InputError
from lmsprint.files import read_json
from lmsprint.shards import ShardWriter
from lmsprint.text.arrow import open_arrow
from lmsprint.tokenizer import Tokenizer


def is_saved_split(path: Path) -> bool:
    index = path / "state.json"
    return index.is_file() and b"_data_files" in index.read_bytes()


def read_index(path: Path) -> Any:
    try:
        return read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}); save the dataset again") from None


def _listed(path: Path, key: str) -> list[Path]:
    """What an index names, which must lie beside it."""
    try:
        names = [x if isinstance(x, str) else x["filename"] for x in read_index(path)[key]]
        if all(Path(name).name == name != ".." for name in names):
            return [path.parent / name for name in names]
    except (KeyError, TypeError):
        pass
    raise InputError(f"{path} does not list {key} in its own folder; save the dataset again")


def saved_splits(folder: Path) -> list[Path]:
    """Empty unless this is a folder of several splits."""
    index = folder / "dataset_dict.json"
    return _listed(index, "splits") if index.is_file() else []


def named_split(folder: str, name: str, flag: str) -> str:
    """The path of one split of --dataset_path, which `flag` names."""
    splits = {path.name: str(path) for path in saved_splits(Path(folder).expanduser())}
    if name not in splits:
        raise InputError(
            f"--dataset_path {folder} has no split {name!r}; its splits are "
            f"{', '.join(splits) or 'none'}. Name one with --{flag}, or use --train_data"
        )
    return splits[name]


def arrow_files(split: Path) -> list[Path]:
    return _listed(split / "state.json", "_data_files")


def holds_ids(path: Path) -> bool:
    if path.suffix.lower() != ".arrow":
        return False
    with open_arrow(path) as (schema, _):
        return "input_ids" in schema.names


def _documents(path: Path) -> Iterator[np.ndarray]:
    with open_arrow(path) as (schema, batches):
        columns = ["input_ids", *{"attention_mask"}.intersection(schema.names)]
        try:
            for batch in batches(columns=columns):
                for row, *masks in zip(*batch.columns, strict=True):
                    ids = np.asarray(row.values if row.is_valid else [], np.int64)
                    yield ids[np.asarray(masks[0].values, bool)] if masks else ids
        except (AttributeError, LookupError):
            raise InputError(f"{path}: its input_ids are not lists; tokenize it again") from None


def write_dataset_shards(files: Sequence[Path], folder: Path, tokenizer: Tokenizer) -> None:
    """Each row becomes a document, with our marks in place of any that it has at its ends."""
    writer = ShardWriter(folder, tokenizer)
    for path in files:
        for number, ids in enumerate(_documents(path), 1):
            if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.size:
                raise InputError(
                    f"{path}, row {number}: its ids pass the {tokenizer.size:,} entries of "
                    f"{tokenizer.name}; give the --tokenizer that made them"
                )
            if len(text := np.flatnonzero(tokenizer.is_ordinary[ids])):
                writer.write(tokenizer.frame(ids[text[0] : text[-1] + 1]))
    writer.close()
    if not writer.tokens:
        raise InputError(f"{files[0]} holds no tokens; check the dataset")
