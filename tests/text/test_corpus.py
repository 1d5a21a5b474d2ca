import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import documents, launch, result_of, run_main, write_jsonl, write_shard
from store import STORED

import prepare
import train_mlm
from lmsprint.errors import InputError
from lmsprint.old_runs import resumes_0_1
from lmsprint.text import raw_text, sources
from lmsprint.text.corpus import load_corpus
from lmsprint.text.flags import DataFlags
from lmsprint.tokenizer import train_bpe
from lmsprint.training.pretraining import PretrainFlags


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


def test_every_tokenizer_holds_out_the_same_documents(tmp_path):
    texts = [f"{i} " + ("the red fox " if i % 50 < 40 else "хитрая лиса ") * 20 for i in range(400)]
    path, held = write_jsonl(tmp_path / "a.jsonl", texts), []
    for i, sample in enumerate([texts[:10], texts[40:50]]):
        (folder := tmp_path / str(i)).mkdir()
        train_bpe(sample, 290).save(folder)
        loaded = load(path, tokenizer=str(folder), valid_tokens=10 ** (3 + i))
        held.append(text_of(loaded.valid, loaded.tokenizer))
    assert held[0] == held[1] and held[0].endswith(f"[CLS]{texts[-1]}[SEP]")


@pytest.mark.parametrize("role", ["output_dir", "base_model"])
def test_after_a_run_of_0_2_the_same_tokens_are_held_out(tmp_path, shard_folder, role):
    """That release cut raw text as shards are cut, and looked for no file beside train.jsonl."""
    path = write_jsonl(tmp_path / "train.jsonl", documents(300))
    run_main(prepare, path, "--tokenizer", shard_folder, "--output_dir", tmp_path / "shards")
    flags = {"train_data": (str(path),), "tokenizer": str(shard_folder)}
    then = load(tmp_path / "shards").digests
    assert load(path, tokenizer=str(shard_folder)).digests != then
    write_jsonl(tmp_path / "dev.jsonl", ["dev text"])
    loaded = load(path, tokenizer=str(shard_folder))
    assert text_of(loaded.valid, loaded.tokenizer) == "[CLS]dev text[SEP]"
    assert (
        load_corpus(PretrainFlags(**flags, **{role: str(STORED / "0.2/mlm")}), None).digests == then
    )


def test_each_kind_of_cache_entry_is_made_again_if_a_file_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_python_files", lambda: [Path(m.__file__) for m in (os, json)])
    cache = {"cache_dir": str(tmp_path), "train_bpe": 300}
    first = load(**cache).digests
    files = sorted(tmp_path.glob("*/*"))
    assert {file.parent.name.split("-")[0] for file in files} == {"docstrings", "bpe", "shards"}
    for file in files:
        for entry in tmp_path.glob(f"{file.parent.name.split('-')[0]}-*/{file.name}"):
            entry.unlink()
        assert load(**cache).digests == first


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


@pytest.mark.slow
def test_the_default_on_a_cpu_is_prose_from_this_machine():
    loaded = load()
    assert (
        "documentation strings" in loaded.description
        and loaded.tokenizer.size == raw_text.DEFAULT_BPE_SIZE
    )
    words = loaded.tokenizer.decode(loaded.train.read(0, 50_000)).split()
    assert len(loaded.train) > 500_000 and words.count("the") > 0.03 * len(words)


@pytest.mark.slow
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


def write_splits(folder, layout):
    for split in ("train", "validation", "test"):
        table = pyarrow.table({"text": [f"{split} text"] * 40})
        (home := folder / ("data" if layout == "hub" else split)).mkdir(parents=True, exist_ok=True)
        if layout == "hub":
            pyarrow.parquet.write_table(table, home / f"{split}-00000-of-00001.parquet")
            continue
        with pyarrow.ipc.new_stream(str(home / "data.arrow"), table.schema) as stream:
            stream.write_table(table)
        (home / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
        (folder / "dataset_dict.json").write_text('{"splits": ["train", "validation", "test"]}')
    return folder


@pytest.mark.parametrize("layout", ["hub", "save_to_disk"])
def test_a_folder_of_splits_trains_on_one_and_validates_on_another(tmp_path, shard_folder, layout):
    folder = write_splits(tmp_path, layout)
    for valid in ([], [folder]):
        loaded = load(folder, valid=valid, tokenizer=str(shard_folder))
        assert text_of(loaded.train, loaded.tokenizer) == "[CLS]train text[SEP]" * 40
        assert text_of(loaded.valid, loaded.tokenizer) == "[CLS]validation text[SEP]" * 40


def test_a_run_that_release_0_1_began_finds_what_it_found_then(tmp_path):
    """The digests are those that 0.1 gives for this folder."""
    folder = write_splits(tmp_path / "data", "hub")
    for i, text in enumerate(["Version two.", *documents(300)]):
        (folder / ("data/CHANGELOG.md" if i == 0 else f"{i}.txt")).write_text(text[:30])
    (folder / "a.jsonl.zst").write_bytes(bytes(10**5))
    run = {"source": {"corpus.py": ""}, "finished": False, "overwrite": False}
    (tmp_path / "run.json").write_text(json.dumps(run))
    flags = {"train_data": (str(folder),), "output_dir": str(tmp_path), "train_bpe": 300}
    digests = load_corpus(PretrainFlags(**flags), None).digests
    assert [digest[:12] for digest in digests.values()] == [
        "0afea6bd9c95",
        "85e33d70a92e",
        "607638e648b7",
    ]
    named = [str(folder / "1.txt"), str(folder / "2*9.txt")]
    found = sources.find_corpus_files(named, "train", PretrainFlags(**flags))
    assert [path.stem for path in found[:3]] == ["1", "209", "219"]
    assert resumes_0_1(flags) and not resumes_0_1(flags | {"overwrite_output_dir": True})


def test_a_run_inside_its_data_folder_resumes(tmp_path, shard_folder):
    write_jsonl(tmp_path / "a.jsonl", documents(60))
    flags = (
        "--preset", "smoke", "--train_data", tmp_path, "--tokenizer", shard_folder,
        "--num_steps", 2, "--output_dir", tmp_path / "run", "--cache_dir", tmp_path / "cache",
        "--export", "false",
    )  # fmt: skip
    run_main(train_mlm, *flags, "--exit_steps", 1)
    run_main(train_mlm, *flags)
    assert result_of(tmp_path / "run")["resumed_from"] == 1


def test_warnings_outlive_the_process_that_filled_the_cache(
    tmp_path, shard_folder, capsys, monkeypatch
):
    path = write_jsonl(tmp_path / "a.jsonl", ["red fox<|endoftext|>"] * 20)
    for rank, times in [("1", 0), ("0", 1)]:
        monkeypatch.setenv("RANK", rank)
        load(path, tokenizer=str(shard_folder))
        assert capsys.readouterr().err.count("--split_on '<|endoftext|>'") == times


def test_shards_need_none_of_the_readers_of_raw_text(tmp_path, shard_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmsprint.text.raw_text", None)  # importing it now fails
    assert len(load(shard_folder).train) > 0
    with pytest.raises(ModuleNotFoundError, match="raw_text"):
        load(write_jsonl(tmp_path / "a.jsonl", documents(60)))
