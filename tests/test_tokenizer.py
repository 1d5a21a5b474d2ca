import json
import random

import numpy as np
import pytest
import tiktoken
import tokenizers
from helpers import SHARED, documents, needs_shared
from tokenizers import models, normalizers, pre_tokenizers

from lmsprint import tokenizer as tokenizer_module
from lmsprint.errors import InputError
from lmsprint.tokenizer import Tokenizer, load_tokenizer

QUOTES = "It quotes <|endoftext|>, [MASK], [CLS] [SEP]</s> and <extra_id_0>."
SNIPPETS = [
    "the",
    " fox",
    "'s",
    "'LL",
    " ",
    "   ",
    "\n",
    "\r\n",
    "\t",
    "12345",
    "é",
    "e\u0301",
    "日本語",
    "🙂",
    "...",
    "\u00a0",
    "\x00",
    "[MASK]",
]
HUB_TOKENIZERS = [
    "gpt2",
    "answerdotai/ModernBERT-base",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "FacebookAI/roberta-base",
]


def awkward_texts(count, length=30):
    rng = random.Random(0)
    return ["".join(rng.choices(SNIPPETS, k=length)) for _ in range(count)]


def assert_same_ids(tokenizer, texts):
    assert tokenizer.fast is not None
    for text in texts:
        assert (
            tokenizer.encode(text).tolist()
            == tokenizer.inner.encode(text, add_special_tokens=False).ids
        )


def test_tiktoken_gives_the_ids_of_tokenizers(tokenizer):
    assert_same_ids(tokenizer, documents(20) + awkward_texts(200))


@needs_shared
def test_tiktoken_gives_the_same_ids_on_real_text(from_hub):
    texts = [
        json.loads(line)["text"]
        for line in (SHARED / "text/valid.jsonl").read_text().splitlines()[:10]
    ]
    for tokenizer in (load_tokenizer(str(SHARED / "text")), from_hub("gpt2")):
        assert_same_ids(tokenizer, texts + awkward_texts(200))


def test_tiktoken_is_not_used_where_it_would_differ():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {piece: i for i, piece in enumerate([*letters, "bc", "ab", "abc"])}
    inner = tokenizers.Tokenizer(models.BPE(vocab, [("b", "c"), ("a", "b"), ("ab", "c")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert Tokenizer(inner, "odd").encode("abc").tolist() == [vocab["a"], vocab["bc"]]


def test_gpt2s_missing_special_tokens_follow_its_vocabulary(from_hub, tmp_path):
    gpt2 = from_hub("gpt2")
    assert gpt2.frame(gpt2.encode("Hello world")).tolist() == [50256, 15496, 995]
    assert (gpt2.mask, gpt2.size, len(gpt2.ordinary_ids)) == (50257, 50260, 50256)
    gpt2.save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    assert (again.fingerprint, again.size, again.eos_id) == (gpt2.fingerprint, 50260, None)


def test_modernberts_special_tokens_are_its_own(from_hub):
    modern = from_hub("answerdotai/ModernBERT-base")
    assert (modern.bos_id, modern.eos_id, modern.mask, modern.fast) == (50281, 50282, 50284, None)


def test_spelled_special_tokens_stay_text(tokenizer):
    ids = tokenizer.encode(QUOTES)
    assert tokenizer.is_ordinary[ids].all() and tokenizer.decode(ids) == QUOTES


def test_a_special_token_that_is_also_a_plain_piece_stays_text():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "a</s>")]
    inner = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    inner.add_special_tokens(["<unk>", "</s>"])
    assert Tokenizer(inner, "unigram").encode("a</s>a").tolist() == [2, 3, 4, 5, 6, 2]


@pytest.mark.parametrize("name", HUB_TOKENIZERS)
def test_released_tokenizers_keep_text_as_text_and_cut_it_without_a_trace(
    name, from_hub, monkeypatch
):
    tokenizer = from_hub(name)
    assert all(tokenizer.is_ordinary[i] or i == tokenizer.unknown for i in tokenizer.encode(QUOTES))
    assert_cut_without_a_trace(tokenizer, monkeypatch)


def assert_cut_without_a_trace(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "PART_LENGTH", 300)
    text = " the end ".join(documents(20) + awkward_texts(200, 8))
    parts = list(tokenizer.parts(text[i : i + 1000] for i in range(0, len(text), 1000)))
    assert max(map(len, parts)) <= 600
    assert np.array_equal(
        np.concatenate([tokenizer.encode(part) for part in parts]), tokenizer.encode(text)
    )


def test_long_texts_are_cut_without_a_trace(tokenizer, monkeypatch):
    assert_cut_without_a_trace(tokenizer, monkeypatch)
    like_llama = tokenizers.Tokenizer(
        models.BPE({c: i for i, c in enumerate("?▁abcdefghijklmnopqrstuvwxyz")}, [], unk_token="?")
    )
    like_llama.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    assert_cut_without_a_trace(Tokenizer(like_llama, "like Llama"), monkeypatch)


def test_a_tiktoken_encoding_is_saved_with_the_same_ids(tokenizer, monkeypatch, tmp_path):
    pattern = r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"""
    pattern += r"""| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""
    ranks = {piece: rank - 4 for piece, rank in tokenizer.fast._mergeable_ranks.items()}
    ranks |= {b"34": len(ranks), b"  ": len(ranks) + 1}
    special = {"<|endoftext|>": len(ranks) + 1}  # after a gap, as in cl100k_base
    encoding = tiktoken.Encoding(
        "cl100k_base", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
    )
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    load_tokenizer("cl100k_base").save(tmp_path)
    saved = load_tokenizer(str(tmp_path))
    assert (saved.bos_id, saved.mask) == (len(ranks) + 1, len(ranks) + 2)
    for text in documents(5) + awkward_texts(200):
        assert saved.encode(text).tolist() == encoding.encode_ordinary(text)


def test_a_folder_with_vocab_and_merges(tokenizer, tmp_path):
    tokenizer.inner.model.save(str(tmp_path))
    assert load_tokenizer(str(tmp_path)).fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tokenizer.model", "SentencePiece"),
        ("tokenizer.json", "not a tokenizer"),
        ("other", "neither"),
    ],
)
def test_unusable_tokenizers_are_refused(tmp_path, name, expected):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=expected):
        load_tokenizer(str(tmp_path))
