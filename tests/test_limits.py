"""Input far past real use, and input at random."""

import contextlib
import gzip
import json
import random
import resource
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, refusal, result_of, run_main, write_shard

import finetune
import finetune_decoder
import predict
import prepare
import train_mlm
import train_mup
import train_ul2
from lmsprint.errors import InputError
from lmsprint.shards import TokenStream, open_shard
from lmsprint.text.delimited import MAX_COLUMNS
from lmsprint.text.documents import read_documents
from lmsprint.text.flags import ReadFlags
from lmsprint.text.tables import TableFlags, read_table

READ_ALL = """
import sys
from pathlib import Path
from lmsprint.errors import InputError
from lmsprint.text.documents import read_documents
from lmsprint.text.flags import ReadFlags
from lmsprint.text.tables import TableFlags, read_table
for path in map(Path, sys.argv[1:]):
    try:
        if ".csv" in path.name:
            read_table(path, TableFlags(), ["text"])
        else:
            list(read_documents(path, ReadFlags(split_on="line")))
    except InputError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_line_of_gigabytes_is_refused_under_a_memory_cap(tmp_path):
    endless = gzip.compress(b"word" * 2**22) * 256  # 4 GiB
    starts = {"a.txt.gz": b"fine\n", "a.jsonl.gz": b'"fine"\n{"text": "', "a.csv.gz": b"text\n"}
    for name, start in starts.items():
        (tmp_path / name).write_bytes(gzip.compress(start) + endless)
    done = subprocess.run(
        [sys.executable, "-c", READ_ALL, *(tmp_path / name for name in starts)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
        capture_output=True, text=True, cwd=ROOT,
    )  # fmt: skip
    assert done.stdout.count("over 64 MiB in a row") == 3, done.stderr


def test_deep_nesting_and_too_many_columns_are_refused(tmp_path):
    (tmp_path / "deep.jsonl").write_text('{"text": ' + "[" * 10**5)
    with pytest.raises(InputError, match="too deep"):
        list(read_documents(tmp_path / "deep.jsonl", ReadFlags()))
    with pytest.raises(InputError, match="not valid JSON"):
        train_mlm.configure([str(tmp_path / "deep.jsonl")])
    (tmp_path / "a.jsonl").write_text("".join(f'{{"k{i}": 1}}\n' for i in range(10**5)))
    (tmp_path / "a.csv").write_text("text,label" + ",x" * MAX_COLUMNS + "\na,b\n")
    (tmp_path / "b.csv").write_text("," * 10**7)
    for name in ("a.jsonl", "a.csv", "b.csv"):
        with pytest.raises(InputError, match="over 4,096 columns"):
            read_table(tmp_path / name, TableFlags(), ["text", "label"])


def test_a_damaged_shard_is_refused_or_reads_ids_in_range(tmp_path):
    whole = write_shard(tmp_path / "a.bin", range(100)).read_bytes()
    rng = random.Random(0)
    refused = 0
    for _ in range(500):
        damaged = bytearray(whole[: rng.choice([len(whole)] * 3 + [rng.randrange(1, len(whole))])])
        damaged[rng.choice([rng.randrange(24), rng.randrange(9999)]) % len(damaged)] = (
            rng.randrange(256)
        )
        (tmp_path / "a.bin").write_bytes(damaged)
        try:
            ids = TokenStream([open_shard(tmp_path / "a.bin")], 100).read(0, 999)
            assert len(ids) == 100 and (ids != np.arange(100)).sum() <= 1 and ids.max() < 100
        except InputError:
            refused += 1
    assert 100 < refused < 450


@pytest.mark.parametrize(
    ("script", "flag", "value"),
    [
        *((train_mlm, flag, 1e12) for flag in ("num_steps", "epochs", "batch_size", "max_length")),
        *((train_mlm, flag, 1e12) for flag in ("train_bpe", "minutes", "depth", "row_length")),
        *((script, "model_dim", 1_000_000) for script in (train_mlm, train_ul2, train_mup)),
        *((finetune, flag, 1e12) for flag in ("num_steps", "epochs", "batch_size", "max_length")),
        (finetune_decoder, "train_iters", 1e12),
        (predict, "max_new_tokens", 1e12),
        (prepare, "train_bpe", 1e12),
    ],
)
def test_a_huge_number_is_refused_before_anything_is_read(script, flag, value, capsys):
    assert "past the limit of" in refusal(capsys, script, f"--{flag}", value)


def test_sizes_that_are_too_large_together_are_refused(smoke, tmp_path, capsys, monkeypatch):
    words = train_mlm, *smoke, "--output_dir", tmp_path, "--export", "false"
    assert "raise --batch_size" in refusal(capsys, *words, "--epochs", 65_000, "--batch_size", 64)
    assert "lower --model_dim" in refusal(
        capsys, *words, "--model_dim", 65_536, "--num_layers", 999
    )
    run_main(*words, "--epochs", 0.05)
    assert result_of(tmp_path)["epochs"] == pytest.approx(0.05, abs=0.01)


def test_escape_codes_in_a_message_reach_the_terminal_as_text(capsys):
    assert "--\\x1b[2J" in refusal(capsys, train_mlm, "--\x1b[2J")


VALUES = [
    0,
    1,
    2,
    3,
    7,
    64,
    0.5,
    1e9,
    -1,
    "nan",
    None,
    True,
    False,
    "a",
    "L",
    "ul2",
    "1,1",
    "",
    "é\n",
]


@pytest.mark.parametrize("script", [train_mlm, train_ul2, train_mup, finetune, finetune_decoder])
def test_random_flags_settle_or_get_a_message(script, modernbert, tmp_path):
    names = [
        name for group in script.COMMAND.classes.values() for name in group.__dataclass_fields__
    ]
    hub_names = {"base_model", "load", "model_path", "config_name", "model_name_or_path"}
    names = [name for name in [*names, *script.COMMAND.all_aliases] if name not in hub_names]
    start = {"preset": "smoke", "train_data": "a"} | (
        {"base_model": str(modernbert)} if script is finetune else {}
    )
    rng, settled = random.Random(0), 0
    for _ in range(300):
        flags = {name: rng.choice(VALUES) for name in rng.sample(names, rng.randint(1, 2))}
        (tmp_path / "flags.json").write_text(json.dumps(start))
        with contextlib.suppress(InputError):
            script.configure(
                [str(tmp_path / "flags.json"), *(f"--{k}={v}" for k, v in flags.items())]
            )
            settled += 1
    assert 20 < settled < 250
