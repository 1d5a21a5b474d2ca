"""Parquet files, and the Arrow streams that `save_to_disk` writes, a batch of rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError


def import_pyarrow(path: Path) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow; run `pip install pyarrow`") from None
    return pyarrow


@contextmanager
def open_arrow(path: Path) -> Iterator[tuple[Any, Callable[..., Iterator[Any]]]]:
    """The schema, and a function `batches(columns=names)` that reads the file from its start."""
    pyarrow, kind = import_pyarrow(path), "Arrow" if path.suffix.lower() == ".arrow" else "Parquet"

    def stream() -> Any:
        return pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))

    try:
        if kind == "Arrow":
            yield stream().schema, lambda columns: (batch.select(columns) for batch in stream())
        else:
            with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
                yield file.schema_arrow, partial(file.iter_batches, batch_size=256)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or cut short, and not a whole {kind} file ({error}); copy it again"
        ) from None
