import os
from pathlib import Path

import numpy as np
import pytest

from lmsprint.errors import InputError, say
from lmsprint.tasks import cache
from lmsprint.tasks.cache import cached, on_all_cores

EXAMPLES = [
    (np.arange(i % 7, dtype=np.int32), np.arange(i % 7) % 2 == 0, i, i / 3) for i in range(600)
]
DAMAGES = [
    Path.unlink,
    lambda path: path.write_bytes(path.read_bytes()[:-4]),
    lambda path: path.write_bytes(b"\xff" * path.stat().st_size),
]


def plain(*example):
    return [(x.dtype, x.tolist()) if isinstance(x, np.ndarray) else repr(x) for x in example]


@pytest.fixture
def load(tmp_path, tokenizer):
    """Also returns whether it did the work."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("one")

    def load(settings=1, tokenizer=tokenizer):
        calls = []

        def fill(keep):
            calls.append(say("warning: a row is cut"))
            keep("train", iter(EXAMPLES))
            keep("none/at all", [])
            return {"cut": 1}

        found = cached(str(tmp_path / "cache"), [tmp_path / "data"], tokenizer, settings, fill)
        return found, bool(calls)

    return load


def test_examples_notes_and_warnings_come_back_without_the_work(load, capsys):
    for first in (True, False):
        found, worked = load()
        train, expected = found.examples("train", plain), [plain(*e) for e in EXAMPLES]
        assert (worked, found.notes, list(train)) == (first, {"cut": 1}, expected)
        assert capsys.readouterr().err.count("warning: a row is cut") == 1
    assert (train[-1], train[3:9:2]) == (expected[-1], expected[3:9:2])
    some = train.take(np.array([20, 3, 7]))
    assert list(some) == [expected[i] for i in (20, 3, 7)] and some.lengths.tolist() == [6, 3, 0]
    assert list(found.examples("none/at all", plain)) == []


def test_no_change_meets_a_stale_cache(load, tmp_path, tokenizer, monkeypatch):
    assert [load()[1], load()[1], load(2)[1]] == [True, False, True]
    assert load(tokenizer=tokenizer.with_special_tokens(["<new>"]))[1]
    old = (path := tmp_path / "data/a.txt").stat()
    path.write_text("two")
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert load()[1]
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.name == "tables.py"))
    assert load()[1] and not load()[1]


def test_a_cache_that_has_lost_or_changed_any_file_is_made_again(load, tmp_path):
    load()
    for path in list(tmp_path.glob("cache/*/*")):
        for damage in DAMAGES:
            damage(path)
            found, worked = load()
            assert worked and list(found.examples("train", plain)) == [plain(*e) for e in EXAMPLES]
    for path in tmp_path.glob("cache/*/*"):  # as people do to keep files on scratch disks
        path.touch()
    assert not load()[1]


def test_all_cores_keep_the_order_and_a_refusals_words(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(cache, "JOB", 3)

    def square(number):
        if number == 100:
            raise InputError("line 100")
        return number**2, os.getpid()

    squares, workers = zip(*on_all_cores(square, range(100)), strict=True)
    assert list(squares) == [i**2 for i in range(100)] and len(set(workers)) == 3
    with pytest.raises(InputError, match=r"^line 100$"):
        list(on_all_cores(square, range(101)))


def test_the_first_rank_says_what_another_found(load, monkeypatch, capsys):
    for rank, times in [("1", 0), ("0", 1)]:
        monkeypatch.setenv("RANK", rank)
        load()
        assert capsys.readouterr().err.count("warning: a row is cut") == times
