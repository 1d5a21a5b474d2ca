"""Labelled files as people save them. This covers tables.py too."""

import contextlib
import csv
import gzip
import io
import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SHARED, needs_shared, refusal, run_main, write_records, write_shard, write_tsv

import prepare
from lmsprint.errors import InputError
from lmsprint.tasks.base import find_data
from lmsprint.text import spool
from lmsprint.text.labelled import KNOWN_FIELDS, LabelledReader, TaskFlags
from lmsprint.text.labels import class_spellings, label_key
from lmsprint.text.tables import TableFlags, read_table

ROWS = [
    ("A café, by the river; so calm", "good"),
    ('She said "no" twice', "bad"),
    ('"Quoted" from the start', "good"),
    ("NA", "bad"),
    ("It spells [SEP] and [MASK], too", "bad"),
    ("Review", "good"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(separator=",", header=("text", "label"), rows=ROWS, **dialect):
    out = io.StringIO()
    dialect = {"lineterminator": "\n"} | dialect
    csv.writer(out, delimiter=separator, **dialect).writerows([header, *rows])
    return out.getvalue()


GLUE = "sentence\tlabel\n" + "".join(f"{text} \t{label}\n" for text, label in ROWS)
SAVED = {
    "plain.csv": delimited(),
    "glue.tsv": GLUE,
    "quoted.tsv": delimited("\t"),
    "all quoted [1].csv": delimited(quoting=csv.QUOTE_ALL),
    "from R.tsv": delimited("\t", quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"),
    "semicolons.csv": delimited(";"),
    "bars.txt": delimited("|"),
    "tabs.csv": delimited("\t"),
    "commas.tsv": delimited(),
    "hint.csv": "sep=;\n" + delimited(";"),
    "title.csv": "Reviews, exported on Monday\n\n" + delimited(";"),
    "padded title.csv": "Reviews,\n,\n" + delimited(),
    "named title.csv": "Review\n" + delimited(),
    "blank rows.csv": "\n" + delimited().replace("\n", "\n,\n \n"),
    "case.csv": delimited(header=(" TEXT", "Label "), rows=[(t, f" {c} ") for t, c in ROWS]),
    "label case.csv": delimited(rows=[*ROWS[:-1], (ROWS[-1][0], "ＧOOD")]),
    "index.csv": delimited(
        header=("", "label", "text", ""), rows=[(i, c, t, "") for i, (t, c) in enumerate(ROWS)]
    ),
    "spaced.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "joined.csv": delimited(rows=ROWS[:2]) + "\ufeff" + delimited(rows=ROWS[2:]),
    "headless.tsv": GLUE.partition("\n")[2],
    "german.csv": delimited(";", ("Rezension", "Urteil")),
    "crlf.csv": delimited().replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": delimited().replace("\n", "\r"),
    "unicode.txt": delimited("\t").replace("\n", "\r\n").encode("utf-16"),
    "zipped.tsv.gz": gzip.compress(GLUE.encode()),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)).replace('"text"', '"Text"', 1),
    "array.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lists.json": json.dumps({key: [r[key] for r in RECORDS] for key in RECORDS[0]}),
    "pandas.json": json.dumps(
        {key: dict(enumerate(r[key] for r in RECORDS)) for key in RECORDS[0]}
    ),
    "split.json": json.dumps({"columns": ["text", "label"], "data": ROWS}),
}


def read(tokenizer, *paths, **flags):
    reader = LabelledReader(TaskFlags(**flags), tokenizer)
    rows = reader.read(paths)
    return [(*map(tokenizer.decode, row.ids(tokenizer.encode)), row.label) for row in rows]


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, tokenizer, name):
    rows = LabelledReader(TaskFlags(), tokenizer).read([saved(tmp_path, name, SAVED[name])])
    assert [(*row.texts, label_key(row.label)) for row in rows] == ROWS
    assert class_spellings(row.label for row in rows) == ("bad", "good")
    assert all(tokenizer.is_ordinary[row.ids(tokenizer.encode)[0]].all() for row in rows)


@pytest.mark.parametrize("separator", ",;\t|")
def test_whatever_the_csv_module_writes_reads_back(tmp_path, separator):
    rng = random.Random(0)
    for _ in range(150):
        rows = [
            ["a" + "".join(rng.choices('ab ,;|\t\n""', k=rng.randrange(6))) + "z", "x"]
            for _ in range(5)
        ]
        rows[0][0] = rng.choice(["", '"']) + rows[0][0]
        path = saved(tmp_path, "t.csv", delimited(separator, rows=rows))
        try:
            table = read_table(path, TableFlags(), ["text"])
        except InputError as error:  # a cell with a tab and a newline may be two rows
            assert separator == "\t" and "--quoted true" in str(error)
            table = read_table(path, TableFlags(quoted=True), ["text"])
        assert [cells for _, cells in table.rows] == rows


def test_glues_stray_quotes_swallow_no_rows(tmp_path, tokenizer):
    rows = [('"It opens', "a"), ("in between", "b"), ('and closes"', "a"), ('"whole"', "b")]
    assert read(tokenizer, write_tsv(tmp_path / "t.tsv", rows)) == rows
    assert read(tokenizer, write_tsv(tmp_path / "t.tsv", rows[3:]), quoted=False) == rows[3:]
    uneven = write_tsv(tmp_path / "t.tsv", [*rows, ("no label",)])
    with pytest.raises(InputError, match=r"line 2: .*whole rows.*--quoted false"):
        read(tokenizer, uneven)
    assert read(tokenizer, uneven, quoted=False) == rows


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("text,label\na b,x\nc, d,y\n", {}, "line 3: 3 cells"),
        ('text,label\na,x\n"b, c,y\nd,x\n', {}, "line 3: a quote"),
        ("text,label\n", {}, "no rows"),
        ("", {}, "no rows"),
        ("text,label,Label\na,x,y\n", {"label_field": "LABEL"}, "2 columns named"),
        ("text,a,b\n" + "t u,1,2\nv w,2,1\n" * 2, {}, "--label_field"),
        ("text,label\na,x\n", {"text_field": "body"}, "no column 'body' among 'text', 'label'"),
        ("text,label\na,\n", {}, "no row with both"),
    ],
)
def test_unclear_files_are_refused_with_the_place(tmp_path, tokenizer, content, flags, expected):
    with pytest.raises(InputError, match=expected):
        read(tokenizer, saved(tmp_path, "t.csv", content), **flags)


def test_rows_without_a_label_are_counted(tmp_path, tokenizer, capsys):
    labels = [1, "1.0", -1, "", "-", "NaN", "unsure", "n/a", "#DIV/0!", "1E+00"]
    path = write_tsv(
        tmp_path / "t.tsv", [*(("a", label) for label in labels), ("", 1), ("short",), ("Total", 3)]
    )
    reader = LabelledReader(TaskFlags(ignore_labels=("Unsure",)), tokenizer)
    assert [row.label for row in reader.read([path])] == ["1", "1", "-1", "1"]
    assert (
        reader.counts == {"unlabelled": 8, "empty": 1}
        and "t.tsv, line 5" in capsys.readouterr().err
    )
    signs = [("a", "+"), ("b", "-"), ("c", "none")]
    assert read(tokenizer, write_tsv(path, signs)) == signs


def test_parquet_and_saved_datasets_name_their_classes(tmp_path, tokenizer):
    features = {"features": {"label": {"_type": "ClassLabel", "names": ["no", "maybe", "yes"]}}}
    table = pa.table(
        {"premise": ["a", "b", "c"], "hypothesis": ["d", "e", "f"], "label": [2, -1, 0]}
    )
    expected = [("a", "d", "yes"), ("c", "f", "no")]
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": features})}),
        tmp_path / "t.parquet",
    )
    assert read(tokenizer, tmp_path / "t.parquet") == expected

    splits = ["train", "validation_matched", "validation_mismatched", "test"]
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": splits}))
    for split in splits:
        (tmp_path / split).mkdir()
        (tmp_path / split / "state.json").write_text('{"_data_files": [{"filename": "d.arrow"}]}')
        (tmp_path / split / "dataset_info.json").write_text(json.dumps(features))
        with pa.ipc.new_stream(tmp_path / split / "d.arrow", table.schema) as writer:
            writer.write(table)
    train, sets = find_data(TaskFlags(train_data=(str(tmp_path),)))
    assert read(tokenizer, *train) == expected and list(sets) == splits[1:3]
    (tmp_path / "train/state.json").write_text('{"_data_files": [{"filename": "../test/d.arrow"}]}')
    with pytest.raises(InputError, match="its own folder"):
        read(tokenizer, *train)


def test_kberts_shards_read_back_and_are_scored_apart(tmp_path, tokenizer):
    a, b = tokenizer.encode("The fox").tolist(), tokenizer.encode("The mill").tolist()
    tokens = [t for label in (1, 65535, 2, 0) for t in (1, label, 65535, *a, 2, *b, 2)]
    for name in ("matched_000000", "matched_000001", "mismatched_000000"):
        path = write_shard(tmp_path / f"mnli_validation_{name}.bin", [*tokens, 0, 0])
    assert read(tokenizer, path) == [("The fox", "The mill", label) for label in "120"]
    assert [row[2] for row in read(tokenizer, path, label_names=("e", "n", "c"))] == list("nce")
    _, sets = find_data(TaskFlags(valid_data=(f"{tmp_path}/mnli_validation_*.bin", f"x={path}")))
    assert {name: len(files) for name, files in sets.items()} == {
        "x": 1, "mnli_validation_matched": 2, "mnli_validation_mismatched": 1,
    }  # fmt: skip
    with pytest.raises(InputError, match="does not begin with"):
        read(tokenizer, write_shard(path, [1, *a, 2]))


def test_prepared_shards_equal_their_table(tmp_path, tokenizer, shard_folder, capsys):
    table, out = saved(tmp_path, "t.csv", delimited()), tmp_path / "out"
    flags = table, "--task", "classify", "--output_dir", out, "--shard_tokens", 50
    assert "--tokenizer" in refusal(capsys, prepare, *flags)
    run_main(prepare, *flags, "--tokenizer", shard_folder)
    assert json.loads(capsys.readouterr().out)["documents"] == len(ROWS)
    shards, _ = find_data(TaskFlags(train_data=(str(out),)))
    assert len(shards) > 1 and read(tokenizer, *shards) == ROWS
    shutil.copy(table, out / "labels.json")
    with pytest.raises(InputError, match="is damaged"):
        read(tokenizer, *shards)


@needs_shared
@pytest.mark.parametrize(
    ("name", "count", "columns"),
    [
        ("sst2/dev.tsv", 872, ["sentence", "label"]),
        ("nli/taxinli10k.tsv", 10071, ["prem", "hyp", "label"]),
        ("nli/taxinli10k_MNLIDev.tsv", 7727, ["prem", "hyp", "label"]),
        ("nli/new-protocols-base-val.tsv", 1268, ["sentence1", "sentence2", "gold_label"]),
    ],
)
@pytest.mark.slow
def test_real_files_equal_the_csv_modules_reading(tokenizer, name, count, columns):
    with (SHARED / name).open(newline="", encoding="utf-8") as file:
        rows = [
            tuple(row[c].strip() for c in columns) for row in csv.DictReader(file, delimiter="\t")
        ]
    assert len(rows) == count
    assert read(tokenizer, SHARED / name) == [row for row in rows if row[-1] not in ("", "-")]


@pytest.mark.parametrize(
    ("content", "flags", "columns", "count"),
    [
        ("text\ngood\nbad\nno, comment\ntext\nfine", {}, ["text"], 5),
        ("text\nGreat price, quality, and service\nbad", {}, ["text"], 2),
        ("ok\tx\nGreat price, quality, and service\ty\nbad\tx", {}, ["1", "2"], 3),
        (
            "utterance,act\nit is,statement\nis it,question\nwho,question",
            {},
            ["utterance", "act"],
            3,
        ),
        ("it is,statement\nis it,question\nwho,question", {"text_field": "1"}, ["1", "2"], 3),
        ("exported,monday\ntext,label\na,x", {}, ["text", "label"], 1),
    ],
)
def test_a_known_word_in_a_row_makes_no_header(tmp_path, content, flags, columns, count):
    table = read_table(saved(tmp_path, "t.csv", content), TableFlags(**flags), KNOWN_FIELDS)
    assert (table.columns, len(table.rows)) == (columns, count)


def test_names_never_shift_or_swap_labels(tmp_path, tokenizer, shard_folder):
    for name, labels, order in [("stars", "123", ()), ("words", "xyz", ("z", "x", "y"))]:
        rows = list(zip("abc", labels, strict=True))
        table = write_tsv(tmp_path / "t.tsv", rows)
        run_main(
            prepare, table, "--task", "classify", "--tokenizer", shard_folder,
            "--output_dir", tmp_path / name,
        )  # fmt: skip
        assert (
            read(tokenizer, tmp_path / name / "shard_000000.bin", table, label_names=order)
            == rows * 2
        )
    with pytest.raises(InputError, match="run from -1"):
        read(
            tokenizer,
            write_tsv(table, zip("abc", (-1, 0, 1), strict=True)),
            label_names=tuple("xyz"),
        )


def test_a_folder_of_splits_never_trains_on_its_test_file(tmp_path):
    train, dev, old, _ = (
        write_tsv(tmp_path / f"{n}.tsv", ROWS) for n in ("train", "dev_2023", "dev_2024", "test")
    )
    assert find_data(TaskFlags(train_data=(str(tmp_path),))) == (
        [train],
        {"dev_2023": [dev], "dev_2024": [old]},
    )


def test_a_spool_is_a_list(monkeypatch):
    monkeypatch.setattr(spool, "BLOCK", 4)
    for size in (0, 3, 4, 8, 11):
        items = [(i, ["x"] * i) for i in range(size)]
        made = spool.Spool(items)
        assert (len(made), list(made), made[:], made[-5::2]) == (size, items, items, items[-5::2])


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_cells_keep_their_bytes(tmp_path, separator, end):
    rng, bits = random.Random(1), ["a", " ", "  ", "\r\n", "\n", '"', "\u2028", separator]
    for _ in range(40):
        cells = ("".join(rng.choices(bits, k=4)) + rng.choice(["z", "z "]) for _ in range(12))
        rows = [[a, b] for a, b in zip(cells, cells, strict=True)]
        text = delimited(separator, rows=rows, lineterminator=end)
        table = read_table(saved(tmp_path, "t.csv", text), TableFlags(quoted=True), KNOWN_FIELDS)
        assert [cells for _, cells in table.rows] == rows


def test_a_space_that_pads_every_separator_is_no_part_of_a_cell(tmp_path):
    for header, last in [("id, text", "c"), ("id,text", " c")]:
        table = read_table(
            saved(tmp_path, "t.csv", header + '\n1, "a, b"\n2, c'), TableFlags(), ["id", "text"]
        )
        assert table.texts("text") == ["a, b", last]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet", "t.csv"])
def test_dotted_names_reach_nested_fields_and_a_refusal_lists_them(tmp_path, tokenizer, name):
    records = [{"post": {"says": t, "marks": [{"by": "me", "as": c}]}} for t, c in ROWS]
    path = write_records(tmp_path / name, records)
    if name == "t.parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    if name == "t.csv":
        path.write_text(delimited(",", ("id", "post"), enumerate(r["post"] for r in records)))
    assert read(tokenizer, path, text_field="post.says", label_field="Post.marks.0.as") == ROWS
    with pytest.raises(InputError, match=r"'post.says', 'post.marks'"):
        read(tokenizer, path, text_field="post.body")
    with pytest.raises(InputError, match=r"such as post.marks.0.by or post.marks.0.as"):
        read(tokenizer, path, text_field="post.marks", label_field="post.says")


def test_unused_content_is_named_once_and_its_flag_uses_it(tmp_path, tokenizer, capsys):
    records = [
        {"userId": i, "text": t, "label": c, "blank": " ", "more": {"title": f"t{i}", "id": i}}
        for i, (t, c) in enumerate(ROWS)
    ]
    paths = [write_records(tmp_path / name, records) for name in ("a.jsonl", "b.jsonl")]
    read(tokenizer, *paths)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "not using 'more.title';" in warning and "--pair_field" in warning
    assert read(tokenizer, *paths, pair_field="more.title")[1] == (ROWS[1][0], "t1", "bad")
    assert "warning" not in capsys.readouterr().err


def test_a_pair_field_joins_a_text_that_was_guessed(tmp_path, tokenizer):
    rows = [(f"an {i}", f"the {i}", "ab"[i % 2]) for i in range(6)]
    path = write_tsv(tmp_path / "t.tsv", rows, ("Frage", "Titel", "Urteil"))
    assert read(tokenizer, path, pair_field="titel") == rows


def test_columns_by_number_mean_that_there_is_no_header(tmp_path, tokenizer):
    rows = [("it is", "x"), ("is it", "y"), ("who is", "z")]
    path = write_tsv(tmp_path / "t.tsv", rows[1:], rows[0])
    with pytest.raises(InputError, match="no header, give columns by their numbers"):
        read(tokenizer, path)
    assert read(tokenizer, path, label_field="2") == rows


@pytest.mark.parametrize("layout", ["__label__{1} {0}\n", "{0} __label__{1}\r\n\r\n"])
def test_fasttexts_lines_are_read(tmp_path, tokenizer, layout):
    path = saved(tmp_path, "t.txt", "".join(layout.format(*row) for row in ROWS))
    assert read(tokenizer, path) == ROWS
    rows = [(f"__label__{label}", text) for text, label in (ROWS[0], ROWS[3], ROWS[5])]
    table = read_table(write_tsv(path, rows[1:], rows[0]), TableFlags(), [])
    assert [tuple(cells) for _, cells in table.rows] == rows  # with tabs it is a table


@pytest.mark.parametrize(
    "spell",
    [",".join, " | ".join, ";".join, " ".join, list, str, lambda x: str(np.array(x)), json.dumps],
)
def test_several_labels_in_a_cell_are_refused_with_advice_that_works(tmp_path, tokenizer, spell):
    labels = [spell(tags.split()) for tags in ("red", "blue", "red blue", "wet", "wet red")]
    path = write_records(tmp_path / "t.jsonl", [{"text": "a", "label": x} for x in labels])
    with pytest.raises(InputError, match=r"line 3: .* holds several labels.*--task multilabel"):
        read(tokenizer, path)
    joined = str(labels[2]), str(labels[4])
    assert len(read(tokenizer, path, ignore_labels=joined)) == 3
    assert read(tokenizer, path, label_names=joined)[2] == ("a", joined[0])


def test_names_with_commas_and_spaces_are_one_label_each(tmp_path, tokenizer):
    names = "Arts, Culture/Arts/Food, Drink/pop/rock/pop rock/very good/good/[other]/(a, b)"
    rows = [("a", name) for name in names.split("/")]
    assert read(tokenizer, write_tsv(tmp_path / "t.tsv", rows)) == rows


def test_names_follow_labels_that_count_from_one(tmp_path, tokenizer, capsys):
    def names(*files, **flags):
        paths = [write_tsv(tmp_path / f"{x}.tsv", [("a", n) for n in x]) for x in files]
        rows = read(tokenizer, *paths, label_names=tuple("xyz"), **flags)
        return "".join(label for _, label in rows)

    assert names("312", "12") == "zxyxy" and "from 1: 1 is x, 2 is y" in capsys.readouterr().err
    assert names("012", "12") == "xyzyz" and names("0123", ignore_labels=("0",)) == "xyz"
    assert (
        names("0123", ignore_labels=("3",)) == "xyz" and names("123", ignore_labels=("2",)) == "xz"
    )
    for files in [("123", "01"), ("12", "23")]:
        with pytest.raises(InputError, match="number all from 0"):
            names(*files)


def random_table(rng):
    """The rows, and the bytes and the name of a file that holds them in some layout."""
    words = [
        *["red", "fox", "mill", "text", "label", "café", "中文", "3.5"],
        "it's",
        '"so"',
        '5"',
        *",;|",
        "a,b",
    ]
    classes = rng.choice([["yes", "no"], ["0", "1", "2"], ["very good", "bad"]])
    separator, quotes = rng.choice(",;\t|"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, None])
    words += [] if quotes is None else ["one\ntwo"]
    words = [word for word in words if quotes is not None or separator not in word]
    rows = [
        (" ".join(rng.choices(words, k=rng.randint(3, 8))), classes[i % len(classes)])
        for i in range(rng.randint(8, 30))
    ]
    names = rng.choice([("text", "label"), (" Sentence", "LABEL"), ("Kritik", "Urteil"), None])
    order = rng.choice([(0, 1), (1, 0), (2, 0, 1), (0, 1, 3)])
    cells = [(*row, i + 100, "") for i, row in enumerate(rows)]
    cells = [(*names, "id", ""), *cells] if names else cells
    cells = [[row[at] for at in order] for row in cells]
    if quotes is None:
        text = "".join(separator.join(map(str, row)) + "\n" for row in cells)
    else:
        text = delimited(separator, cells[0], cells[1:], quoting=quotes)
    above = ["", "", "\n", "Exported on Monday\n", f"Reviews{separator}\n\n", f"sep={separator}\n"]
    text = (rng.choice(above) + text + rng.choice(["", "\n\n", f"{separator}\n"])).rstrip(
        rng.choice(["", "\n"])
    )
    text = text.replace("\n", end := rng.choice(["\n", "\r\n", "\r"]))
    rows = [(own.replace("\n", end), label) for own, label in rows]
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "gb18030"])
    return rows, text.encode(encoding), rng.choice(["t.csv", "t.tsv", "t.txt"])


def test_a_random_table_in_a_random_layout_reads_back_or_is_refused(tmp_path, tokenizer):
    rng, read_back, tables = random.Random(0), 0, 600
    for _ in range(tables):
        rows, content, name = random_table(rng)
        with contextlib.suppress(InputError):
            found = LabelledReader(TaskFlags(), tokenizer).read([saved(tmp_path, name, content)])
            assert [(*row.texts, row.label) for row in found] == rows, content
            read_back += 1
    assert read_back > 0.55 * tables  # a quarter are in an encoding that needs its flag


def test_a_first_row_that_may_be_a_text_is_no_header(tmp_path, tokenizer):
    rows = [("the red fox", "rare"), *((f"an old mill{i}", "ab"[i % 2]) for i in range(8))]
    path = write_tsv(tmp_path / "t.tsv", rows[1:], rows[0])
    with pytest.raises(InputError, match="no header, give columns by their numbers"):
        read(tokenizer, path)
    assert read(tokenizer, path, text_field="1") == rows
