"""Messages to the user. Bad input ends a script with status 2 and one of them."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

unlogged: deque[str] = deque(maxlen=1000)  # what `say` said, until a run's log takes it


class InputError(Exception):
    """The user's files or flags are at fault. The message names the place and the cure."""


class RunError(Exception):
    """A run cannot go on, for a reason that a traceback would not explain."""


def say(message: str) -> None:
    """Progress and warnings go to standard error, from the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message, file=sys.stderr)
        unlogged.append(message)


def _first_rank_to_fail() -> bool:
    """Ranks usually meet the same fault. A marker in torchrun's own folder lets one report it."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name != "error.json":
        return True
    try:
        (error_file.parents[1] / "reported").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


@contextmanager
def clean_exit() -> Iterator[None]:
    """Wraps a script's `main`, and turns the failures that are not bugs into a message."""
    try:
        yield
    except (InputError, RunError, OSError) as error:
        if _first_rank_to_fail():
            print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
