import hashlib
import json
import random
import re
import shlex

import numpy as np
import pytest
import tokenizers
from helpers import documents, refusal, reviews, run_main, write_jsonl, write_records, write_tsv

import prepare
from lmsprint.text import raw_text
from lmsprint.text.flags import ReadFlags
from lmsprint.tokenizer import load_tokenizer


def stored_tokens(folder, dtype="<u2"):
    """Read as modded-nanogpt would."""
    shards = []
    for path in sorted(folder.glob("*.bin")):
        magic, version, count = np.fromfile(path, "<i4", 3)
        shards.append(np.fromfile(path, dtype, offset=1024))
        assert (magic, version, count) == (20240520, 1 if dtype == "<u2" else 2, len(shards[-1]))
    return np.concatenate(shards)


@pytest.mark.parametrize("workers", [1, 3])
def test_shards_hold_the_documents_in_order(tmp_path, shard_folder, capsys, monkeypatch, workers):
    monkeypatch.setattr(raw_text, "JOB_CHARACTERS", 200)
    texts = [*documents(60), "a", "[CLS] quoted [MASK]"]
    files = (
        write_jsonl(tmp_path / "a.jsonl", ["", *texts[:30], " \n"]),
        write_jsonl(tmp_path / "b.jsonl", texts[30:]),
    )
    run_main(
        prepare, *files, "--output_dir", tmp_path / "out", "--tokenizer", shard_folder,
        "--shard_tokens", 999, "--workers", workers,
    )  # fmt: skip
    oracle = tokenizers.Tokenizer.from_file(str(shard_folder / "tokenizer.json"))
    oracle.encode_special_tokens = True
    expected = np.array([i for text in texts for i in oracle.encode(text).ids], "<u2")
    assert np.array_equal(stored_tokens(tmp_path / "out"), expected) and (expected == 1).sum() == 62
    digest = hashlib.sha256(expected.tobytes()).hexdigest()
    assert json.loads(capsys.readouterr().out) == {
        "documents": 62,
        "tokens": len(expected),
        "skipped": 2,
        "sha256": digest,
    }


def test_a_document_of_ten_million_tokens(tmp_path, shard_folder, tokenizer):
    line = "The red fox: 0123456789 0123456789 0123456789.\n"
    ids = tokenizer.encode(line)
    repeats = 10**7 // len(ids) + 1
    (tmp_path / "long.txt").write_text(line * repeats)
    run_main(
        prepare, tmp_path / "long.txt", "--output_dir", tmp_path / "out",
        "--tokenizer", shard_folder,
    )  # fmt: skip
    assert np.array_equal(stored_tokens(tmp_path / "out"), np.r_[1, np.tile(ids, repeats), 2])


def test_a_large_vocabulary_is_stored_in_uint32(tmp_path):
    vocab = {f"word{i}": i for i in range(70_000)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "word0")).save(
        str(tmp_path / "words.json")
    )
    text = write_jsonl(tmp_path / "a.jsonl", ["word69999"])
    run_main(
        prepare, text, "--output_dir", tmp_path / "out", "--tokenizer", tmp_path / "words.json"
    )
    assert stored_tokens(tmp_path / "out", "<u4").tolist() == [70_000, 69_999, 70_001]


def test_a_poor_fit_is_reported_and_a_trained_bpe_cures_it(tmp_path, shard_folder, capsys):
    text = write_jsonl(tmp_path / "a.jsonl", ["Рыжая лиса бежит через глубокую реку. " * 20])
    run_main(prepare, text, "--output_dir", tmp_path / "poor", "--tokenizer", shard_folder)
    assert "fits this text poorly" in capsys.readouterr().err
    run_main(prepare, text, "--output_dir", tmp_path / "good", "--train_bpe", 290)
    assert (
        "poorly" not in capsys.readouterr().err
        and load_tokenizer(str(tmp_path / "good")).size == 290
    )


def test_the_sample_for_a_bpe_is_bounded_and_spread(tmp_path, monkeypatch):
    monkeypatch.setattr(raw_text, "BPE_SAMPLE_CHARACTERS", 10_000)
    files = [write_jsonl(tmp_path / f"{letter}.jsonl", [letter * 1000] * 100) for letter in "ab"]
    assert "".join(raw_text.sample_texts(files, ReadFlags())) == "a" * 5000 + "b" * 5000


def test_old_shards_are_replaced_only_on_request_and_on_success(tmp_path, shard_folder, capsys):
    out = tmp_path / "out"
    good = write_jsonl(tmp_path / "good.jsonl", documents(9))
    bad = write_jsonl(tmp_path / "bad.jsonl", [""])
    flags = "--output_dir", out, "--tokenizer", shard_folder
    run_main(prepare, good, *flags, "--shard_tokens", 50)
    before = {path: path.read_bytes() for path in out.iterdir()}
    capsys.readouterr()
    assert "--overwrite_output_dir" in refusal(capsys, prepare, good, *flags)
    assert "found no text" in refusal(capsys, prepare, bad, *flags, "--overwrite_output_dir")
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    run_main(prepare, good, *flags, "--overwrite_output_dir")
    assert sorted(path.name for path in out.iterdir()) == ["shard_000000.bin", "tokenizer.json"]


def test_a_spreadsheets_texts_give_the_tokens_of_the_same_json(tmp_path, shard_folder, capsys):
    texts = [text for text, _ in reviews(30)]
    (tmp_path / "a.csv").write_text("Label;Text\r\n" + "".join(f"1;{text}\r\n" for text in texts))
    for path in (tmp_path / "a.csv", write_jsonl(tmp_path / "a.jsonl", texts)):
        run_main(prepare, path, "--tokenizer", shard_folder, "--output_dir", f"{path}.shards")
    table, records = capsys.readouterr().out.splitlines()
    assert table == records and json.loads(table)["documents"] == 30


def test_the_sample_follows_the_bytes_of_many_files_and_reaches_their_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(raw_text, "BPE_SAMPLE_CHARACTERS", 50_000)
    files = [tmp_path / f"{i}.txt" for i in range(1000)]
    for path in files:
        path.write_text("s" * 100)
    assert "".join(raw_text.sample_texts(files[:500], ReadFlags())) == "s" * 50_000
    files.append(write_jsonl(tmp_path / "large.jsonl", ["a" * 500] * 300 + ["z" * 500] * 500))
    sample = "".join(raw_text.sample_texts(files, ReadFlags()))
    assert [sample.count(letter) for letter in "saz"] == pytest.approx([1e4, 15e3, 25e3], abs=500)


def test_a_short_vocabulary_is_reported(tmp_path, capsys):
    rng = random.Random(0)
    for i in range(1000):
        (tmp_path / f"{i}.txt").write_text("".join(rng.choices("abcdefgh", k=6)))
    flags = tmp_path, "--output_dir", tmp_path / "out", "--overwrite_output_dir", "--train_bpe"
    run_main(prepare, *flags, 16384)
    reached = int(re.search(r"give --train_bpe (\d+)", capsys.readouterr().err)[1])
    assert reached == load_tokenizer(str(tmp_path / "out")).size > 1500
    run_main(prepare, *flags, reached)  # beside the shards of the first
    out, err = capsys.readouterr()
    assert json.loads(out)["documents"] == 1000 and "yields only" not in err


def test_a_file_of_many_articles_is_told_of_split_on(tmp_path, shard_folder, capsys):
    def prepared(*words):
        flags = "--tokenizer", shard_folder, "--output_dir", tmp_path / "out"
        run_main(prepare, tmp_path / "a.txt", *flags, "--overwrite_output_dir", *words)
        out, err = capsys.readouterr()
        return json.loads(out)["documents"], err

    (tmp_path / "a.txt").write_text('<doc id="1">\nA fox.\n\nIt runs.\n</doc>\n' * 5)
    assert prepared(*shlex.split(re.search(r"--split_on '.*'", prepared()[1])[0]))[0] == 5
    (tmp_path / "a.txt").write_text("= A fox =\nIt runs.\n\n" * 5)
    assert "--split_on" in prepared()[1] and prepared("--split_on", "blank")[0] == 5


def test_an_absurd_vocabulary_is_refused(tmp_path, capsys):
    words = write_jsonl(tmp_path / "a.jsonl", ["a fox"]), "--output_dir", tmp_path / "out"
    assert "--train_bpe" in refusal(capsys, prepare, *words, "--train_bpe", 10**12)


def test_spelled_marks_and_unused_fields_are_named_once_with_advice_that_works(
    tmp_path, shard_folder, tokenizer, capsys
):
    def prepared(*words):
        out = tmp_path / "out"
        flags = "--tokenizer", shard_folder, "--output_dir", out, "--overwrite_output_dir"
        run_main(prepare, *flags, "--files", *words)
        return tokenizer.decode(stored_tokens(out)), capsys.readouterr().err

    for i in range(2):
        (tmp_path / f"{i}.txt").write_text("One fox.\n<|endoftext|>\nTwo.\n<|endoftext|>\n")
        write_records(tmp_path / f"{i}.jsonl", [{"text": "One fox.", "more": "An owl."}] * 2)
        write_tsv(tmp_path / f"{i}.tsv", [("One fox.", "An owl.")] * 2, ("text", "more"))
    for kind, expected in [
        ("txt", "[CLS]One fox.[SEP][CLS]Two.[SEP]" * 2),
        *((kind, "[CLS]One fox.\nAn owl.[SEP]" * 4) for kind in ("jsonl", "tsv")),
    ]:
        (advice,) = re.findall(
            r"--(?:split_on|text_field) \S+", prepared(tmp_path / f"*.{kind}")[1]
        )
        text, said = prepared(tmp_path / f"*.{kind}", *shlex.split(advice))
        assert text == expected and advice.split()[0] not in said
    (tmp_path / "failed.jsonl").touch()
    assert re.search("no text, such as .*failed", prepared(tmp_path / "*.jsonl")[1])
    (tmp_path / "a.csv").write_text("text~n\nOne, fox~1\nTwo~2\n")
    assert prepared(tmp_path / "a.csv", "--separator", "~")[0] == "[CLS]One, fox[SEP][CLS]Two[SEP]"
