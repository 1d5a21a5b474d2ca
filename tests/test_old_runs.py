"""A run that release 0.1 began must see the cells that it saw then."""

import json

import pytest

from finetune import Finetune
from finetune_decoder import Tune
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.decoders.instruction import Instruction
from lmsprint.errors import InputError
from lmsprint.tasks.base import digest
from lmsprint.tasks.classify import Classify
from lmsprint.text.corpus import load_corpus
from lmsprint.training.pretraining import PretrainFlags


@pytest.fixture
def begun(tmp_path):
    (folder := tmp_path / "run").mkdir()
    run = {"source": {"corpus.py": ""}, "finished": False, "overwrite": False}
    (folder / "run.json").write_text(json.dumps(run))
    return str(folder)


def classify(tokenizer, **flags):
    return digest(Classify(Finetune(**flags), tokenizer, None).train)


def instruct(tokenizer, **flags):
    flags = Tune(**flags, text_field="text", label_field="label")
    return Instruction(flags, DecoderTokenizer.for_new_model(tokenizer), 256, 0).digests


def pretrain(tokenizer, **flags):
    return load_corpus(PretrainFlags(**flags), None, tokenizer).digests


@pytest.mark.parametrize("read", [classify, instruct, pretrain])
def test_cells_lose_what_they_lost_then(tmp_path, tokenizer, begun, capsys, read):
    rows = [f'"{i} one\r\ntwo",{i % 2}\r\n  {i} three, {i % 2}\r\n' for i in range(30)]
    saved = "text,label\r\n" + "".join(rows)
    (tmp_path / "saved.csv").write_bytes(saved.encode())
    tidy = saved.replace("\r", "").replace("\n  ", "\n").replace(", ", ",")
    (tmp_path / "tidy.csv").write_bytes(tidy.encode())

    def seen(name, **more):
        return read(tokenizer, train_data=(str(tmp_path / name),), **more)

    then, now = seen("tidy.csv"), seen("saved.csv")  # the cache must keep the two readings apart
    assert "release 0.1" not in capsys.readouterr().err
    assert seen("saved.csv", output_dir=begun) == then != now
    assert "saved.csv loses its CRs and leading spaces" in capsys.readouterr().err
    assert seen("saved.csv", output_dir=begun, overwrite_output_dir=True) == now


def test_a_refusal_says_what_works_for_such_a_run(tmp_path, tokenizer, begun):
    cells = ["a", "b", "\"['a', 'b']\""] * 10
    (path := tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"row {i},{cell}\n" for i, cell in enumerate(cells))
    )
    with pytest.raises(InputError, match=r"holds several labels.*finish the run with that"):
        classify(tokenizer, train_data=(str(path),), output_dir=begun)
    with pytest.raises(InputError, match=r"with --ignore_labels$"):
        classify(tokenizer, train_data=(str(path),))
