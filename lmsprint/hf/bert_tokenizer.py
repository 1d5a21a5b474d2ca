"""The tokenizer of a released BERT or RoBERTa, which frames a pair as that family does."""

import tokenizers
from tokenizers import processors

from lmsprint.errors import InputError
from lmsprint.files import read_json
from lmsprint.hub import model_file, required_file
from lmsprint.tokenizer import Tokenizer, load_tokenizer
from model import ModelConfig


def _from_word_pieces(name: str) -> Tokenizer | None:
    """Many BERTs were released before tokenizer.json was."""
    if model_file(name, "tokenizer.json") or not (vocab := model_file(name, "vocab.txt")):
        return None
    stated = read_json(path) if (path := model_file(name, "tokenizer_config.json")) else {}
    if stated.get("tokenizer_class") not in (None, "BertTokenizer", "BertTokenizerFast"):
        raise InputError(f"{name} needs transformers' {stated['tokenizer_class']}; tune it there")
    pieces = tokenizers.BertWordPieceTokenizer(
        str(vocab),
        lowercase=stated.get("do_lower_case", True),
        strip_accents=stated.get("strip_accents"),
        handle_chinese_chars=stated.get("tokenize_chinese_chars", True),
    )
    return Tokenizer(tokenizers.Tokenizer.from_str(pieces.to_str()), name)


def load_bert_tokenizer(name: str, config: ModelConfig) -> Tokenizer:
    """RoBERTa has two separators between a pair's texts. BERT has one, and numbers the second."""
    own = _from_word_pieces(name) or load_tokenizer(str(required_file(name, "tokenizer.json")))
    own.between = 1 if config.family == "bert" else 2
    start, end, second = own.special["cls"], own.special["sep"], int(config.segments > 1)
    own.inner.post_processor = processors.TemplateProcessing(
        single=[start, "$A", end],
        pair=[start, "$A", *[end] * own.between, f"$B:{second}", f"{end}:{second}"],
        special_tokens=[(start, own.bos_id), (end, own.separator)],
    )
    return own
