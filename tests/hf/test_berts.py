"""BERT, RoBERTa and XLM-RoBERTa, against transformers' classes."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import losses, predicted, refusal, run_main
from released import save_encoder
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import finetune
import predict
import train_mlm
from lmsprint.errors import InputError
from lmsprint.hf import exports, loading
from lmsprint.hf.weights import Naming
from lmsprint.tasks.heads import task_logits
from model import unpadded_batch

PAIRS = [("The red fox", "hides the old mill."), ("river", "The stone bridge watches"), ("a", "b")]
HEADS = "ForMaskedLM ForSequenceClassification ForTokenClassification ForQuestionAnswering".split()  # noqa: SIM905
RESULT = {"parameters": 1, "tokens": 1}


def packed_logits(model, documents):
    lengths = torch.tensor([len(document) for document in documents])
    batch = unpadded_batch(torch.from_numpy(np.concatenate(documents)), lengths)
    if model.task:
        return task_logits(model, batch, lengths.cumsum(0) - lengths)
    return model.logits(model(batch))


def real_logits(model, inputs):
    out = model(**inputs)
    logits = out.logits if "logits" in out else torch.stack(out[:2], dim=2)
    return logits[inputs["attention_mask"].bool()] if logits.ndim == 3 else logits


def padded_by_hand(family, tokenizer):
    """As the two papers frame a pair."""
    rows, types = [], []
    for first, second in ([tokenizer.encode(text).tolist() for text in pair] for pair in PAIRS):
        head = [1, *first, 2] if family == "bert" else [1, *first, 2, 2]
        rows.append(torch.tensor([*head, *second, 2]))
        types.append((torch.arange(len(rows[-1])) >= len(head)) * int(family == "bert"))
    ids, types = (torch.nn.utils.rnn.pad_sequence(x, batch_first=True) for x in (rows, types))
    return dict(input_ids=ids, token_type_ids=types, attention_mask=(ids > 0).long())


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_packed_pairs_give_transformers_logits_and_gradients(family, head, tokenizer, tmp_path):
    theirs, inputs = (
        save_encoder(tmp_path, family, tokenizer, head),
        padded_by_hand(family, tokenizer),
    )
    model, own = loading.load_model(str(tmp_path))
    ours = packed_logits(model, [own.frame(*map(own.encode, pair)) for pair in PAIRS])
    expected = real_logits(theirs, inputs)
    assert_close(ours, expected, atol=1e-4, rtol=0)

    exports.write(tmp_path / "out", model, own, RESULT, {})
    again = getattr(transformers, f"AutoModel{head}").from_pretrained(tmp_path / "out")
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert type(again) is type(theirs) and not list(tmp_path.glob("out/*.py"))
    exported_inputs = encode(
        *map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt"
    )
    assert_close(real_logits(again, exported_inputs), expected)
    assert loading.load_model(str(tmp_path / "out"))[0].task == model.task

    for logits in (ours, expected):
        logits.sin().mean().backward()
    for param in model.parameters():
        param.data = param.grad
    grads = dict(Naming(model).to_theirs(model.get_parameter, torch.float32))
    assert len(grads) == len(list(theirs.parameters()))
    assert_close(grads, {k: theirs.get_parameter(k).grad for k in grads}, atol=1e-5, rtol=0)


def test_the_first_berts_files_are_read(tokenizer, tmp_path):
    """They have gamma and beta, and a vocab.txt for a tokenizer."""
    theirs = save_encoder(tmp_path, "bert", tokenizer)
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(old, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nFox\nfox\n##es\n")
    for lower, fox in [(True, 6), (False, 5)]:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower}))
        model, own = loading.load_model(str(tmp_path))
        ids = own.frame(own.encode("Foxes [SEP]"))
        assert ids.tolist() == [2, fox, 7, 1, 1, 1, 3]
    assert_close(packed_logits(model, [ids]), theirs(torch.tensor(ids)[None]).logits[0])
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(InputError, match="BertJapaneseTokenizer"):
        loading.load_model(str(tmp_path))


@pytest.mark.parametrize(
    "fields", [{"position_embedding_type": "relative_key"}, {"is_decoder": True}]
)
def test_other_berts_are_refused_by_the_field(fields, tokenizer, tmp_path):
    save_encoder(tmp_path, "bert", tokenizer, **fields)
    with pytest.raises(InputError, match=next(iter(fields))):
        loading.load_model(str(tmp_path))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_released_classifier_runs_in_predict(family, tokenizer, tmp_path, capsys):
    theirs = save_encoder(tmp_path, family, tokenizer, HEADS[1], id2label=dict(enumerate("abc")))
    odds = theirs(**padded_by_hand(family, tokenizer)).logits[0].softmax(dim=0).tolist()
    (ours,) = predicted(capsys, "--model", tmp_path, "--text", PAIRS[0][0], "--pair", PAIRS[0][1])
    assert ours["scores"] == pytest.approx(dict(zip("abc", odds, strict=True)), abs=1e-5)


@pytest.mark.parametrize(("family", "ours"), [("t5", True), ("deberta-v2", False)])
def test_another_familys_refusal_says_what_does_the_job(family, ours, tmp_path, capsys):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    said = refusal(capsys, finetune, "--base_model", tmp_path, "--train_data", "a.csv")
    assert f"a {family} model, which transformers' Trainer can tune" in said
    assert ("train_ul2.py" in said) == ours


def test_pretraining_goes_on_from_a_roberta(tokenizer, shard_folder, tmp_path, capsys):
    old = save_encoder(tmp_path / "base", "roberta", tokenizer)
    flags = "--base_model", tmp_path / "base", "--train_data", shard_folder, "--preset", "smoke"
    flags += "--row_length", 32, "--valid_length", 32, "--valid_loss_every", 10
    run_main(train_mlm, *flags, "--output_dir", tmp_path / "run")
    assert "hidden_dropout_prob" in capsys.readouterr().err
    (_, before), (_, after) = losses(tmp_path / "run", "val_loss")
    new = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "run/model")
    assert after < before
    assert_close(new.state_dict(), old.state_dict(), atol=0.02, rtol=0)
    assert predicted(capsys, "--model", tmp_path / "run", "--text", "The red [MASK]")[0]["masks"]
    long = "--model", tmp_path / "run", "--text", "The [MASK]" * 30
    assert "this model reads 40" in refusal(capsys, predict, *long)


def test_pretraining_gives_an_embedder_a_head_and_fits_its_positions(
    tokenizer, shard_folder, tmp_path, capsys
):
    old = save_encoder(tmp_path / "base", "bert", tokenizer, "", max_position_embeddings=32)
    flags = "--base_model", tmp_path / "base", "--train_data", shard_folder, "--preset", "smoke"
    assert "passes the 32 learned" in refusal(capsys, train_mlm, *flags, "--valid_length", 33)
    run_main(train_mlm, *flags, "--output_dir", tmp_path / "run")
    assert "has no head, so a new one starts" in capsys.readouterr().err
    new = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "run/model")
    assert_close(new.bert.encoder.state_dict(), old.encoder.state_dict(), atol=0.02, rtol=0)
