import json
import random

import numpy as np
import pytest
import tokenizers
from helpers import SHARED, needs_shared

from lmsprint.errors import InputError
from lmsprint.tasks.tag import Tag, entities, tokenized
from lmsprint.text.labelled import TaskFlags
from lmsprint.text.tables import TableFlags
from lmsprint.text.tagged import sentences_in
from lmsprint.tokenizer import Tokenizer, train_bpe

ROWS = [(["#", "Red", "fox"], ["O", "B-X", "I-X"]), (["words", '"', "a,b"], ["B-Y", "O", "O"])]


def conll(line, end="\n"):
    return "".join("".join(map(line.format, *row)) + end for row in ROWS)


def task_of(path, tokenizer, **flags):
    return Tag(
        TaskFlags(train_data=(str(path),), valid_data=(str(path),), **flags), tokenizer, None
    )


def test_entities_are_seqevals():
    from seqeval.metrics.sequence_labeling import get_entities

    rng, tags = random.Random(0), ["O", *(f"{p}-{x}" for p in "BIES" for x in ("a", "b-c"))]
    for _ in range(500):
        row = rng.choices(tags, k=8)
        assert entities(row) == [(name, a, b + 1) for name, a, b in get_entities(row)]
    assert entities(["U-a", "B-a", "L-a"]) == [("a", 0, 1), ("a", 1, 3)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", conll("{}\t{}\n", "\t\n")),
        ("a.txt", "-DOCSTART- -X- -X- O\n\n" + conll("{} NN B-NP {}\r\n", "\r\n\r\n")),
        ("eng.train", "\ufeff# id 12\n# text = a\n" + conll("{}  {} \n").strip()),
        ("a.tsv", "word\ttag\n" + conll("{}\t{}\n")),
        ("b.conll", "tokens ner_tags\n" + conll("{} {}\n")),
        ("a.jsonl", "".join(json.dumps({"tokens": a, "ner_tags": b}) + "\n" for a, b in ROWS)),
        ("b.tsv", "tokens\tner_tags\n" + "".join(f"{a}\t{np.array(b)}\n" for a, b in ROWS)),
        ("c.tsv", "words\ttags\n" + "".join(f"{' '.join(a)}\t{' '.join(b)}\n" for a, b in ROWS)),
    ],
    ids=range(8),
)
def test_each_layout_gives_the_same_sentences(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert [row[:2] for row in sentences_in(tmp_path / name, TableFlags(), None)] == ROWS


def test_numbers_take_their_names_from_parquet_or_the_flag(tokenizer, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = ["O", "B-X", "I-X", "B-Y"]
    table = pa.table({"tokens": [a for a, _ in ROWS], "ner_tags": [[0, 1, 2], [3, 0, 0]]})
    features = {"ner_tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": names}}}
    stated = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(stated), named := tmp_path / "a.parquet")
    pq.write_table(table, bare := tmp_path / "b.parquet")
    with pytest.raises(InputError, match=r"row 1: the tag '0' has no name.*--label_names"):
        task_of(bare, tokenizer)
    for task in (task_of(named, tokenizer), task_of(bare, tokenizer, label_names=tuple(names))):
        assert task.head.labels == (*names, "I-Y") and task.train[1].value[0] == 3


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.conll", "a O\nb\nc O\n", "line 2: 1 column"),
        ("a.conll", "a\nb\n", "has 1 column"),
        ("a.conll", "1\ta\tO\n2\tb\tB-X\n", "--text_field 2"),
        ("a.conll", "a O\nb O\n", "no tag but O"),
        ("a.conll", "a O\n\nb B-X\n", "no sentence of two words"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1: 2 word.* and 1 tag"),
        ("a.csv", "text,label\na b,O\n", "no column of a sentence's words"),
    ],
)
def test_bad_files_are_refused(name, content, expected, tokenizer, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=expected.replace("line 1", "(line|record) 1")):
        task_of(tmp_path / name, tokenizer)


def test_words_get_the_tokens_of_running_text(tokenizer, tmp_path):
    (tmp_path / "a.conll").write_text("The O\nred S-X\n🦊zq B-Y\nfox E-Y\n")
    task = task_of(tmp_path / "a.conll", tokenizer)
    (example,), pieces = task.train, len(tokenizer.encode(" 🦊zq"))
    assert example.tokens.tolist() == tokenizer.frame(tokenizer.encode("The red 🦊zq fox")).tolist()
    tags = [task.head.labels[i] for i in example.value]
    assert tags == ["O", "B-X", "B-Y", "B-Y", *["I-Y"] * (pieces - 1)]  # the space is a token too
    text = "The  fox's\nmill, 中文"
    words = [text[a:b] for a, b in tokenized(tokenizer, text, task.head).words]
    assert words == ["The", "fox", "'", "s", "mill", ",", "中", "文"]


@needs_shared
def test_wnuts_sentences_are_all_read():
    found = list(sentences_in(SHARED / "wnut17/train.conll", TableFlags(), None))
    assert (len(found), sum(len(row.words) for row in found)) == (3394, 62730)
    assert sum(len(entities(row.tags)) for row in found) == 1975


@pytest.mark.parametrize("stride", [0, 3, 4])
def test_long_texts_are_scored_as_seqeval_would(stride, tokenizer, tmp_path):
    """The logits give each token's true tag, but for the words `fox`, which they call O."""
    from seqeval import metrics

    rng = random.Random(stride)
    words = [rng.choices(["red", "fox", "zqzq", "mill"], k=rng.randint(1, 40)) for _ in range(20)]
    tags = [rng.choices(["O", "B-X", "I-X", "I-Y"], k=len(row)) for row in words]
    rows = [json.dumps({"tokens": a, "tags": b}) for a, b in zip(words, tags, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    task = task_of(tmp_path / "a.jsonl", tokenizer, max_length=10, doc_stride=stride)
    assert max(len(example.tokens) for example in task.train) == 10
    fox = [tokenizer.encode(x)[0] for x in ("fox", " fox")]
    logits = [np.eye(5)[np.pad(x.value, 1) * ~np.isin(x.tokens, fox)] for x in task.valid["a"]]
    said = [
        ["O" if word == "fox" else task.names[i] for word, i in zip(row, truth[0], strict=True)]
        for row, truth in zip(words, task.truths["a"], strict=True)
    ]
    scores = task.score({"a": logits})["a"]
    for name in ("f1", "precision", "recall"):
        assert 0.3 < scores[name] == pytest.approx(getattr(metrics, f"{name}_score")(tags, said))


def places(tmp_path, tags, line="{0}\t{1}\n", name="a.conll", above=""):
    words = ["we", "saw", "Old", "Stone", "Bridge", "Red", "Hill", "today"]
    lines = [line.format(*pair, i) for i, pair in enumerate(zip(words, tags.split(), strict=True))]
    (tmp_path / name).write_text((above + "".join(lines) + "\n") * 3)
    return tmp_path / name


def entities_of(task):
    return [entities(task.names[i] for i in truth.tags) for truth in task.truths["a"]]


IOB2, FOUND = "O O B-LOC I-LOC I-LOC B-LOC I-LOC O", [[("LOC", 2, 5), ("LOC", 5, 7)]] * 3


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("O O B I I B I O", [("ENTITY", 2, 5), ("ENTITY", 5, 7)]),
        ("O O LOC-B LOC-I LOC-I LOC-B LOC-I O", FOUND[0]),
        ("O O B_LOC I_LOC E_LOC b_loc e_loc O", FOUND[0]),
        ("O O LOC LOC LOC O PER O", [("LOC", 2, 5), ("PER", 6, 7)]),
        ("NUM ST ST ST O CITY CITY CITY", [("NUM", 0, 1), ("ST", 1, 4), ("CITY", 5, 8)]),
        ("N V N N N N N O", [(x, i, i + 1) for i, x in enumerate("NVNNNNN")]),
    ],
)
def test_a_set_of_tags_has_one_scheme(tags, expected, tokenizer, tmp_path):
    assert entities_of(task_of(places(tmp_path, tags), tokenizer)) == [expected] * 3


@pytest.mark.parametrize(
    ("tag", "expected"),
    [("B-LOC,B-ORG", "several tags"), ("B-LOC|O", "several tags"), ("LOC", "not like the others")],
)
def test_a_tag_outside_the_scheme_is_its_sentences_error(tag, expected, tokenizer, tmp_path):
    with pytest.raises(InputError, match=f"line 1: .*{expected}"):
        task_of(places(tmp_path, IOB2.replace("B-LOC", tag, 1)), tokenizer)


@pytest.mark.parametrize(
    ("line", "above"),
    [
        ("{1}\t{0}\n", ""),
        ("{2}\t{0}\t{1}\t-\t-\n", "# newdoc id = d0\n# a comment of five\n"),
        ("{0} {1} NN\n", "# sent_id = 1\n#text=x\n"),
    ],
)
def test_other_columns_are_refused_with_flags_that_read_them(line, above, tokenizer, tmp_path):
    path = places(tmp_path, IOB2, line, above=above)
    with pytest.raises(InputError, match=r"--text_field \d --label_field \d$") as error:
        task_of(path, tokenizer)
    _, words, _, tags = str(error.value).split()[-4:]
    assert entities_of(task_of(path, tokenizer, text_field=words, label_field=tags)) == FOUND


def test_a_type_may_hold_a_space_and_a_word_an_equals_sign(tmp_path, tokenizer):
    (path := tmp_path / "a.conll").write_text("#a=b\tO\nchief\tB-Job Title\nB/C\tB-Vitamin-B/C\n")
    assert entities_of(task_of(path, tokenizer)) == [[("Job Title", 1, 2), ("Vitamin-B/C", 2, 3)]]
    path.write_text("#a=b O\n12 B-X\n13 O\n")
    assert entities_of(task_of(path, tokenizer)) == [[("X", 1, 2)]]


def test_conll_u_is_pointed_at_its_parts_of_speech(tmp_path, tokenizer):
    line = "{2}\t{0}\t{0}\t{1}\t_\t_\t0\troot\t_\t_\n"
    with pytest.raises(InputError, match=r"--text_field 2 --label_field 4$"):
        task_of(places(tmp_path, "PRON VERB " * 4, line), tokenizer)


def test_sentences_in_rows_need_a_header_and_spans_a_conversion(tokenizer, tmp_path):
    rows = f"we saw Old Stone Bridge Red Hill today\t{IOB2}\n" * 3
    (path := tmp_path / "a.tsv").write_text(rows)
    with pytest.raises(InputError, match=r"header above them that names .*`tokens` and `tags`"):
        task_of(path, tokenizer)
    path.write_text("tokens\ttags\n" + rows)
    assert entities_of(task_of(path, tokenizer)) == FOUND
    (path := tmp_path / "a.jsonl").write_text('{"text": "a b", "label": [[0, 1, "X"]]}\n' * 2)
    with pytest.raises(InputError, match=r"line 1: 'label' holds spans.*`tokens`.*`ner_tags`"):
        task_of(path, tokenizer)


def test_the_heads_ids_are_the_datas(tokenizer, tmp_path):
    names = "O", "B-PER", "I-PER", "B-LOC", "I-LOC"
    task = task_of(places(tmp_path, "0 0 1 2 2 3 4 0"), tokenizer, label_names=names)
    assert task.head.labels == names and task.truths["a"][0].tags.tolist() == [
        0,
        0,
        1,
        2,
        2,
        3,
        4,
        0,
    ]


def perfect(task):
    logits = [np.eye(len(task.head.labels))[np.pad(x.value, 1)] for x in task.valid["a"]]
    return task.score({"a": logits})["a"]


@pytest.mark.parametrize("at", range(3))
def test_a_word_with_no_token_does_not_split_its_entity(at, tmp_path):
    inner = tokenizers.BertWordPieceTokenizer(
        {x: i for i, x in enumerate(["[UNK]", "[CLS]", "[SEP]", "red", "hill"])}
    )
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(inner.to_str()), "pieces")
    words = ["red", "hill"]
    words.insert(at, "\u200b")
    (tmp_path / "a.conll").write_text("red\tO\n{}\tB-X\n{}\tI-X\n{}\tI-X\nhill\tO\n".format(*words))
    task = task_of(tmp_path / "a.conll", tokenizer)
    assert entities_of(task) == [[("X", 1, 3)]] and perfect(task)["f1"] == 1


def test_characters_train_as_they_are_written_even_where_they_share_a_token(tmp_path):
    tokenizer = train_bpe(["北京"] * 9, 270)
    pairs = zip(
        [*"我去北京，看", "Red", "Hill"],
        ["O", "O", "B-X", "I-X", "O", "O", "B-X", "I-X"],
        strict=True,
    )
    (tmp_path / "a.conll").write_text("".join(f"{word}\t{tag}\n" for word, tag in pairs))
    task = task_of(tmp_path / "a.conll", tokenizer)
    assert task.train[0].tokens[1:-1].tolist() == tokenizer.encode("我去北京，看Red Hill").tolist()
    assert len(tokenizer.encode("北京")) == 1 and perfect(task)["f1"] == 1
