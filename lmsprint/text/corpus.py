"""From the data flags to a tokenizer, a training stream and a validation stream.

Every rank calls `load_corpus`. File locks let one process of a node download or tokenize while
the others wait, outside any collective that could time out.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from filelock import FileLock

from data import SHARD_PATTERN, Shard, TokenStream, open_shard
from lmsprint import hub
from lmsprint.errors import InputError, say
from lmsprint.files import read_json, write_json
from lmsprint.text.offline_prose import write_docstrings
from lmsprint.text.paths import (
    RAW_SUFFIXES,
    Split,
    each_file_once,
    find_files,
    find_split,
    suffix,
    validation_beside,
    without_validation,
)
from lmsprint.text.readers import ReadFlags
from lmsprint.text.saved_datasets import holds_ids, write_dataset_shards
from lmsprint.text.to_shards import (
    documents_in,
    report_short_vocabulary,
    sample_texts,
    write_shards,
)
from lmsprint.tokenizer import Tokenizer, load_tokenizer, train_bpe

CACHE_VERSION = 1  # raise it when the same files would give other tokens
NOTES = "notes.json"
HELD_OUT_SHARE = 0.02
DEFAULT_BPE_SIZE = 8192


class HubShards(NamedTuple):
    """Published shards of 100M tokens each."""

    repo: str
    train: str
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
class DataFlags(ReadFlags):
    train_data: tuple[str, ...] = ()  # shards or raw files: paths, folders, globs, hf://datasets/
    valid_data: tuple[str, ...] = ()  # the same; by default the last documents are held out
    default_data: Literal["docstrings", "fineweb-edu", "kbert"] = "docstrings"  # if none is given
    tokenizer: str | None = None  # a tiktoken name, a Hub id, a tokenizer.json or its folder
    train_bpe: int | None = None  # instead, train a byte-level BPE of this size on the raw files
    token_dtype: Literal["uint16", "uint32"] | None = None  # of .bin files that have no header
    valid_tokens: int = 10_485_760  # validate on at most the first this many tokens
    cache_dir: str | None = None  # of tokenized files; else $LMSPRINT_CACHE or ~/.cache/lmsprint
    separator: str | None = None  # between cells: one character, or `tab`; by default recognised
    quoted: bool | None = None  # a TSV has CSV's quotes, as GLUE's do not; by default recognised

    @property
    def cache(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmsprint")
        return Path(self.cache_dir or os.environ.get("LMSPRINT_CACHE") or home).expanduser()

    @property
    def resumes_0_1(self) -> bool:
        """A recipe's flags are these and a run's, so they name its folder."""
        if not (name := getattr(self, "output_dir", None)) or not Path(name).expanduser().is_dir():
            return False
        from lmsprint.text import release_0_1

        overwrite = getattr(self, "overwrite_output_dir", False)
        return release_0_1.goes_on_in(Path(name).expanduser(), overwrite)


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
    """`tokens_needed` limits a default corpus's download. `tokenizer` is a base model's."""
    if flags.tokenizer:
        chosen = load_tokenizer(flags.tokenizer)
        tokenizer = tokenizer or chosen
        tokenizer.require_same(chosen)
    valid_files = find_corpus_files(flags.valid_data, "valid", flags)
    if flags.train_data:
        valid_files = valid_files or find_validation(flags.train_data, flags)
        train_files = find_corpus_files(flags.train_data, "train", flags)
        train_files = without_validation(train_files, valid_files)
        origin = " ".join(flags.train_data)
    elif flags.default_data == "docstrings":
        key = f"{sys.version} {version('torch')}"
        folder = _cached(
            flags.cache, "docstrings", key, lambda to: write_docstrings(to / "text.jsonl")
        )
        train_files = [folder / "text.jsonl"]
        origin = "the documentation strings of Python and torch"
    else:
        source = HUB_CORPORA[flags.default_data]
        train_files, valid_files = _download(source, tokens_needed, valid_files)
        origin = f"{len(train_files)} shard(s) of {source.repo}"
        theirs = load_tokenizer(source.tokenizer)
        if flags.train_bpe is not None or (
            tokenizer and tokenizer.fingerprint != theirs.fingerprint
        ):
            raise InputError(
                f"{source.repo} is tokenized by {source.tokenizer}; another tokenizer needs "
                "--train_data"
            )
        tokenizer = tokenizer or theirs
    tokenizer = tokenizer or default_tokenizer(train_files, flags)

    train = token_stream(train_files, tokenizer, flags)
    if valid_files:
        valid = token_stream(valid_files, tokenizer, flags)
        held_out = " ".join(flags.valid_data) or ", ".join(p.name for p in valid_files[:3])
    else:
        train, valid, held_out = hold_out_documents(train, tokenizer.opener, flags.valid_tokens)
    digests = {
        "training data": train.scan(),
        "validation data": valid.scan(),
        "tokenizer": tokenizer.fingerprint,
    }
    if not flags.train_data and flags.default_data in HUB_CORPORA:
        digests["published corpus"] = HUB_CORPORA[flags.default_data].repo
    description = (
        f"training on {origin} ({len(train):,} tokens); validating on {held_out} "
        f"({min(len(valid), flags.valid_tokens):,} tokens); tokenizer: {tokenizer.name}"
    )
    return Corpus(tokenizer, train, valid, description, digests)


def find_corpus_files(
    patterns: Sequence[str], wanted: Split | None = None, flags: DataFlags | None = None
) -> list[Path]:
    """Of one split where a path has several, or else of all. `flags` are the run's."""
    if wanted is None:
        return find_files(patterns)
    if not (patterns and flags and flags.resumes_0_1):
        found = [find_split(pattern, RAW_SUFFIXES, wanted) for pattern in patterns]
    else:
        from lmsprint.text import release_0_1

        say(f"release 0.1 began this run, so {' '.join(patterns)} is read as then, with no splits")
        found = [release_0_1.find_files(pattern) for pattern in patterns]
    return each_file_once([path for paths in found for path in paths])


def find_validation(patterns: Sequence[str], flags: DataFlags) -> list[Path]:
    """The validation splits that lie beside training data."""
    found = [] if flags.resumes_0_1 else [validation_beside(p, RAW_SUFFIXES) for p in patterns]
    return each_file_once([path for paths in found for path in paths])


def _download(
    source: HubShards, tokens_needed: int | None, valid_files: list[Path]
) -> tuple[list[Path], list[Path]]:
    cure = "To train on your own files, give --train_data (and --tokenizer)"
    say(f"fetching shards of {source.repo}, unless they are cached")
    valid_files = valid_files or [hub.download(source.repo, source.valid, cure, "dataset")]
    files, tokens = [], 0
    for index in source.indices:
        files.append(hub.download(source.repo, source.train.format(index), cure, "dataset"))
        tokens += open_shard(files[-1]).length
        if tokens_needed is not None and tokens >= tokens_needed:
            break
    return files, valid_files


def default_tokenizer(files: list[Path], flags: DataFlags) -> Tokenizer:
    """For shards, the one saved beside them. Small presets train a BPE on raw text."""
    if arrows := [path for path in files if holds_ids(path)]:
        raise InputError(f"{arrows[0].parent} holds ids; name the --tokenizer that made them")
    shards = [path for path in files if suffix(path) == ".bin"]
    if shards and flags.train_bpe is not None:
        raise InputError(
            f"--train_bpe needs raw text, but {shards[0]} is already tokenized; drop the flag, or "
            "name the raw files"
        )
    if shards and (beside := shards[0].with_name("tokenizer.json")).exists():
        return load_tokenizer(str(beside))
    if flags.train_bpe is None and (shards or flags.default_data != "docstrings"):
        for path in shards:  # a bad shard should not be reported as a failed download
            open_shard(path, flags.token_dtype)
        return load_tokenizer(
            HUB_CORPORA["kbert"].tokenizer if flags.default_data == "kbert" else "gpt2"
        )
    size = DEFAULT_BPE_SIZE if flags.train_bpe is None else flags.train_bpe
    key, texts = f"{size} {_files_key(files, flags)} by size", sample_texts(files, flags)
    if flags.resumes_0_1:
        from lmsprint.text import release_0_1

        key = key.removesuffix(" by size")
        texts = release_0_1.sample_texts(files, lambda path: documents_in(path, flags))
    folder = _cached(flags.cache, "bpe", key, lambda to: train_bpe(texts, size).save(to))
    tokenizer = load_tokenizer(str(folder))
    report_short_vocabulary(tokenizer, size)
    tokenizer.name = f"a BPE of {tokenizer.size:,} entries, trained on this text"
    return tokenizer


def token_stream(files: list[Path], tokenizer: Tokenizer, flags: DataFlags) -> TokenStream:
    paths = [path for path in files if suffix(path) == ".bin"]
    arrows = [path for path in files if holds_ids(path)]
    raw = [path for path in files if suffix(path) != ".bin" and path not in arrows]
    notes: dict[str, str] = {}

    def write_raw(folder: Path) -> None:
        write_shards(raw, folder, tokenizer, flags, notes=notes)
        write_json(folder / NOTES, notes)

    writers = [(raw, write_raw), (arrows, lambda to: write_dataset_shards(arrows, to, tokenizer))]
    for sources, write in writers:
        if sources:
            key = f"{_files_key(sources, flags)} {tokenizer.inner.to_str()}"
            folder = _cached(flags.cache, "shards", key, write)
            paths += sorted(folder.glob(SHARD_PATTERN))
            if not notes and (folder / NOTES).exists():  # an earlier run or another rank read them
                for message in read_json(folder / NOTES).values():
                    say(message)
    shards = [open_shard(path, flags.token_dtype) for path in paths]
    for shard in shards:
        _check_tokenizer(shard, tokenizer)
    return TokenStream(shards, tokenizer.size)


def _check_tokenizer(shard: Shard, tokenizer: Tokenizer) -> None:
    if shard.fingerprint not in (None, tokenizer.fingerprint):
        raise InputError(
            f"{shard.path} was made with another tokenizer ({shard.tokenizer_name}) than "
            f"{tokenizer.name}; give that one with --tokenizer, or prepare the text again"
        )
    # Other tools' shards record nothing, but the wrong tokenizer shows in its document marks.
    if shard.fingerprint is None and tokenizer.opener not in shard.map()[: 2**20]:
        say(
            f"warning: no {tokenizer.special['cls']} (id {tokenizer.opener}) starts a document "
            f"early in {shard.path}. Is {tokenizer.name} the --tokenizer that made it?"
        )


def _files_key(files: Sequence[Path], flags: DataFlags) -> str:
    """Any write moves a file's change time, even one that restores its modification time."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    versions = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    of_tables = [value for value in (flags.separator, flags.quoted) if value is not None]
    return repr([versions, flags.text_field, flags.split_on, flags.encoding, *of_tables])


def _cached(cache: Path, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` wrote once. It appears whole or not at all."""
    folder = cache / f"{kind}-{hashlib.sha256(f'{CACHE_VERSION} {key}'.encode()).hexdigest()[:20]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def hold_out_documents(
    stream: TokenStream, opener: int, most: int
) -> tuple[TokenStream, TokenStream, str]:
    """Split at the document start nearest to 98% of the stream, within its second half."""
    if len(stream) < 4:
        raise InputError(
            f"{stream.shards[0].path} holds too few tokens to validate on some; add text"
        )
    aim = len(stream) - min(
        most, max(2, int(HELD_OUT_SHARE * len(stream)), min(len(stream) // 5, 2048))
    )
    block, middle = 2**20, len(stream) // 2
    for start in [
        *range(aim + 1 - block, middle - block, -block),
        *range(aim + 1, len(stream), block),
    ]:
        low = max(start, middle)
        found = low + np.flatnonzero(stream.read(low, start + block - low) == opener)
        if len(found):
            return *stream.split(int(found[-1] if start <= aim else found[0])), "its last documents"
    return *stream.split(aim), "the end of its last document, which is too long to hold out whole"
