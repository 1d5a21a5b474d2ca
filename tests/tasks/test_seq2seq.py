import pytest
from helpers import write_records

from lmsprint.errors import InputError
from lmsprint.tasks.denoisers import with_control_tokens
from lmsprint.tasks.seq2seq import Seq2Seq
from lmsprint.text.labelled import TaskFlags


@pytest.fixture
def read(tmp_path, tokenizer):
    """The columns that the model remembers, and the examples as text."""
    tokenizer = with_control_tokens(tokenizer, 2, False)

    def read(records, **flags):
        path = (str(write_records(tmp_path / "t.jsonl", records)),)
        task = Seq2Seq(TaskFlags(train_data=path, valid_data=path, **flags), tokenizer, None)
        sides = [(e.tokens[: e.place], e.tokens[e.place :]) for e in task.train]
        texts = [tuple(tokenizer.decode(x[tokenizer.is_ordinary[x]]) for x in s) for s in sides]
        return task.head.fields, texts

    return read


@pytest.mark.parametrize(
    "names", ["instruction input output", "instruction context response", "question context answer"]
)
def test_a_source_is_an_instruction_and_its_input(read, names):
    rows = [("Name it.", "A fox", "fox"), ("Greet.", "", "Hello")]
    fields, texts = read([dict(zip(names.split(), row, strict=True)) for row in rows])
    assert texts == [("Name it.\n\nA fox", "fox"), ("Greet.", "Hello")]
    assert fields == tuple(names.split()[:2])


def test_nested_languages_are_listed_taken_and_named_when_unused(read, capsys):
    records = [{"id": 1, "translation": {"en": "fox", "nl": "vos", "fr": "renard"}}]
    with pytest.raises(InputError, match=r"'translation.en', 'translation.nl'.*--text_field"):
        read(records)
    flags = {"text_field": "translation.en", "label_field": "translation.nl"}
    assert read(records, **flags) == (("translation.en",), [("fox", "vos")])
    assert capsys.readouterr().err.count("not using 'translation.fr';") == 1
    assert read(records, **flags, pair_field="translation.fr")[1] == [("fox\n\nrenard", "vos")]
