"""From the data flags to a tokenizer, a training stream and a validation stream.

Every rank calls `load_corpus`. File locks let one process of a node download or tokenize while the
others wait, outside any collective that could time out.

Published shards need only this file. sources.py finds other files, and raw_text.py tokenizes raw
text. Each of the two is imported only when a run needs it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmsprint import hub
from lmsprint.errors import InputError, say
from lmsprint.shards import Shard, TokenStream, open_shard
from lmsprint.text.flags import HELD_OUT_FILE, HELD_OUT_SHARE, DataFlags
from lmsprint.tokenizer import Tokenizer, load_tokenizer


class HubShards(NamedTuple):
    """Published shards of 100M tokens each."""

    repo: str
    train: str  # the name of a training shard, to format with its index
    indices: range
    valid: str
    tokenizer: str


HUB_CORPORA = {
    "fineweb-edu": HubShards(
        "kjj0/finewebedu10B-gpt2",
        "finewebedu_train_{:06}.bin",
        range(1, 100),
        "finewebedu_val_000000.bin",
        "gpt2",
    ),
    "fineweb": HubShards(
        "kjj0/fineweb10B-gpt2",
        "fineweb_train_{:06}.bin",
        range(1, 104),
        "fineweb_val_000000.bin",
        "gpt2",
    ),
    # Training shard 0 is left out: KBERT's packer starts it with the validation documents.
    "kbert": HubShards(
        "lapp0/packed_fineweb_edu",
        "fwedu_train_{:06}.bin",
        range(1, 443),
        "fwedu_valid_000000.bin",
        "answerdotai/ModernBERT-base",
    ),
}


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: TokenStream
    valid: TokenStream
    description: str
    digests: dict[str, str]


def load_corpus(
    flags: DataFlags, tokens_needed: int | None, tokenizer: Tokenizer | None = None
) -> Corpus:
    """`tokens_needed` limits a default corpus's download. `tokenizer` is the base model's."""
    if flags.tokenizer:
        chosen = load_tokenizer(flags.tokenizer)
        tokenizer = tokenizer or chosen
        tokenizer.require_same(chosen)
    train_files, valid_files = list[Path](), list[Path]()
    if flags.train_data or flags.valid_data or flags.default_data not in HUB_CORPORA:
        from lmsprint.text.sources import corpus_files

        train_files, valid_files = corpus_files(flags)
    origin = " ".join(flags.train_data) or "the documentation strings of Python and torch"
    place = {}  # in a published corpus
    if not train_files:
        source, first = HUB_CORPORA[flags.default_data], 0
        if vars(flags).get("base_model"):
            from lmsprint.text.earlier import first_shard

            first = first_shard(flags, source.repo, len(source.indices))
        train_files, valid_files = _download(source, first, tokens_needed, valid_files)
        origin = f"{len(train_files)} shard(s) of {source.repo}"
        place = {"published corpus": source.repo, "shards": f"{first}+{len(train_files)}"}
        published = load_tokenizer(source.tokenizer)
        tokenizer = tokenizer or published
        if flags.train_bpe is not None or tokenizer.fingerprint != published.fingerprint:
            raise InputError(
                f"{source.repo} is tokenized by {source.tokenizer}; another tokenizer needs "
                "--train_data"
            )
    held_out = " ".join(flags.valid_data) or ", ".join(path.name for path in valid_files[:3])
    tokenizer = tokenizer or default_tokenizer(train_files, flags)

    train = token_stream(train_files, tokenizer, flags)
    if valid_files:
        valid = token_stream(valid_files, tokenizer, flags)
    else:
        train, valid, held_out = hold_out_documents(train, tokenizer.bos_id, flags.valid_tokens)
    digests = {
        "training data": train.scan(),
        "validation data": valid.scan(),
        "tokenizer": tokenizer.fingerprint,
        **place,
    }
    description = (
        f"training on {origin} ({len(train):,} tokens); validating on {held_out} "
        f"({min(len(valid), flags.valid_tokens):,} tokens); tokenizer: {tokenizer.name}"
    )
    return Corpus(tokenizer, train, valid, description, digests)


def _download(
    source: HubShards, first: int, tokens_needed: int | None, valid_files: list[Path]
) -> tuple[list[Path], list[Path]]:
    cure = "To train on your own files, give --train_data (and --tokenizer)"
    say(f"fetching shards of {source.repo}, unless they are cached")
    valid_files = valid_files or [hub.download(source.repo, source.valid, cure, "dataset")]
    files, tokens = [], 0
    # An epoch is the shards that are left. A run that needs more starts on the first ones again.
    for index in [*source.indices[first:], *source.indices[: first if tokens_needed else 0]]:
        files.append(hub.download(source.repo, source.train.format(index), cure, "dataset"))
        tokens += open_shard(files[-1]).length
        if tokens_needed is not None and tokens >= tokens_needed:
            break
    return files, valid_files


def default_tokenizer(files: list[Path], flags: DataFlags) -> Tokenizer:
    """A BPE trained on raw text, the tokenizer saved beside shards, or the default corpus's."""
    shards = [path for path in files if path.suffix.lower() == ".bin"]
    if not shards or shards != files:
        from lmsprint.text.raw_text import cached_bpe

        if bpe := cached_bpe(files, flags):
            return bpe
    if flags.train_bpe is not None:
        raise InputError(
            f"--train_bpe needs raw text, but {shards[0]} is already tokenized; drop the flag, or "
            "name the raw files"
        )
    if shards and (beside := shards[0].with_name("tokenizer.json")).exists():
        return load_tokenizer(str(beside))
    for path in shards:  # a bad shard should not be reported as a failed download
        open_shard(path, flags.token_dtype)
    default = HUB_CORPORA["kbert"].tokenizer if flags.default_data == "kbert" else "gpt2"
    return load_tokenizer(default)


def token_stream(files: list[Path], tokenizer: Tokenizer, flags: DataFlags) -> TokenStream:
    """The files' tokens, end to end. Raw files are first tokenized into the cache."""
    if any(path.suffix.lower() != ".bin" for path in files):
        from lmsprint.text.raw_text import as_shards

        files = as_shards(files, tokenizer, flags)
    shards = [open_shard(path, flags.token_dtype) for path in files]
    for shard in shards:
        _check_tokenizer(shard, tokenizer)
    return TokenStream(shards, tokenizer.size)


def _check_tokenizer(shard: Shard, tokenizer: Tokenizer) -> None:
    if shard.fingerprint not in (None, tokenizer.fingerprint):
        raise InputError(
            f"{shard.path} was made with another tokenizer ({shard.tokenizer_name}) than "
            f"{tokenizer.name}; give that one with --tokenizer, or prepare the text again"
        )
    # Other tools' shards record nothing, but with the wrong tokenizer they lack its BOS token.
    if shard.fingerprint is None and tokenizer.bos_id not in shard.map()[: 2**20]:
        say(
            f"warning: no {tokenizer.special['cls']} (id {tokenizer.bos_id}) starts a document "
            f"early in {shard.path}. Is {tokenizer.name} the --tokenizer that made it?"
        )


def hold_out_documents(
    stream: TokenStream, bos: int, most: int
) -> tuple[TokenStream, TokenStream, str]:
    """The training stream, the validation stream, and a description of the latter.

    Validation gets 2% of the tokens, or more of a tiny corpus, and at most `most`. The cut moves to
    the start of a document in the stream's second half: an earlier one if possible. Raw text was
    cut by its bytes as it was tokenized, so that every tokenizer holds out the same documents.
    """
    by_bytes = stream.shards[0].path.with_name(HELD_OUT_FILE)
    if by_bytes.exists() and stream.shards[-1].path.parent == by_bytes.parent:
        return *stream.split(int(by_bytes.read_text())), "its last documents"
    if len(stream) < 4:
        raise InputError(
            f"{stream.shards[0].path} holds too few tokens to validate on some; add text"
        )
    least = max(2, min(len(stream) // 5, 2048))
    aim = len(stream) - min(most, max(least, int(HELD_OUT_SHARE * len(stream))))
    block, middle = 2**20, len(stream) // 2
    backwards = range(aim + 1 - block, middle - block, -block)
    forwards = range(aim + 1, len(stream), block)
    for start in (*backwards, *forwards):
        low = max(start, middle)
        found = low + np.flatnonzero(stream.read(low, start + block - low) == bos)
        if len(found):
            return *stream.split(int(found[-1] if start <= aim else found[0])), "its last documents"
    return *stream.split(aim), "the end of its last document, which is too long to hold out whole"
