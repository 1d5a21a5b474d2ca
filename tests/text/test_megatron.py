import random
import struct

import numpy as np
import pytest
from helpers import SHARED, needs_shared, write_indexed

from lmsprint.errors import InputError
from lmsprint.tasks.next_token import BorderFlags
from lmsprint.text.megatron import (
    Blend,
    open_indexed,
    prefix_of,
    read_idx,
    split_ranges,
    weighted_sources,
)

SEQUENCES = [[1, 2, 3], [], [100], [7, 7, 7, 7]]


def sequences_of(indexed):
    return np.split(indexed.shard.map(), indexed.offsets[1:] // indexed.shard.dtype.itemsize)


@pytest.mark.parametrize(
    ("code", "dtype"), [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2")]
)
def test_every_integer_dtype_reads_back(tmp_path, code, dtype):
    prefix = write_indexed(tmp_path / "a.b_text_document", SEQUENCES, dtype, code)
    assert (
        prefix_of(f"{prefix}.idx") == prefix_of(f"{prefix}.bin") == prefix_of(str(prefix)) == prefix
    )
    indexed = open_indexed(prefix)
    assert [sequence.tolist() for sequence in sequences_of(indexed)] == SEQUENCES
    assert indexed.stream(range(1, 4), 101).read(0, 99).tolist() == [100, 7, 7, 7, 7]


@needs_shared
def test_the_real_files_read_back_whole():
    prefix = SHARED / "shards/megatron/fim_text_document"
    sequences = sequences_of(open_indexed(prefix))
    assert len(sequences) == 1000 and {(s[0], s[-1]) for s in sequences} == {(128000, 128001)}
    assert np.concatenate(sequences).tolist() == np.fromfile(f"{prefix}.bin", "<i4").tolist()


def test_offsets_past_32_bits_are_exact_and_a_short_bin_is_refused(tmp_path):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 3, 1)
    (tmp_path / "a.idx").write_bytes(
        header + struct.pack("<3i4q", *[2**29] * 3, 0, 2**31, 2**32, 0)
    )
    indexed = read_idx(tmp_path / "a")
    assert [indexed.start(i) for i in range(4)] == [0, 2**29, 2**30, 3 * 2**29]
    (tmp_path / "a.bin").write_bytes(bytes(8))
    with pytest.raises(InputError, match="has 8 bytes, and its index lists 6,442,450,944"):
        open_indexed(tmp_path / "a")


def test_a_damaged_index_is_refused_or_reads_as_before(tmp_path):
    prefix, rng = write_indexed(tmp_path / "a", SEQUENCES), random.Random(0)
    whole, refused = (tmp_path / "a.idx").read_bytes(), 0
    for _ in range(400):
        damaged = bytearray(whole[: rng.choice([len(whole)] * 3 + [rng.randrange(len(whole))])])
        if damaged:
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 6, 255, rng.randrange(256)])
        (tmp_path / "a.idx").write_bytes(damaged)
        try:
            assert [s.tolist() for s in sequences_of(open_indexed(prefix))] == SEQUENCES
        except InputError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("split", "count", "sizes"),
    [
        ("969,30,1", 1000, [969, 30, 1]),
        ("9/1", 25, [23, 2, 0]),  # 22.5 and 2.5 round to even, which loses one
        ("1,1,1", 5, [1, 2, 2]),  # three times 2 is one too many
        ("100", 7, [7, 0, 0]),
        ("0,1,1", 3, [0, 1, 2]),
    ],
)
def test_splits_follow_the_arithmetic(split, count, sizes):
    ranges = split_ranges(split, count)
    assert list(map(len, ranges)) == sizes and [i for part in ranges for i in part] == list(
        range(count)
    )


@pytest.mark.parametrize("split", ["1,2,3,4", "0,0", "a,b", "-1,2", "1,,2", "nan", "inf"])
def test_bad_splits_are_refused(split):
    with pytest.raises(InputError, match="--split takes"):
        split_ranges(split, 10)


def test_a_blend_draws_from_the_source_that_lags_most():
    assert weighted_sources(["3", "a", "1", "b"]) == [(0.75, ("a",)), (0.25, ("b",))]
    assert weighted_sources(["a", "b"]) == [(1.0, ("a", "b"))]
    for words in (["1", "a", "2"], ["1", "a", "b", "c"], ["0", "a"]):
        with pytest.raises(InputError, match="a blend is"):
            weighted_sources(words)
    blend = Blend([0.75, 0.25])
    by_hand = [(0, 0), (1, 0), (0, 1), (0, 2), (0, 3), (1, 1), (0, 4), (0, 5), (0, 6)]
    assert blend.draw(range(9)) == by_hand and blend.draw(range(4, 7)) == by_hand[4:7]
    sources = [source for source, _ in Blend([0.5, 0.3, 0.2]).draw(range(1000))]
    assert np.bincount(sources).tolist() == [500, 300, 200]


def test_the_three_flags_for_document_borders():
    text = np.array([[5, 0, 6, 7, 0, 8, 9]])
    plain, apart = BorderFlags().rows(text, 0), BorderFlags(True, True, True).rows(text, 0)
    assert plain.labels.tolist() == apart.labels.tolist() == [[0, 6, 7, 0, 8, 9]]
    assert (
        not plain.is_start.any()
        and plain.weights.all()
        and plain.positions.tolist() == [[*range(6)]]
    )
    assert apart.is_start.nonzero()[1].tolist() == [2, 5]
    assert apart.positions.tolist() == [[0, 1, 0, 1, 2, 0]]
    assert apart.weights.tolist() == [[1, 0, 1, 1, 0, 1]]
