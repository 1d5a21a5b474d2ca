import numpy as np
import pytest
from helpers import SHARED, needs_shared, refusal, write_shard

import train_mlm
from lmsprint import shards as shard_format
from lmsprint.errors import InputError
from lmsprint.shards import TokenStream, open_shard


@pytest.mark.parametrize(
    ("magic", "version", "dtype"),
    [(20240520, 1, "<u2"), (20240520, 2, "<u4"), (20240801, 7, "<u4")],
)
def test_headers_of_other_tools(tmp_path, magic, version, dtype):
    tokens = [0, 7, np.iinfo(dtype).max]
    assert (
        open_shard(write_shard(tmp_path / "a.bin", tokens, magic, version, dtype)).map().tolist()
        == tokens
    )


@needs_shared
def test_real_nanogpt_files():
    stream = TokenStream([open_shard(SHARED / "shards/nanogpt/train.bin", "uint16")], 32000)
    assert len(stream) == 330_055 and stream.read(0, 10**6).max() <= 29_999


def test_rows_cross_shards_and_wrap_around(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_format, "MAX_OPEN_SHARDS", 2)
    tokens = np.arange(100)
    parts = np.split(tokens, [1, 4, 40, 41])
    whole = TokenStream(
        [open_shard(write_shard(tmp_path / f"{i}.bin", p)) for i, p in enumerate(parts)], 100
    )
    for stream, expected in [
        (whole, tokens),
        *zip(whole.split(97), np.split(tokens, [97]), strict=True),
    ]:
        starts = np.arange(len(stream))
        assert np.array_equal(
            stream.read_rows(starts, 9), expected[(starts[:, None] + np.arange(9)) % len(expected)]
        )
        assert len(stream._maps) <= 2


def test_a_sampled_scan_sees_both_ends_and_the_loader_sees_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_format, "SCANNED_BYTES", 1)

    def stream(at, value):
        tokens = np.zeros(10**6)
        tokens[at] = value
        return TokenStream([open_shard(write_shard(tmp_path / "a.bin", tokens))], 10)

    assert len({stream(0, 0).scan(), stream(0, 1).scan(), stream(-1, 1).scan()}) == 3
    late = stream(500_000, 10)
    late.scan()
    with pytest.raises(InputError, match="holds the id 10"):
        late.read_rows(np.array([499_990]), 20)


def truncated(path):
    path.write_bytes(write_shard(path, [1] * 500).read_bytes()[:-100])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda path: None, "no data files at"),
        (lambda path: path.touch(), "holds no tokens"),
        (lambda path: write_shard(path, []), "holds no tokens"),
        (truncated, "promises 500 tokens, but it holds 450"),
        (lambda path: path.write_bytes(b"\x89PNG" * 999), "--token_dtype"),
        (lambda path: write_shard(path, [1] * 500, version=9), "unknown version"),
        (lambda path: write_shard(path, [1, 5] * 500 + [60_000]), "id 60,000, beyond"),
        (lambda path: write_shard(path, [1, 2] * 500), "no text to validate on"),
    ],
)
def test_bad_shards_end_a_run_with_one_message(tmp_path, shard_folder, capsys, make, expected):
    make(tmp_path / "bad.bin")
    words = (
        "--train_data", tmp_path / "bad.bin", "--tokenizer", shard_folder,
        "--output_dir", tmp_path / "run",
    )  # fmt: skip
    message = refusal(capsys, train_mlm, *words)
    assert expected in message and "bad.bin" in message and not (tmp_path / "run").exists()
