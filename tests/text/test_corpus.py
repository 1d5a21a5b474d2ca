import json
import os

import numpy as np
import pytest
from helpers import documents, launch, write_jsonl, write_shard

from lmsprint.errors import InputError
from lmsprint.text import corpus
from lmsprint.text.corpus import DataFlags, load_corpus
from lmsprint.tokenizer import train_bpe


def load(*train, valid=(), **flags):
    return load_corpus(
        DataFlags(train_data=tuple(map(str, train)), valid_data=tuple(map(str, valid)), **flags),
        None,
    )


def text_of(stream, tokenizer):
    return tokenizer.decode(stream.read(0, len(stream)))


@pytest.mark.parametrize("sizes", [[30] * 200, [9000, 30], [30, 30, 9000, 8000]])
def test_whole_documents_are_held_out(tmp_path, shard_folder, sizes):
    texts = [f"{i} " + "a" * size for i, size in enumerate(sizes)]
    loaded = load(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=str(shard_folder))
    train, valid = (text_of(stream, loaded.tokenizer) for stream in (loaded.train, loaded.valid))
    assert train + valid == "".join(f"[CLS]{text}[SEP]" for text in texts)
    assert valid.startswith("[CLS]") and len(valid) < len(train)


def test_a_single_document_is_split_and_that_is_said(tmp_path, shard_folder):
    loaded = load(write_jsonl(tmp_path / "a.jsonl", ["a" * 9998]), tokenizer=str(shard_folder))
    assert (len(loaded.train), len(loaded.valid)) == (
        8000,
        2000,
    ) and "too long to hold out whole" in loaded.description


def test_validation_files_are_not_trained_on(shard_folder):
    first, *others = sorted(shard_folder.glob("*.bin"))
    assert [shard.path for shard in load(shard_folder, valid=[first]).train.shards] == others


def test_raw_files_are_tokenized_once_and_again_when_they_change(tmp_path, shard_folder, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", ["red fox"] * 20)
    first, stat = load(path, tokenizer=str(shard_folder)), path.stat()
    capsys.readouterr()
    assert load(path, tokenizer=str(shard_folder)).digests == first.digests
    assert "tokenizing" not in capsys.readouterr().err
    os.utime(write_jsonl(path, ["old fox"] * 20), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "old fox" in text_of(load(path, tokenizer=str(shard_folder)).train, first.tokenizer)


def test_shards_of_another_tokenizer_are_refused(tmp_path, shard_folder):
    train_bpe([text.upper() for text in documents(50)], 400).save(tmp_path)
    with pytest.raises(InputError, match="was made with another tokenizer"):
        load(shard_folder, tokenizer=str(tmp_path))


def test_headerless_files_need_their_dtype_and_odd_marks_are_reported(
    tmp_path, shard_folder, capsys
):
    np.full(5000, 77, "<u2").tofile(tmp_path / "train.bin")
    loaded = load(tmp_path / "train.bin", tokenizer=str(shard_folder), token_dtype="uint16")
    assert (
        len(loaded.train) + len(loaded.valid) == 5000
        and "starts a document" in capsys.readouterr().err
    )


def test_the_default_on_a_cpu_is_prose_from_this_machine():
    loaded = load()
    assert (
        "documentation strings" in loaded.description
        and loaded.tokenizer.size == corpus.DEFAULT_BPE_SIZE
    )
    words = loaded.tokenizer.decode(loaded.train.read(0, 50_000)).split()
    assert len(loaded.train) > 500_000 and words.count("the") > 0.03 * len(words)


def test_the_default_download_takes_what_is_needed_once_across_ranks(
    tmp_path, hub_server, shard_folder
):
    names = ["val_000000", *(f"train_{i:06}" for i in range(1, 6))]
    names = [f"datasets/kjj0/finewebedu10B-gpt2/finewebedu_{name}.bin" for name in names]
    for i, name in enumerate(names):
        hub_server.files[name] = write_shard(tmp_path / "x", [1, *[50 + i] * 398, 2]).read_bytes()
    hub_server.files["openai-community/gpt2/tokenizer.json"] = (
        shard_folder / "tokenizer.json"
    ).read_bytes()
    flags = (
        "--preset", "smoke", "--default_data", "fineweb-edu", "--num_steps", 1, "--exit_steps", 1,
    )  # fmt: skip
    done = launch(
        "train_mlm.py", *flags, "--output_dir", tmp_path / "run", ranks=2, env=hub_server.env
    )
    assert sorted(name for name in hub_server.downloads if name.endswith(".bin")) == sorted(
        names[:4]
    )
    assert (
        "3 shard(s) of kjj0/finewebedu10B-gpt2" in done.stderr
        and json.loads(done.stdout)["steps"] == 1
    )


def test_an_unreachable_hub_stops_the_run_and_names_the_flags(tmp_path, hub_server):
    env = hub_server.env | {"HF_HUB_OFFLINE": "1"}
    done = launch("train_mlm.py", "--preset", "gpu", env=env, status=2, cwd=tmp_path)
    assert "--train_data" in done.stderr and "Traceback" not in done.stderr


def test_hub_addresses_name_data_files(tmp_path, hub_server, shard_folder):
    for name, count in [("en/a.jsonl", 3), ("en/b.jsonl", 4), ("de/a.jsonl", 5), ("README.md", 1)]:
        hub_server.files[f"datasets/owner/set/{name}"] = write_jsonl(
            tmp_path / "x", documents(count, count)
        ).read_bytes()
    for i, (address, expected) in enumerate(
        [("", 12), ("/en", 7), ("/*/a.*", 8), ("/de/a.jsonl", 5)]
    ):
        flags = "--output_dir", tmp_path / str(i), "--tokenizer", shard_folder
        done = launch("prepare.py", f"hf://datasets/owner/set{address}", *flags, env=hub_server.env)
        assert json.loads(done.stdout)["documents"] == expected
