"""Released encoders are tokenized as transformers' AutoTokenizer does it, and so are exports."""

import json
import shutil
import sys
from itertools import pairwise

import pytest
import torch
import transformers
from helpers import predicted, refusal, run_main, write_tsv
from released import BERT_PAIR, ROBERTA_PAIR, save_decoder, save_encoder, save_framed
from transformers import AutoTokenizer

import finetune
import predict
from lmsprint.errors import InputError
from lmsprint.hf import exports, loading
from lmsprint.hf.auto_tokenizer import load_released_tokenizer
from lmsprint.hub import required_file
from model import segment_ids

CLASSIFIER, RESULT = "ForSequenceClassification", {"parameters": 1, "tokens": 1}
TEXTS = [
    "The [e1] Red Fox [/e1] hides",
    "Café  naïve\t北京 ﬁn ",
    " the covid19 mill.",
    "",
    "😀 river",
]
PAIRS = [*((text,) for text in TEXTS), *pairwise(TEXTS)]
WORDS = (
    "[PAD] [UNK] [CLS] [SEP] [MASK] [unused0] the The red Red fox Fox mill a b [ ] sep cafe café"
)


def add_markers(theirs):
    """In the three ways that people add them."""
    theirs.add_special_tokens({"additional_special_tokens": ["[e1]"]})
    theirs.add_tokens(["[/e1]"], special_tokens=True)
    theirs.add_tokens(["covid19"])


def edit(path, **fields):
    """A field of None goes."""
    stored = (json.loads(path.read_text()) if path.exists() else {}) | fields
    path.write_text(json.dumps({key: value for key, value in stored.items() if value is not None}))


def assert_same_ids(own, theirs):
    for texts in PAIRS:
        expected = theirs(*([text] for text in texts))
        ids = own.frame(*map(own.encode, texts))
        assert [ids.tolist()] == expected.input_ids, texts
        assert own.encode_with_spans(texts[0])[0].tolist() == own.encode(texts[0]).tolist()
        second = ids.tolist().index(own.separator)
        types = [int(own.typed and i > second) for i in range(len(ids))]
        assert [types] == expected.get("token_type_ids", [[0] * len(ids)])
    spelled = own.encode(f"a {own.special['sep']} b {own.special['mask']}").tolist()
    assert not {own.separator, own.mask} & set(spelled)


def assert_same_everywhere(folder, capsys):
    """In our tokenizer, in the model's token types, in predict.py and in an export."""
    theirs, (model, own) = AutoTokenizer.from_pretrained(folder), loading.load_model(str(folder))
    assert_same_ids(own, theirs)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = theirs(TEXTS[0], "the mill", return_tensors="pt")
    if model.config.segments == 1:
        inputs.pop("token_type_ids", None)
    odds = classifier(**inputs).logits[0].softmax(dim=0).tolist()
    (ours,) = predicted(capsys, "--model", folder, "--text", TEXTS[0], "--pair", "the mill")
    assert [ours["scores"][f"LABEL_{i}"] for i in (0, 1)] == pytest.approx(odds, abs=1e-5)

    exports.write(folder / "out", model, own, RESULT, {})
    exported = AutoTokenizer.from_pretrained(folder / "out")
    assert_same_ids(loading.load_model(str(folder / "out"))[1], exported)
    assert exported(TEXTS[0], "the mill", return_tensors="pt").keys() == inputs.keys()
    assert exported(TEXTS).input_ids == theirs(TEXTS).input_ids
    assert exported("a [SEP]").input_ids == own.frame(own.encode("a [SEP]")).tolist()
    assert exported.special_tokens_map == theirs.special_tokens_map


@pytest.mark.parametrize("pair", [BERT_PAIR, ROBERTA_PAIR])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_the_tokenizer_frames_a_pair_and_not_the_family(family, pair, tokenizer, tmp_path, capsys):
    save_encoder(tmp_path, family, tokenizer, CLASSIFIER, vocab_size=512, type_vocab_size=2)
    save_framed(tmp_path, tokenizer, pair)
    add_markers(theirs := AutoTokenizer.from_pretrained(tmp_path))
    theirs.save_pretrained(tmp_path)
    assert_same_everywhere(tmp_path, capsys)


@pytest.mark.parametrize(
    ("family", "settings", "config"),
    [
        ("bert", {}, {}),
        ("bert", {"do_lower_case": False}, {}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}, {}),
        ("bert", {"model_input_names": ["input_ids", "attention_mask"]}, {}),
        ("roberta", {"tokenizer_class": None}, {"tokenizer_class": "BertTokenizer"}),
    ],
)
def test_settings_override_tokenizer_json(family, settings, config, tokenizer, tmp_path, capsys):
    save_encoder(tmp_path, family, tokenizer, CLASSIFIER)
    theirs = transformers.BertTokenizer({word: i for i, word in enumerate(WORDS.split())})
    add_markers(theirs)
    theirs.save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", **settings)
    edit(tmp_path / "config.json", **config)
    assert_same_everywhere(tmp_path, capsys)


@pytest.mark.parametrize("pair", [BERT_PAIR, ROBERTA_PAIR])
def test_training_sees_autotokenizers_pairs_and_types(pair, tokenizer, tmp_path, monkeypatch):
    save_encoder(tmp_path / "base", "bert", tokenizer)
    save_framed(tmp_path / "base", tokenizer, pair)
    rows = [("red fox", "old mill", "yes"), ("red fox", "old mill", "no")] * 8
    data, seen = write_tsv(tmp_path / "pairs.tsv", rows, ("sentence1", "sentence2", "label")), []

    def spy(batch, config):
        types, stop = segment_ids(batch, config), batch.doc_stop[0]
        if torch.is_grad_enabled():
            seen.append((batch.tokens[:stop].tolist(), types[:stop].tolist()))
        return types

    monkeypatch.setattr("model.segment_ids", spy)
    flags = "--base_model", tmp_path / "base", "--train_data", data, "--valid_data", data
    flags += "--preset", "smoke", "--num_steps", 2, "--max_length", 32, "--export", "false"
    run_main(finetune, *flags, "--output_dir", tmp_path / "run")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "base")("red fox", "old mill")
    ids = theirs.input_ids
    assert seen[-1] == (ids, theirs.get("token_type_ids", [0] * len(ids)))


def test_a_roberta_taggers_export_splits_words_as_its_base_does(tokenizer, tmp_path):
    save_encoder(tmp_path, "roberta", tokenizer, "ForTokenClassification", vocab_size=512)
    bpe = json.loads(tokenizer.inner.to_str())["model"]
    transformers.RobertaTokenizer(bpe["vocab"], [*map(tuple, bpe["merges"])]).save_pretrained(
        tmp_path
    )
    exports.write(tmp_path / "out", *loading.load_model(str(tmp_path)), RESULT, {})
    for spaced in (False, True):
        base, export = (
            AutoTokenizer.from_pretrained(folder, add_prefix_space=spaced)
            for folder in (tmp_path, tmp_path / "out")
        )
        for words in (["The", "red", "fox"], "The red fox"):
            options = dict(is_split_into_words=words != str(words), return_offsets_mapping=True)
            assert export(words, **options) == base(words, **options)
        assert export.unk_token == "<unk>"


def test_a_gpt2s_export_keeps_its_tokenizers_options(tokenizer, tmp_path):
    save_decoder(tmp_path, "gpt", tokenizer, vocab_size=512)
    bpe = json.loads(tokenizer.inner.to_str())["model"]
    transformers.GPT2Tokenizer(bpe["vocab"], [*map(tuple, bpe["merges"])]).save_pretrained(tmp_path)
    model, own = loading.load_model(str(tmp_path))
    exports.write(tmp_path / "out", model, own := own.changed(["<|turn|>"]), RESULT, {})
    for spaced in (True, False):
        base, export = (
            AutoTokenizer.from_pretrained(folder, add_prefix_space=spaced)
            for folder in (tmp_path, tmp_path / "out")
        )
        assert export(TEXTS) == base(TEXTS) and export.unk_token == base.unk_token
    assert export.encode("The fox<|turn|>") == [*own.prompt("The fox"), own.size - 1]


def test_our_own_encoder_reads_markers_that_transformers_added(finished_run, tmp_path, capfd):
    folder = shutil.copytree(finished_run / "model", tmp_path / "model")
    add_markers(theirs := AutoTokenizer.from_pretrained(folder, trust_remote_code=True))
    theirs.save_pretrained(folder)
    assert_same_ids(loading.load_model(str(folder))[1], theirs)
    assert capfd.readouterr().err == ""


def test_a_tokenizer_that_truncates_from_the_left_keeps_the_end(tokenizer, tmp_path):
    save_encoder(tmp_path, "bert", tokenizer)
    for side in ("left", "right"):
        edit(tmp_path / "tokenizer_config.json", truncation_side=side)
        own, theirs = (
            load_released_tokenizer(str(tmp_path)),
            AutoTokenizer.from_pretrained(tmp_path),
        )
        ours = own.frame(own.truncate(own.encode(TEXTS[0]), 3))
        assert ours.tolist() == theirs(TEXTS[0], truncation=True, max_length=5).input_ids


def test_what_cannot_be_reproduced_is_refused(tokenizer, tmp_path, capsys, monkeypatch):
    save_encoder(tmp_path, "bert", tokenizer, CLASSIFIER)
    flags = "--model", tmp_path, "--text", "fox"
    for pair in ("[CLS] $A [SEP] [SEP] $B:1 [SEP]:1", "[CLS] $A [SEP] [CLS] $B [SEP]"):
        save_framed(tmp_path, tokenizer, pair)
        assert "frames a pair as" in refusal(capsys, predict, *flags)
    (tmp_path / "tokenizer.json").unlink()
    assert "holds no tokenizer.json" in refusal(capsys, predict, *flags)
    save_framed(tmp_path, tokenizer, BERT_PAIR)
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "transformers", None)
        assert "pip install transformers" in refusal(capsys, predict, *flags)
    assert predicted(capsys, *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("google-bert/bert-base-cased", {"do_lower_case": True}),
        ("FacebookAI/roberta-base", {"add_prefix_space": True}),
        ("FacebookAI/xlm-roberta-base", {"add_prefix_space": False}),
        ("answerdotai/ModernBERT-base", {"split_special_tokens": True}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"do_lower_case": False}),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", {"sep_token": "</s>"}),
    ],
)
def test_released_tokenizers_as_they_are_and_as_tuning_leaves_them(name, settings, tmp_path):
    try:
        config = required_file(name, "config.json")
    except InputError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    assert_same_ids(load_released_tokenizer(name), theirs := AutoTokenizer.from_pretrained(name))
    add_markers(theirs)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes(config.read_bytes())
    edit(tmp_path / "tokenizer_config.json", **settings)
    assert_same_ids(load_released_tokenizer(str(tmp_path)), AutoTokenizer.from_pretrained(tmp_path))
