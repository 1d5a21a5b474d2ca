"""`save_to_disk` folders: their index files, and their `input_ids` as token shards."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint import read_json
from errors import InputError
from readers import import_pyarrow
from shards import SHARD_TOKENS, ShardWriter
from tokenizer import Tokenizer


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


def arrow_files(split: Path) -> list[Path]:
    return _listed(split / "state.json", "_data_files")


def _documents(path: Path) -> Iterator[np.ndarray]:
    pyarrow = import_pyarrow(path)
    try:
        for batch in pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))):
            if "input_ids" not in batch.schema.names:
                columns = ", ".join(batch.schema.names)
                raise InputError(
                    f"{path} has no input_ids among {columns}; tokenize it, or save its text as "
                    "Parquet"
                )
            masks = batch["attention_mask"] if "attention_mask" in batch.schema.names else None
            for i, row in enumerate(batch["input_ids"]):
                ids = np.asarray(row.values if row.is_valid else [], np.int64)
                yield ids if masks is None else ids[np.asarray(masks[i].values, bool)]
    except (pyarrow.ArrowException, OSError, AttributeError, ValueError, IndexError) as error:
        raise InputError(f"{path} is damaged, or its rows are not lists of ids ({error})") from None


def write_dataset_shards(files: Sequence[Path], folder: Path, tokenizer: Tokenizer) -> None:
    """Each row becomes a document, with our marks in place of any that it has at its ends."""
    writers: list[ShardWriter] = []
    for path in files:
        for number, ids in enumerate(_documents(path), 1):
            if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.size:
                raise InputError(
                    f"{path}, row {number}: its ids pass the {tokenizer.size:,} entries of "
                    f"{tokenizer.name}; give the --tokenizer that made them"
                )
            if not len(text := np.flatnonzero(tokenizer.is_ordinary[ids])):
                continue
            if not writers or writers[-1].length >= SHARD_TOKENS:
                for writer in writers[-1:]:
                    writer.close()
                shard = folder / f"shard_{len(writers):06}.bin"
                writers.append(
                    ShardWriter(shard, tokenizer.size, tokenizer.fingerprint, tokenizer.name)
                )
            writers[-1].write(tokenizer.frame(ids[text[0] : text[-1] + 1]))
    if not writers:
        raise InputError(f"{files[0]} holds no tokens; check the dataset")
    writers[-1].close()
