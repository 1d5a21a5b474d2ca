import bz2
import glob
import gzip
import importlib
import lzma
import random
import re
import shlex
from pathlib import Path

import pytest
from stand_in_hub import hub_here as hub_here

from lmsprint.errors import InputError
from lmsprint.text import paths
from lmsprint.text.documents import read_documents
from lmsprint.text.flags import ReadFlags
from lmsprint.text.paths import (
    RAW_SUFFIXES,
    find_files,
    find_split,
    held_out_beside,
    without_tests,
)
from lmsprint.text.tables import TABLE_SUFFIXES, TableFlags, find_tables, read_table

SET = "hf://datasets/owner/set"


@pytest.fixture(params=["local", "hub"])
def place(request, tmp_path):
    """Puts files of these sizes in a folder or a repository, and returns its path."""

    def put(sizes):
        contents = {name: name.encode().ljust(size) for name, size in sizes.items()}
        if request.param == "local":
            return str(write(tmp_path / "set", contents))
        server = request.getfixturevalue("hub_here")
        server.files |= {f"datasets/owner/set/{name}": data for name, data in contents.items()}
        return SET

    return put


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def names(files):
    return [file.read_text().strip() for file in files]


@pytest.mark.parametrize(
    ("train", "valid", "left"),
    [
        (
            ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
            ["data/validation-00000-of-00001.parquet"],
            ["data/test-00000-of-00001.parquet", "data/unsupervised-00000-of-00001.parquet"],
        ),
        (["web_train_000001.bin"], ["web_val_000000.bin"], ["source.jsonl"]),
        (["train/a/x.txt", "train/test-drive.txt"], ["dev/a/x.txt"], ["test/b/train.txt"]),
        (["train.csv"], ["dev.csv"], ["original/all.csv"]),
        (["c4-train.0.json.zst"], [], ["c4-test.0.json.zst"]),
        (["a.txt", "b.txt", "eval.md", "last-train.txt", "z.txt"], [], []),
    ],
)
def test_splits(place, capsys, train, valid, left):
    sizes = dict.fromkeys(train + valid, 100) | dict.fromkeys(left, 600)
    folder = place(sizes | {"README.md": 9999, "CHANGELOG.md": 9999})
    assert names(find_split(folder, RAW_SUFFIXES)) == train
    said = capsys.readouterr().err
    assert all(name in said for name in left)
    assert names(held_out_beside(folder, RAW_SUFFIXES, "valid")) == valid


def split_files(pattern):
    found = [held_out_beside(pattern, TABLE_SUFFIXES, split) for split in ("valid", "test")]
    return [" ".join(names(files)) for files in (find_split(pattern, TABLE_SUFFIXES), *found)]


COLA = "in_domain_train in_domain_dev out_of_domain_dev"
GLUE = {  # what the download script leaves beside the splits
    "CoLA": [f"original/{f}/{name}.tsv" for f in ("raw", "tokenized") for name in COLA.split()],
    "SST-2": [f"original/{name}.txt" for name in ("datasetSentences", "datasetSplit", "STree")],
    "MRPC": ["dev_ids.tsv", "msr_paraphrase_train.txt", "msr_paraphrase_test.txt"],
    "STS-B": ["LICENSE.txt", "readme.txt", *(f"original/sts-{s}.tsv" for s in ("train", "dev"))],
    "QQP": ["original/quora_duplicate_questions.tsv"],
    "MNLI": [
        f"original/multinli_1.0_{split}.{ending}"
        for split in ("train", "dev_matched", "dev_mismatched")
        for ending in ("jsonl", "txt")
    ],
    "QNLI": ["cached_train_BertTokenizer_128_qnli"],  # from transformers' example
    "RTE": [],
    "WNLI": [],
}


@pytest.mark.parametrize("task", GLUE)
def test_glue_as_it_is_downloaded(place, task):
    kinds = ["_matched", "_mismatched"] if task == "MNLI" else [""]
    expected = ["train.tsv", *(" ".join(f"{s}{k}.tsv" for k in kinds) for s in ("dev", "test"))]
    folder = place(dict.fromkeys(" ".join(expected).split(), 50) | dict.fromkeys(GLUE[task], 900))
    assert split_files(folder) == expected
    if folder != SET:
        assert split_files(f"{folder}/train.tsv") == split_files(f"{folder}/tr*.tsv") == expected


@pytest.mark.parametrize(
    ("train", "valid", "test", "others"),
    [
        ("training.csv", "", "testing.csv", ""),
        ("train.tsv", "devel.tsv", "test.tsv", "sample_submission.csv"),
        ("TrainSet.csv", "DevSet.csv", "testset.csv", ""),
        ("reviews.csv", "", "reviews_test.csv", ""),
        ("corpus.txt test-drive.txt", "valid.txt", "test_data.txt", ""),
        ("a.csv b.csv training_manuals.csv", "", "", ""),
        ("hr/a.txt sales/a.txt training/a.txt", "", "", ""),
        ("de/train.csv en/train.csv", "de/dev.csv en/dev.csv", "", ""),
        ("Train/a.csv", "Validation/a.csv", "imdb_test/a.csv", ""),
        ("eng.train.txt", "eng.testa.txt", "eng.testb.txt", ""),
        ("train.csv", "val.csv", "test.csv", "train_val.csv train_test.csv test_labels.csv"),
        ("engtrain.txt", "", "engtest.txt", ""),
        ("trn.csv", "dev.csv", "tst.csv", ""),
        ("train_en/a.csv", "dev_en/a.csv", "test_en/a.csv", ""),
        ("constrain.csv contest.csv latest.csv", "", "", ""),
        ("blood_test.txt cars.txt web_development.txt", "", "", ""),
        ("train_1.csv train_2.csv", "dev_1.csv dev_2.csv dev_3.csv", "", ""),
    ],
)
def test_each_file_is_in_its_split(place, train, valid, test, others):
    folder = place(dict.fromkeys(f"{train} {valid} {test} {others}".split(), 50))
    assert split_files(folder) == [train, valid, test]


def test_a_file_named_outright_takes_only_its_own_validation_file(tmp_path):
    files = ["train_1", "dev_1", "dev_2", "train_en", "dev_de", "other_dev", "reviews"]
    write(tmp_path, {f"{name}.csv": name.encode() for name in files})
    assert split_files(f"{tmp_path}/train_1.csv") == ["train_1", "dev_1", ""]
    for name in ("reviews", "dev_1"):
        assert split_files(f"{tmp_path}/{name}.csv") == [name, "", ""]
    assert "dev_de" not in split_files(f"{tmp_path}/train_en.csv")[1]


@pytest.mark.parametrize(
    "twin", ["train.csv.gz", "train.jsonl", "train_small.csv", "train (1).csv"]
)
def test_copies_are_refused_until_one_is_named(tmp_path, twin):
    write(tmp_path, {name: name.encode() for name in ("train.csv", twin, "dev.csv")})
    with pytest.raises(InputError, match="may hold the same rows"):
        split_files(str(tmp_path))
    assert split_files(f"{tmp_path}/train.csv") == ["train.csv", "dev.csv", ""]


def test_a_test_file_that_the_shell_names_never_trains(tmp_path):
    files = [f"{tmp_path}/{x}.csv" for x in ("blood_test", "reviews", "reviews_test", "test")]
    write(tmp_path, dict.fromkeys(files, b""))
    assert without_tests(files) == files[:2] and without_tests(files[3:]) == files[3:]
    with pytest.raises(InputError, match=r"blood_test\.csv may be held out.*one by one"):
        find_split(str(tmp_path), TABLE_SUFFIXES)


@pytest.mark.parametrize("whole", ["all.jsonl", "reviews_full.jsonl", "CombinedData.jsonl"])
def test_a_whole_data_set_beside_its_validation_split_is_refused(place, whole):
    with pytest.raises(InputError, match=r"may hold the rows of dev\.jsonl"):
        find_split(place({whole: 90, "dev.jsonl": 10}), RAW_SUFFIXES)


def test_a_whole_data_set_with_train_in_its_name_trains(place):
    folder = place({"all_train.jsonl": 90, "dev.jsonl": 10})
    assert names(find_split(folder, RAW_SUFFIXES)) == ["all_train.jsonl"]


def test_documents_with_attributes_name_the_folder_to_give(place):
    folder = place({"v1/documents/a.jsonl": 50, "v1/attributes/quality/a.jsonl": 50})
    with pytest.raises(InputError, match="attributes") as error:
        find_split(folder, RAW_SUFFIXES)
    advised = shlex.split(str(error.value).partition("give ")[2])
    assert names(find_files(advised)) == ["v1/documents/a.jsonl"]


@pytest.mark.parametrize(
    ("large", "advised"),
    [("a/big.csv", [["a/big.csv"], ["notes.txt"]]), ("corpus.7z", [["notes.txt"]])],
)
def test_passing_over_most_bytes_is_refused_with_advice_that_works(place, large, advised):
    folder = place({"notes.txt": 100, large: 101})
    with pytest.raises(InputError, match=f"most of its bytes .* in {large}") as error:
        find_files([folder])
    globs = [shlex.split(word) for word in re.findall(r"give ('.*?')", str(error.value))]
    assert [names(find_files(words)) for words in globs] == advised


def test_a_large_file_of_no_split_is_refused_and_a_small_one_named(place, capsys):
    folder = place({"train.jsonl": 50, "valid.jsonl": 50, "a.jsonl": 99, "b.ndjson": 99})
    with pytest.raises(InputError, match=r"a\.jsonl, b\.ndjson, of no split"):
        find_split(folder, RAW_SUFFIXES)
    assert names(find_split(f"{folder}/*.jsonl", RAW_SUFFIXES)) == ["train.jsonl"]
    assert "and not a.jsonl" in capsys.readouterr().err


def test_a_lone_training_file_does_not_push_out_a_corpus(place):
    with pytest.raises(InputError, match=r"web/a\.jsonl, of no split"):
        find_split(place({"train.jsonl": 50, "web/a.jsonl": 99}), RAW_SUFFIXES)


def test_hub_globs_follow_the_rules_of_glob(tmp_path):
    rng = random.Random(0)
    folders = ["", "en/", "en/2023.en/", "de/", ".hidden/", "de/en/"]
    files = [folder + name for folder in folders for name in ("a.txt", "b.json", ".c.txt")]
    write(tmp_path, dict.fromkeys(files, b""))
    pieces = ["*", "*", "**", "**", "en", "*.en", "?e", "*.txt", "[ab].*", ".hidden"]
    fitted = 0
    for _ in range(300):
        pattern = rng.choices(pieces, k=rng.randint(1, 3))
        if pattern[-1] == "**":  # which `glob` lets the last part of a file's name precede
            pattern.append("*")
        matches = glob.glob("/".join(pattern), root_dir=tmp_path, recursive=True)
        expected = [f for f in files if any(f"{f}/".startswith(f"{m}/") for m in matches)]
        assert [f for f in files if paths._matched_length(pattern, f.split("/"))] == expected, (
            pattern
        )
        fitted += bool(expected)
    assert fitted > 100


def test_hub_folders_with_a_dot_and_revisions(hub_here):
    for revision in ("", "@v1", "@refs/convert/parquet"):
        name = f"datasets/owner/set{revision}/20231101.en/a.txt"
        hub_here.files[name] = f"at {revision}".encode()
    for given, expected in [("", "at"), ("@v1", "at @v1")] + [
        (f"@{name}", "at @refs/convert/parquet")
        for name in ("refs/convert/parquet", "refs%2Fconvert%2Fparquet", "~parquet")
    ]:
        for tail in ("20231101.en", "20231101.en/a.txt", "**/*.txt"):
            assert names(find_files([f"{SET}{given}/{tail}"])) == [expected]
    with pytest.raises(InputError, match=r"no data files .* \*\*/ crosses"):
        find_files([f"{SET}/*.txt"])


def test_only_the_wanted_split_is_fetched_and_only_a_full_cache_works_offline(hub_here, tmp_path):
    from huggingface_hub import constants

    for name in ("en/train.txt", "en/test.txt", "de/a.txt", "de/b.txt"):
        hub_here.files[f"datasets/owner/set/{name}"] = name.encode()
    online = find_split(f"{SET}/en", RAW_SUFFIXES) + find_files([f"{SET}/de/a.txt"])
    assert names(online) == ["en/train.txt", "de/a.txt"] and len(hub_here.downloads) == 2
    for hub_here.status, constants.HF_HUB_OFFLINE in [(503, False), (None, True)]:
        assert (
            find_split(f"{SET}/en/*.txt", RAW_SUFFIXES) + find_files([f"{SET}/de/a.txt"]) == online
        )
        with pytest.raises(InputError, match="cannot list"):
            find_files([f"{SET}/de"])
    with pytest.raises(InputError, match=r"cannot fetch en/test\.txt"):
        find_files([f"{SET}/en"])
    constants.HF_ASSETS_CACHE = str(tmp_path / "none")  # as if another program had filled the cache
    assert find_files([f"{SET}/de/a.txt"]) == online[1:]
    with pytest.raises(InputError, match="cannot list"):  # the cache lacks de/b.txt
        find_files([f"{SET}/de"])


def test_offline_another_programs_download_counts_only_if_it_is_whole(hub_here):
    import huggingface_hub as client

    commit = "1" * 40
    for name in ("en/a.txt", "de/a.txt"):
        hub_here.files[f"datasets/owner/set@{commit}/{name}"] = name.encode()
    if not hasattr(client, "get_cached_repo_tree"):
        pytest.skip("this huggingface-hub keeps no listing")
    client.snapshot_download(
        "owner/set", repo_type="dataset", revision=commit, allow_patterns="en/*"
    )
    (snapshot,) = Path(client.constants.HF_HUB_CACHE).glob("*/snapshots/*/en")
    snapshot.parent.rename(snapshot.parent.with_name(commit))  # the stand-in makes up its own
    client.constants.HF_HUB_OFFLINE = True
    assert names(find_files([f"{SET}@{commit}/en"])) == ["en/a.txt"]
    with pytest.raises(InputError, match=r"cannot fetch de/a\.txt"):
        find_files([f"{SET}@{commit}"])


@pytest.mark.parametrize("ending", paths.COMPRESSIONS)
def test_compressed_files_are_read_whole_or_refused(tmp_path, ending):
    module = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(ending)
    compress = (module or importlib.import_module(paths.ZSTD)).compress
    packed = compress(b'{"text": "one"}\n') + compress('{"text": "twö"}\n'.encode())
    write(tmp_path, {f"a.jsonl{ending.upper()}": packed, "CHANGELOG.md": b"Version 2"})
    (path,) = find_files([str(tmp_path)])
    assert ["".join(text) for text in read_documents(path, ReadFlags())] == ["one", "twö"]
    assert find_tables(str(tmp_path)) == [path]
    assert read_table(path, TableFlags(), ["text"]).texts("text") == ["one", "twö"]
    for damaged in (packed[:-3], packed[:12] + bytes(20) + packed[32:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="cut short"):
            list(read_documents(path, ReadFlags()))


def test_output_is_not_data_and_links_are_followed(tmp_path, capsys):
    run = {"run.json": b'{"format_version": 1}', "metrics.jsonl": b"{}", "model/config.json": b""}
    others = ["final/config.json", "final/model.safetensors", "final/generation_config.json"]
    others += [f"cache/shards-{'0' * 20}/shard_000000.bin", "runs/a/checkpoints/step_1.safetensors"]
    mine = ["a.jsonl", "runs/a/notes.txt", "words/result.json", "words/run.json"]
    contents = run | {f"runs/a/{name}": content for name, content in run.items()}
    contents |= dict.fromkeys(others, bytes(999)) | {name: name.encode() for name in mine}
    folder = write(tmp_path / "data", contents)
    (folder / "x").symlink_to(write(tmp_path / "elsewhere", {"b.txt": b"linked"}))
    (folder / "up").symlink_to(tmp_path)
    assert names(find_files([str(folder)])) == [*mine, "linked"]
    said = capsys.readouterr().err
    assert "own output" in said and "data/up" in said
    assert names(find_files([f"{folder}/[!u]*/**/*.json*"])) == mine[2:]
    (tmp_path / "elsewhere/c.txt").symlink_to("lost.txt")
    with pytest.raises(InputError, match=r"c\.txt is a link to nothing"):
        find_files([str(folder)])
