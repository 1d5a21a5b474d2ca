"""Text to token ids. A text that spells a special token is encoded as ordinary text."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

from lmsprint import hub
from lmsprint.errors import InputError
from lmsprint.files import read_json

# tiktoken fetches these two from another host; the Hub's GPT-2 has the same ids.
HUB_NAMES = {"gpt2": "openai-community/gpt2", "r50k_base": "openai-community/gpt2"}
GPT2_PATTERN = (
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
)
BOS_EOS_PAIRS = [
    ("[CLS]", "[SEP]"),
    ("<s>", "</s>"),
    ("<bos>", "<eos>"),
    ("<|begin_of_text|>", "<|end_of_text|>"),
]
# Where a tokenizer has none of those pairs, one of these tokens separates documents.
LONE_SEPARATORS = ["<|begin_of_text|>", "<|endoftext|>", "</s>"]
SPELLINGS = {"mask": ["[MASK]", "<mask>"], "pad": ["[PAD]", "<pad>"], "sep": ["[SEP]", "</s>"]}
CONTROL_SPELLINGS = {"[UNK]", "<unk>", "<|padding|>", *LONE_SEPARATORS}.union(
    *BOS_EOS_PAIRS, *SPELLINGS.values()
)
# Fields of a tokenizer_config.json that name files or code, or that our tokenizer.json overrides.
NOT_KEPT = re.compile(
    r".*_(files?|path|special_tokens|class)|auto_map|backend|is_local|local_files_only"
    r"|added_tokens_decoder|chat_template|add_[be]os_token"
)
SENTENCEPIECE_FILES = "tokenizer.model", "spiece.model"  # recognised only to be refused
PART_LENGTH = 2**16  # characters encoded at once
MIN_BPE_SIZE, MAX_BPE_SIZE = 260, 2**22  # the least holds the bytes and four special tokens


class Tokenizer:
    """A `tokenizers` tokenizer, completed with the special tokens that training needs.

    A document is `BOS text EOS`, or `BOS text` where one token separates documents, as in GPT-2.
    Missing special tokens take the next ids, in the padded tail of the vocabulary.
    """

    between = 1  # how many separator tokens stand between the texts of a pair
    typed = False  # whether the second text has the token type 1
    roles: Mapping[str, str] = {}  # the special tokens that a model's files name, by role
    settings: Mapping[str, Any] = {}  # what an export keeps of that model's tokenizer_config.json

    def __init__(
        self, inner: tokenizers.Tokenizer, name: str, fast: tiktoken.Encoding | None = None
    ):
        self.inner, self.name, self._given_fast = inner, name, fast
        inner.no_padding()
        inner.no_truncation()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        self.special: dict[str, str] = {}  # spellings by role
        ends = self._add_special_tokens()
        inner.encode_special_tokens = True  # spellings of special tokens encode as ordinary text

        ids = inner.get_vocab()
        self.bos_id: int = ids[ends[0]]
        self.eos_id: int | None = ids[ends[1]] if len(ends) == 2 else None
        self.separator: int = ids[self.special.get("sep", ends[-1])]
        self.mask: int = ids[self.special.get("mask", ends[-1])]
        self.unknown: int | None = self._unknown_id()
        self.size: int = max(ids.values()) + 1
        self.padded_size = self.size + -self.size % 256  # whole tiles for the LM head's matmul
        self.is_ordinary = np.zeros(self.padded_size, dtype=bool)
        self.is_ordinary[list(ids.values())] = True
        self.is_ordinary[list(self.control_tokens())] = False
        self.ordinary_ids = np.flatnonzero(self.is_ordinary)

    def control_tokens(self) -> dict[int, AddedToken]:
        """The special tokens, by id."""
        added = self.inner.get_added_tokens_decoder()
        return {i: token for i, token in added.items() if token.special}

    def _known_special(self) -> set[str]:
        plain = [
            x for x in (*BOS_EOS_PAIRS[0], "<|endoftext|>") if self.inner.token_to_id(x) is not None
        ]
        return {*plain, *(token.content for token in self.control_tokens().values())}

    def _known_bos_eos(self) -> tuple[str, ...] | None:
        candidates = [*BOS_EOS_PAIRS, *((token,) for token in LONE_SEPARATORS)]
        return next(filter(self._known_special().issuperset, candidates), None)

    def _add_missing(self, tokens: Iterable[str]) -> None:
        added = {token.content for token in self.control_tokens().values()}
        self.inner.add_special_tokens([token for token in tokens if token not in added])

    def _add_special_tokens(self) -> tuple[str, ...]:
        """Adds any that are missing. Returns BOS and EOS, or the one token between documents."""
        inner, known = self.inner, self._known_special()
        ends = self._known_bos_eos() or BOS_EOS_PAIRS[0]
        self.special = {"cls": ends[0]} | ({"sep": ends[1]} if len(ends) == 2 else {})
        self.special |= self.roles
        for role, spellings in SPELLINGS.items():
            self.special.setdefault(role, next((s for s in spellings if s in known), spellings[0]))
        self._add_missing([*ends, *self.special.values()])
        # A word's token includes the space before it, so in transformers a mask must swallow it.
        inner.add_special_tokens([AddedToken(self.special["mask"], lstrip=True, normalized=False)])
        # So that transformers adds the same special tokens as training did.
        start, separator, end = ends[0], self.special["sep"], list(ends[1:])
        inner.post_processor = processors.TemplateProcessing(
            single=[start, "$A", *end],
            pair=[start, "$A", *[separator] * self.between, "$B", *end],
            special_tokens=[(x, inner.token_to_id(x)) for x in dict.fromkeys([*ends, separator])],
        )
        return ends

    def with_special_tokens(self, tokens: list[str | AddedToken]) -> "Tokenizer":
        inner = tokenizers.Tokenizer.from_str(self.inner.to_str())
        inner.add_special_tokens(tokens)
        return Tokenizer(inner, self.name, self._given_fast)

    @cached_property
    def _spec(self) -> dict[str, Any]:
        return json.loads(self.inner.to_str())

    def _unknown_id(self) -> int | None:
        if isinstance(self.inner.model, models.Unigram):
            return self._spec["model"]["unk_id"]
        return self.inner.token_to_id(getattr(self.inner.model, "unk_token", None) or "")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of what the ids mean. Adding special tokens does not change it."""
        pieces = sorted((i, t) for t, i in self.inner.get_vocab().items() if self.is_ordinary[i])
        return hashlib.sha256(json.dumps([pieces, self.bos_id, self.eos_id]).encode()).hexdigest()

    @cached_property
    def fast(self) -> tiktoken.Encoding | None:
        """A tiktoken encoder, which is several times faster, or None if its ids could differ."""
        return self._given_fast or _as_tiktoken(self.inner, self._spec)

    def encode(self, text: str) -> np.ndarray:
        if self.fast is not None:
            return self.fast.encode_to_numpy(text, disallowed_special=())
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self.inner.encode_batch_fast([text], add_special_tokens=False)
        ids = np.array(encoding.ids, dtype=np.uint32)
        for control in set(ids[~self.is_ordinary[ids]].tolist()) - {self.unknown}:
            # Some vocabularies hold special tokens as plain pieces too: break the spelling up.
            spelling = self.inner.id_to_token(control) or ""
            if len(spelling) > 1 and spelling in text:
                after_first = f"(?<={re.escape(spelling[0])})(?={re.escape(spelling[1:])})"
                return np.concatenate([self.encode(part) for part in re.split(after_first, text)])
            if self.unknown is None:
                ids = ids[ids != control]
            else:
                ids = np.where(ids == control, self.unknown, ids)
        return ids

    def encode_with_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and each token's start and end in characters, as (tokens, 2)."""
        encoding = self.inner.encode(text, add_special_tokens=False)
        ids, spans = np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64)
        kept = self.is_ordinary[ids]
        if self.unknown is not None:
            ids, kept = np.where(kept, ids, self.unknown), np.ones_like(kept)
        return ids[kept], spans.reshape(-1, 2)[kept]

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode([int(i) for i in ids], skip_special_tokens=False)

    def frame(self, ids: np.ndarray, pair: np.ndarray | None = None) -> np.ndarray:
        """One text or a pair, with BOS, separators and EOS."""
        second = [] if pair is None else [self.separator] * self.between + pair.tolist()
        closer = [] if self.eos_id is None else [self.eos_id]
        return np.array([self.bos_id, *ids.tolist(), *second, *closer], dtype=np.int64)

    def truncate(self, ids: np.ndarray, most: int) -> np.ndarray:
        from_left = self.settings.get("truncation_side") == "left"
        return ids[max(0, len(ids) - most) :] if from_left else ids[:most]

    def require_same(self, given: "Tokenizer") -> None:
        """Refuses a --tokenizer that differs from this one, the base model's."""
        if given.fingerprint != self.fingerprint:
            raise InputError(f"--tokenizer {given.name} is not the base model's; drop the flag")

    def num_special_tokens(self, texts: int) -> int:
        """How many special tokens `frame` adds to one text, or to a pair."""
        return 1 + (texts - 1) * self.between + (self.eos_id is not None)

    def parts(self, blocks: Iterable[str]) -> Iterator[str]:
        """Cuts one text, given in blocks, into short parts that encode to the whole text's ids."""
        text = ""
        for block in blocks:
            text, done = text + block, 0
            while len(text) - done > 2 * PART_LENGTH:
                end, start = self._cut(text, done + PART_LENGTH)
                yield text[done:end]
                done = start
            text = text[done:]
        yield text

    def _cut(self, text: str, near: int) -> tuple[int, int]:
        """Where one part ends and the next starts: a word's end at which cutting changes no id."""
        word_ends = re.compile(r"(?<=\w)\W").finditer(text, near, near + PART_LENGTH // 2)
        for cut in (match.start() for match in itertools.islice(word_ends, 50)):
            before, after = text[max(0, cut - 256) : cut], text[cut : cut + 256]
            whole = self.encode(before + after).tolist()
            for skip in range(1 + after.startswith(" ")):  # some tokenizers put a space in front
                if self.encode(before).tolist() + self.encode(after[skip:]).tolist() == whole:
                    return cut, cut + skip
        return near, near  # no word ends nearby: no text is lost, but ids may differ at the cut

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.inner.to_str(), encoding="utf-8")


def kept_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if not NOT_KEPT.fullmatch(name)}


def load_tokenizer(name: str) -> Tokenizer:
    """From a tiktoken name, a Hub id, a tokenizer.json, or a folder with a tokenizer's files."""
    inner, fast = read_tokenizer(name)
    return Tokenizer(inner, name, fast)


def read_tokenizer(
    name: str, merges: str | None = None
) -> tuple[tokenizers.Tokenizer, tiktoken.Encoding | None]:
    """The tokenizer as stored, with no tokens added, and tiktoken's encoder if `name` is one of
    tiktoken's. With `merges`, `name` is the path of a vocab.json."""
    path = Path(name).expanduser()
    if hub.is_on_hub(name) or not path.exists():
        if name not in HUB_NAMES and name in tiktoken.list_encoding_names():
            return _from_tiktoken(name)
        if not hub.looks_like_repo(name):
            raise InputError(
                f"the tokenizer {name} does not exist; give a tokenizer.json or a Hub id"
            )
        cure = "Give --tokenizer the path of a tokenizer.json, or train one with --train_bpe 8192"
        path = hub.download(HUB_NAMES.get(name, name), "tokenizer.json", cure)
    if path.is_dir():
        places = "tokenizer.json", "model/tokenizer.json", "vocab.json", *SENTENCEPIECE_FILES
        path = next((path / place for place in places if (path / place).exists()), path)
    if path.suffix == ".model":
        raise InputError(
            f"{path} is a SentencePiece model. Convert it with transformers: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(OUT), then use "
            "OUT/tokenizer.json"
        )
    if path.is_dir():
        raise InputError(f"{path} holds neither tokenizer.json nor vocab.json with merges.txt")
    try:
        if merges or path.name == "vocab.json":
            merges = merges or str(path.with_name("merges.txt"))
            inner = _byte_level(models.BPE.from_file(str(path), merges))
            if (added := path.with_name("added_tokens.json")).is_file():
                ids = read_json(added)
                inner.add_special_tokens(sorted(ids, key=ids.get))
        else:
            inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path} is not a tokenizer ({error}); give a tokenizer.json") from None
    return inner, None


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    if not MIN_BPE_SIZE <= size <= MAX_BPE_SIZE:
        raise InputError(
            f"--train_bpe must be at least {MIN_BPE_SIZE} and at most {MAX_BPE_SIZE:,}"
        )
    inner = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["[PAD]", "[CLS]", "[SEP]", "[MASK]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(texts, trainer)
    return Tokenizer(inner, f"a BPE of {inner.get_vocab_size()} entries")


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return inner


def _byte_letters() -> dict[int, str]:
    """Byte-level vocabularies spell a visible byte as itself, and the others from U+0100 on."""
    visible = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet()}
    spare = itertools.count(256)
    return {byte: chr(byte if byte in visible else next(spare)) for byte in range(256)}


def _as_tiktoken(inner: tokenizers.Tokenizer, spec: dict[str, Any]) -> tiktoken.Encoding | None:
    """The same tokenizer for tiktoken, or None if its ids could differ.

    tiktoken merges any two neighbours that spell a token, lowest id first. That equals applying the
    listed merges if they make tokens in id order, and each token encodes to itself.
    """
    model, splitter = spec["model"], spec["pre_tokenizer"] or {}
    plain = (
        model["type"] == "BPE"
        and not any(
            model.get(k)
            for k in ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
        )
        and spec["normalizer"] is None
        and (splitter.get("type"), splitter.get("add_prefix_space"), splitter.get("use_regex"))
        == ("ByteLevel", False, True)
        and all(token["special"] for token in spec["added_tokens"])
    )
    if not plain:
        return None
    bytes_of = {ord(letter): byte for byte, letter in _byte_letters().items()}
    letters, merged = [chr(code) for code in bytes_of], ["".join(pair) for pair in model["merges"]]
    ids, tokenize = [model["vocab"][piece] for piece in merged], inner.model.tokenize
    special = {token["content"] for token in spec["added_tokens"]}
    if (
        ids != sorted(set(ids))
        or any(letter not in model["vocab"] for letter in letters)
        or any(piece in special or len(tokenize(piece)) != 1 for piece in merged)
    ):
        return None
    ranks = {
        piece.translate(bytes_of).encode("latin-1"): model["vocab"][piece]
        for piece in letters + merged
    }
    return tiktoken.Encoding(
        "converted", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )


def _from_tiktoken(name: str) -> tuple[tokenizers.Tokenizer, tiktoken.Encoding]:
    """A copy in the `tokenizers` format, to save with shards and exports, and the original."""
    try:
        encoding = tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot fetch tiktoken's {name} ({error}); give a tokenizer.json"
        ) from None
    letters = _byte_letters()
    vocab = {
        raw.decode("latin-1").translate(letters): i for raw, i in encoding._mergeable_ranks.items()
    }
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    # `tokenizers` numbers added tokens from the count of entries, so gaps need filling.
    special = {i: token for token, i in encoding._special_tokens.items()}
    unused = sorted(set(range(encoding.n_vocab)) - set(vocab.values()))
    special = {i: special.get(i, f"<|unused_{i}|>") for i in unused}
    inner = _byte_level(
        models.BPE(vocab | {t: i for i, t in special.items()}, merges, ignore_merges=True)
    )
    # In `tokenizers`' regexes, `{1,3}+` is a repetition, not possessive, and `$` ends any line.
    pattern = tokenizers.Regex(encoding._pat_str.replace("}+", "}").replace("+$", r"+\z"))
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(pattern, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    inner.add_special_tokens(list(special.values()))
    return inner, encoding
