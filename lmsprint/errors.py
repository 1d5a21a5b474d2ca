"""Messages to the user. Bad input ends a script with status 2 and one message."""

import errno
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
unlogged: deque[str] = deque(maxlen=1000)  # messages of `say` that run.log has yet to take


class InputError(Exception):
    """The user's files or flags are at fault. The message says where, and how to fix it."""


class RunError(Exception):
    """A run cannot go on, for a reason that a traceback would not explain."""


def refuse_newer(path: Path, version: int, known: int) -> None:
    if version > known:
        raise InputError(f"{path} was written by a newer lmsprint; update to use it")


def without_secrets(text: str) -> str:
    """Redacts tokens and passwords: logs hold the command, and errors may quote an HTTP header."""
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY"):
        if len(secret := os.environ.get(name, "").strip()) >= 8:
            text = text.replace(secret, "[secret]")
    return re.sub(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^\s/@:]+:[^\s/@]+(?=@)", "[secret]", text)


def printable(text: str) -> str:
    """Messages quote users' files, whose escape codes a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: f"\\x{ord(code[0]):02x}", text)


def summary(error: BaseException) -> str:
    """On one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def say(message: str) -> None:
    """Progress and warnings go to standard error, from rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(message), file=sys.stderr)
    unlogged.append(message)  # on any rank, since any may be the one that fills a cache


def _first_rank_to_fail() -> bool:
    """Ranks usually hit the same error. A marker in torchrun's folder lets only one report it."""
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
            full = isinstance(error, OSError) and error.errno in FULL_DISK
            advice = "; free some space and run the same command" if full else ""
            message = printable(without_secrets(f"error: {error}{advice}"))
            print(message, file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
