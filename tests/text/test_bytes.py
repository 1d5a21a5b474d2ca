"""Bytes to text, and the limits on the way."""

import gzip
import importlib
import json
import lzma
import re
import resource
import subprocess
import sys

import pytest
from helpers import ROOT

from lmsprint.errors import InputError
from lmsprint.text.paths import ZSTD
from lmsprint.text.records import MAX_DEPTH, read_lines, records, structure

zstd = importlib.import_module(ZSTD)
SENTENCES = {
    "cp1252": "El niño comió “paella” ayer",
    "cp1250": "Pchnąć w tę łódź jeża",
    "cp1251": "Сегодня хорошая погода в городе",
    "cp932": "今日は天気がいいですね",
    "gb18030": "今天天气很好我们去公园",
    "utf-16-le": "naïve words",
    "utf-16-be": "naïve words",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_another_encoding_is_refused_with_its_name(tmp_path, encoding):
    lines = ["plain\n"] * 30_000 + [f"{SENTENCES[encoding]} {i}\n" for i in range(5)]
    (path := tmp_path / "a.txt").write_bytes("".join(lines).encode(encoding))
    with pytest.raises(InputError, match=r"line 30001|UTF-16") as error:
        list(read_lines(path, None))
    assert list(read_lines(path, re.search(r"--encoding ([\w-]+)", str(error.value))[1])) == lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("given", [None, "cp1252"])
def test_a_byte_order_mark_decides(tmp_path, encoding, given):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress("\ufeffżółw\r\n".encode(encoding)))
    assert list(read_lines(path, given)) == ["żółw\n"]


def test_one_damaged_line_of_utf_8_is_not_blamed_on_the_encoding(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("é\nü\n".encode() + b"caf\xe9\n")
    with pytest.raises(InputError, match=r"line 3: .* Mend it"):
        list(read_lines(path, None))


def long_window(content):
    options = {zstd.CompressionParameter.window_log: 12}
    packer = zstd.ZstdCompressor(options=options)
    packed = bytearray(packer.compress(content) + packer.flush())
    packed[5] = (31 - 10) << 3  # what `zstd --long=31` declares for a pipe
    return bytes(packed)


def test_a_window_of_2_gib_is_read(tmp_path):
    (path := tmp_path / "a.jsonl.zst").write_bytes(long_window(b'"a"\n' * 20))
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.open(path).read()
    assert [value for _, value in records(path)] == ["a"] * 20


@pytest.mark.slow
def test_a_window_of_2_gib_needs_no_such_memory(tmp_path):
    (path := tmp_path / "a.jsonl.zst").write_bytes(long_window(b'"a"\n' * 20))
    code = f"from lmsprint.text.records import *; list(records(Path({str(path)!r})))"
    subprocess.run(
        [sys.executable, "-c", code],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
        check=True,
        cwd=ROOT,
    )


@pytest.mark.parametrize("line", [b"\n", b",\r\n", b"a,b\n"])
@pytest.mark.parametrize("ending", ["gz", "xz", "zst"])
def test_gigabytes_of_filler_are_refused_before_they_are_parsed(tmp_path, ending, line):
    compress = {"gz": gzip, "xz": lzma, "zst": zstd}[ending].compress
    path = tmp_path / f"a.csv.{ending}"
    path.write_bytes(compress(b"text,label\n") + compress(line * 2**20) * 2048)
    with pytest.raises(InputError, match="over 64 MiB in a row"):
        for count, _ in enumerate(read_lines(path, None)):
            assert count < 2**16


def test_a_spreadsheets_million_empty_rows_are_within_the_limit(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a\n" + b"\r\n" * 2**20 + b"b"))
    assert "".join(read_lines(path, None)).split() == ["a", "b"]


@pytest.mark.parametrize("read", [read_lines, records])
def test_an_endless_line_is_refused(tmp_path, monkeypatch, read):
    monkeypatch.setattr("lmsprint.text.records.MAX_RECORD", 2**20)
    (path := tmp_path / "a.jsonl").write_text('"fine"\n"' + "word" * 2**20)
    with pytest.raises(InputError, match="line 2: over 1,048,576 characters"):
        list(read(path, None))


def test_nesting_has_a_limit(tmp_path):
    deepest = "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)
    (path := tmp_path / "a.jsonl").write_text(f'{{"a": {deepest}}}\n{{"a": [{deepest}]}}\n')
    values = records(path)
    assert next(values) == (1, {"a": json.loads(deepest)})
    with pytest.raises(InputError, match=r"line 2: .* 100 levels"):
        next(values)
    assert structure(f"[[{deepest}]]") == f"[[{deepest}]]"


@pytest.mark.parametrize("piece", ["\\'", '\\"', ", dtype=", "1 ", " ", "np."])
def test_a_list_that_is_cut_off_stays_text(piece):
    """In quadratic time, this would take hours."""
    cell = "['a', \"b\", " + piece[-1] + piece * (500_000 // len(piece))
    assert structure(cell) == cell


def test_lists_as_numpy_prints_them():
    cell = "{'text': array(['a)', \"b's\"], dtype=object), 'at': [np.int64(1) 2]}"
    assert structure(cell) == {"text": ["a)", "b's"], "at": [1, 2]}
