import gzip
import json
import random
import re
import shlex

import pyarrow
import pyarrow.parquet
import pytest

from lmsprint.errors import InputError
from lmsprint.text import documents, records
from lmsprint.text.documents import read_documents
from lmsprint.text.flags import ReadFlags
from lmsprint.text.paths import find_files
from lmsprint.text.tables import TableFlags, read_table

TEXTS = ["Café “au lait”\nsecond line", 'a "quote", a \\ and ]', "x"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(path, content=None, **flags):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ["".join(document) for document in read_documents(path, ReadFlags(**flags))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", "\n" + LINES.replace("\n", "\r\n\r\n").rstrip()),
        ("a.jsonl", LINES.replace('"text"', '"Text "')),
        ("a.jsonl", LINES.replace('"text"', '"content"')),
        ("A.JSONL.GZ", gzip.compress(LINES.encode(), mtime=0)),
        *(("a.jsonl", LINES.encode(e)) for e in ["utf-8-sig", "utf-16", "utf-32"]),
        ("a.json", LINES),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
        ("a.json", json.dumps({"text": TEXTS})),
        ("a.json", json.dumps({"text": TEXTS, "version": 1})),
        ("a.json", json.dumps({"content": RECORDS, "errors": [{"code": 1}]})),
        ("a.json", json.dumps({"columns": ["id", "text"], "data": list(enumerate(TEXTS))})),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS))})),
        ("a.json", json.dumps({f"row {record['id']}": record for record in RECORDS})),
    ],
    ids=range(18),
)
def test_json_as_people_save_it(tmp_path, name, content):
    assert read(tmp_path / name, content) == TEXTS


@pytest.mark.parametrize("block", range(1, 40, 3))
def test_json_records_may_straddle_any_read(tmp_path, monkeypatch, block):
    monkeypatch.setattr(records, "BLOCK", block)
    rows = [{"score": -1.5e-7, "ok": False, "text": f"{text} 🙂"} for text in TEXTS * 5]
    assert read(tmp_path / "a.json", json.dumps(rows)) == [row["text"] for row in rows]


def test_empty_records_are_blank_and_half_a_surrogate_is_replaced(tmp_path):
    assert read(tmp_path / "a.jsonl", '{"text": null}\n{}\n{"text": "a\\ud83d"}') == [
        "",
        "",
        "a\ufffd",
    ]


@pytest.mark.parametrize(
    ("split_on", "expected"),
    [("file", ["a\nb\n\n \nc\n"]), ("blank", ["a\nb", "c"]), ("line", ["a", "b", "", " ", "c"])],
)
def test_text_files(tmp_path, split_on, expected):
    assert read(tmp_path / "a.txt", "\ufeffa\r\nb\r\n\r\n \r\nc\r\n", split_on=split_on) == expected


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"n": range(4), "words": [*TEXTS, None]}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet", text_field="words") == [*TEXTS, ""]
    for field, expected in [(None, "'n', 'words'"), ("n", "is not text")]:
        with pytest.raises(InputError, match=expected):
            read(tmp_path / "a.parquet", text_field=field)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", LINES + '{"text": oops}\n' + LINES, "a.jsonl, line 4: .* not valid JSON"),
        ("a.jsonl", LINES + '{"text": "cut', "line 4: .* not valid JSON"),
        ("a.jsonl", LINES + '{"title": "x"}', "line 4: no field 'text' among 'title'"),
        ("a.jsonl", '{"article": "a", "tags": []}', "no field 'text'"),
        ("a.jsonl", '{"article": "a", "replies": [{"text": "b"}]}\n' * 2, "no field 'text'"),
        ("a.jsonl", '{"text": 5}', "line 1: expected text, not 5"),
        ("a.jsonl", '{"text": 0}', "line 1: expected text, not 0"),
        ("a.jsonl", '["id", "some text"]\n["id", "more"]', "line 2: .* second array"),
        ("a.json", '[\n"a",\n"b"', "never closes"),
        ("a.json", '{"a":' * 100_000, "too deep"),
        ("a.txt", "é\nb\n".encode() + b"\xff", "line 3: not valid utf-8"),
        ("a.txt", bytes(range(256)) * 9, "binary data"),
        ("a.txt.gz", gzip.compress(b"words " * 999, mtime=0)[:-9], "cut short"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.docx", "x", "cannot read this kind"),
    ],
    ids=range(15),
)
def test_bad_files_are_named_with_their_line(tmp_path, name, content, expected):
    with pytest.raises(InputError, match=expected):
        read(tmp_path / name, content)


def test_finding_files(tmp_path):
    folder = tmp_path / "my data [v2]"
    for name in [
        "b.txt",
        "sub/a.jsonl.gz",
        "README.md",
        "tokenizer.json",
        ".git/x.txt",
        "photo.png",
    ]:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).touch()
    expected = [folder / "b.txt", folder / "sub/a.jsonl.gz"]
    assert find_files([str(folder), str(folder / "b.txt")]) == expected
    assert find_files([f"{tmp_path}/*/*.txt"]) == find_files([f"{folder}/*.txt"]) == expected[:1]
    assert find_files([f"{folder}/[bRt]*"]) == expected[:1]
    with pytest.raises(InputError, match="no data files at"):
        find_files([str(folder), f"{tmp_path}/*.bin"])


def test_a_fault_deep_in_one_long_record_is_named_by_its_own_line(tmp_path):
    (tmp_path / "a.json").write_text('\n{"data": [\n{"text": "a"},\n{"text": "b",}\n]}')
    with pytest.raises(InputError, match=r"line 2: the record .* in line 4\)"):
        list(read_documents(tmp_path / "a.json", ReadFlags()))


def write_rows(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(str(path), table.schema) as stream:
            stream.write_table(table)
    return path


def advised_field(message):
    return shlex.split(re.search(r"--text_field ('.*?'|\S+)", message)[1])[0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("count", [1, 3])
def test_dotted_names_reach_nested_fields(tmp_path, name, count):
    row = {"pair": {"en": "a box", "de": "eine Kiste"}, "a.b": "flat", "n": 1}
    path = write_rows(tmp_path / name, [row | {"turns": [{"say": "x"}, {"say": "y"}]}] * count)
    for field, expected in [
        ("pair.en", "a box"),
        ("Pair.DE,pair.en", "eine Kiste\na box"),
        ("a.b", "flat"),
    ]:
        assert read(path, text_field=field) == [expected] * count
    is_wrapper = (name, count) == ("a.jsonl", 1)
    assert read(path, text_field="turns.say") == (["x", "y"] if is_wrapper else ["x\ny"] * count)
    for field in ("pair", "pair.fr"):
        with pytest.raises(InputError, match=r"'pair\.en'") as error:
            read(path, text_field=field)
        assert read(path, text_field=advised_field(str(error.value))) == ["eine Kiste"] * count


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("turns.say", ["x", "y"]),
        ("turns.1.say", "y"),
        ("turns.say.0", "x"),
        ("turns.9", None),
        ("turns.a.b", [1]),
        ("META.title", "t"),
        ("spelled.k.1", 2),
        ("null.anything", None),
        ("meta.other", "absent"),
    ],
)
def test_pick_follows_keys_indices_and_cells_that_spell_an_object(name, expected):
    turns = [{"say": "x"}, {"say": "y"}, {"a.b": 1}]
    record = {"turns": turns, "meta": {"Title ": "t"}, "spelled": "{'k': [1, 2]}", "null": None}
    assert records.pick(record, name, "absent") == expected


def test_a_parquet_column_whose_name_is_also_a_nested_path_keeps_its_cells(tmp_path):
    row = {"a.b": {"b": 3}, "data": "x", "a": {"b": {"c": "y"}}}
    table = read_table(write_rows(tmp_path / "a.parquet", [row]), TableFlags(), [])
    assert list(table.cells("data")) == ["x"] and list(table.cells("a")) == [row["a"]]


def test_the_advice_for_a_record_of_another_shape_reads_both_shapes(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"id": "7", "the story": "be calm"}])
    with pytest.raises(InputError, match="line 2") as error:
        read(path)
    assert read(path, text_field=advised_field(str(error.value))) == ["a", "be calm"]
    with pytest.raises(InputError, match=r"line 2: .* mend or remove"):
        read(write_rows(path, [{"text": "a"}, {"id": "x7"}]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_unused_text_is_noted_with_the_flag_that_adds_it(tmp_path, name):
    row = {"id": "a1", "url": "https://a.org/b", "date": "2020-01-01 10:00", "text": "body"}
    rows = [row | {"title": title, "meta": {"zh": "明天下午开会"}} for title in (None, "A title")]
    path, notes = write_rows(tmp_path / name, rows), {}
    assert len(list(read_documents(path, ReadFlags(), notes.setdefault))) == 2
    assert [read(path, text_field=advised_field(note))[1] for note in notes.values()] == [
        "body\n明天下午开会",
        "body\nA title",
    ]
    notes.clear()
    list(read_documents(path, ReadFlags("text,title,meta.zh,tilte"), notes.setdefault))
    assert ["has 'tilte'" in note for note in notes.values()] == [True]


@pytest.mark.parametrize("block", [1, 3, 10, 999])
def test_a_mark_ends_documents_wherever_a_read_ends(tmp_path, monkeypatch, block):
    monkeypatch.setattr(records, "BLOCK", block)
    monkeypatch.setattr(documents, "BLOCK", block)
    rng = random.Random(block)
    texts = [
        "".join(rng.choices(["a", "<|", "b\nc", "|>"], k=rng.randint(1, 60))) for _ in range(40)
    ]
    joined = "".join(text + rng.choice(["<|end|>", "\n<|end|>\n"]) for text in texts)
    assert read(tmp_path / "a.txt", joined, split_on="<|end|>", encoding="utf-8") == texts
    content = json.dumps({"text": joined + "last"})
    assert read(tmp_path / "a.json", content, split_on="<|end|>") == [*texts, "last"]
    with pytest.raises(InputError, match="takes one of file, blank, line"):
        ReadFlags(split_on="lines")
