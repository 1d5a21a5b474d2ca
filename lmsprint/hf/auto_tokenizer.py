"""A released encoder's tokenizer, which transformers' AutoTokenizer builds from its files."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from lmsprint.errors import InputError, summary
from lmsprint.files import read_json
from lmsprint.hub import model_file, required_file
from lmsprint.tokenizer import CONTROL_SPELLINGS, Tokenizer, kept_settings

SETTINGS_FILES = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
OLDER_FILES = "vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model"


class ReleasedTokenizer(Tokenizer):
    """Gives the ids of `theirs`, except that a control token's spelling stays text."""

    def __init__(self, theirs: Any, name: str):
        with TemporaryDirectory() as folder:
            theirs.save_pretrained(folder)
            self.released = read_json(Path(folder, "tokenizer.json"))
            self.settings = kept_settings(read_json(Path(folder, "tokenizer_config.json")))
        if type(theirs).__name__ != "TokenizersBackend":  # a name that transformers 4 lacks
            self.settings["tokenizer_class"] = type(theirs).__name__
        single, pair = theirs("a"), theirs("a", "b")
        self.ends, around_pair = (
            tuple(
                x for x, text in zip(own.tokens(), own.sequence_ids(), strict=True) if text is None
            )
            for own in (single, pair)
        )
        self.between = len(around_pair) - len(self.ends)
        if not (self.ends and self.between):
            raise ValueError("it does not frame texts and pairs with special tokens")
        named = theirs.special_tokens_map
        self.roles = {x: named[f"{x}_token"] for x in ("mask", "pad") if f"{x}_token" in named}
        self.roles["sep"] = around_pair[1]
        # Special tokens with no role are markers, such as [e1], that tuning has taught the model.
        control = {*named.values(), *around_pair, *CONTROL_SPELLINGS}
        for token in [] if theirs.split_special_tokens else self.released["added_tokens"]:
            token["special"] &= token["content"] in control
        super().__init__(tokenizers.Tokenizer.from_str(json.dumps(self.released)), name)

        ids, types = pair.input_ids, pair.get("token_type_ids", [])
        self.typed, second = any(types), ids.index(self.separator) + 1
        if ids != self.frame(self.encode("a"), self.encode("b")).tolist() or (
            self.typed and types != [int(i >= second) for i in range(len(ids))]
        ):
            raise ValueError(f"it frames a pair as {pair.tokens()}, with the token types {types}")

    def _known_bos_eos(self) -> tuple[str, ...]:
        return self.ends

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(json.dumps(self.released), encoding="utf-8")


def load_released_tokenizer(name: str) -> ReleasedTokenizer:
    """The files are fetched here, since transformers takes one that it cannot reach for absent."""
    for file in SETTINGS_FILES:
        model_file(name, file)
    if not (model_file(name, "tokenizer.json") or [x for x in OLDER_FILES if model_file(name, x)]):
        required_file(name, "tokenizer.json")  # transformers would make up an empty vocabulary
    folder = required_file(name, "config.json").parent
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError(
            f"{name}'s tokenizer needs a package; run `pip install transformers`"
        ) from None
    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(theirs, "backend_tokenizer"):
            raise ValueError(f"{type(theirs).__name__} is written in Python")
        return ReleasedTokenizer(theirs, name)
    except Exception as error:  # each of transformers' classes fails in its own way
        raise InputError(
            f"cannot use the tokenizer of {name} ({summary(error)}). If AutoTokenizer loads it, "
            "tune the model with transformers; otherwise fetch its files again"
        ) from None
