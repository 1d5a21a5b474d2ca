"""What a path means: the data files, by split, of a file, a folder, a glob or a Hub address."""

import glob
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from lmsprint import hub
from lmsprint.errors import InputError, say
from lmsprint.files import read_json

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
RAW_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".parquet")
DATA_SUFFIXES = (*RAW_SUFFIXES, ".csv", ".tsv", ".arrow")
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": ZSTD, ".zstd": ZSTD}  # modules
NOT_DATA = re.compile(
    r"\..*|(readme|licen[sc]e|changelog|contributing)(\.\w+)?|merges\.txt"
    r"|(tokenizer.*|vocab|config|dataset_infos?|dataset_dict|state|labels)\.json",
    re.IGNORECASE,
)
BESIDE_SHARDS = "tokenizer.json", "labels.json"  # read with them, so not passed over
RUN_OUTPUT = re.compile(
    r"checkpoints|model|wandb|metrics\.jsonl|run\.log|(run|result|sweep|check|fit)\.(json|png)"
)
CACHE_ENTRY = re.compile(r"[\w-]+-[0-9a-f]{20}(\.lock|\.partial)?")
SHARD_WEIGHT = 8  # a byte of a shard stands for at most about this many of raw text

Split = Literal["train", "valid", "test"]
SPLIT_WORDS: dict[Split, set[str]] = {
    "train": {"train", "training"},
    "valid": {"valid", "validation", "val", "dev", "eval"},
    "test": {"test"},
}
DATASET_PREFIX = "hf://datasets/"
ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")
DATASET_CURE = "Check the name, or give local files"


class Entry(NamedTuple):
    """A file that a pattern leads to."""

    path: Path  # on the Hub, within its repository
    size: int
    match: Path  # what the pattern matched: the file, or a folder above it


Splits = dict[Split | None, list[Entry]]
Skipped = Callable[[Path], bool] | None


def unpacked_name(path: str | Path) -> str:
    path = Path(path)
    return path.stem if path.suffix.lower() in COMPRESSIONS else path.name


def suffix(path: str | Path) -> str:
    return Path(unpacked_name(path)).suffix.lower()


def find_split(
    pattern: str, kinds: Sequence[str], wanted: Split = "train", skipped: Skipped = None
) -> list[Path]:
    """The files of one split, or all of them where there are no splits. Says what it leaves.
    `kinds` are the suffixes that the caller reads, and `skipped` tells its own output."""
    splits = _splits(pattern, kinds, say, skipped)
    if "train" not in splits:
        return _fetched(pattern, splits[None])
    if wanted not in splits:
        raise InputError(f"{pattern} has no {wanted} split; name the files or the folder to use")
    others = [entry for split in splits if split not in (wanted, None) for entry in splits[split]]
    say(f"{pattern}: taking {_some(splits[wanted])} as its {wanted} split, and not {_some(others)}")
    return _fetched(pattern, splits[wanted])


def validation_beside(pattern: str, kinds: Sequence[str]) -> list[Path]:
    """The validation split that goes with a pattern's training split, if it has one."""
    return _fetched(pattern, _splits(pattern, kinds).get("valid", []))


def find_files(patterns: Sequence[str], kinds: Sequence[str] = RAW_SUFFIXES) -> list[Path]:
    """The data files of all splits, each once."""
    found = [_fetched(pattern, _data(pattern, kinds, say)) for pattern in patterns]
    return each_file_once([path for paths in found for path in paths])


def each_file_once(paths: Sequence[Path]) -> list[Path]:
    """A `save_to_disk` folder gives the files that its index lists."""
    files = [file for path in paths for file in (arrow_files(path) if path.is_dir() else [path])]
    return list({file.resolve(): file for file in files}.values())


def without_validation(train_files: list[Path], valid_files: list[Path]) -> list[Path]:
    valid = {path.resolve() for path in valid_files}
    rest = [path for path in train_files if path.resolve() not in valid]
    if not rest:
        say("warning: --valid_data names the training files, so its loss says nothing of new text")
    elif len(rest) < len(train_files):
        say(f"leaving {len(train_files) - len(rest)} validation file(s) out of the training data")
    return rest or train_files


def split_of(path: Path) -> Split | None:
    """By a word of its name, or else by its folder's."""
    return _split_among(re.findall("[a-z]+", path.name.lower())) or _split_among([path.parent.name])


def _split_among(words: Sequence[str]) -> Split | None:
    return next((split for split, own in SPLIT_WORDS.items() if own.intersection(words)), None)


def _are_splits(names: Collection[Split | None]) -> bool:
    return "train" in names and ("valid" in names or "test" in names)


def _splits(
    pattern: str,
    kinds: Sequence[str],
    tell: Callable[[str], None] = lambda _: None,
    skipped: Skipped = None,
) -> Splits:
    """Names count as splits only where training data lies beside other splits."""
    data = _data(pattern, kinds, tell, skipped)
    # Folders decide first, so that train/test-drive.txt is training data.
    top = len(Path(os.path.commonpath([entry.path.parent for entry in data])).parts)
    names = [_split_among(entry.path.parent.parts[top:]) for entry in data]
    if not _are_splits(names):
        names = [split_of(entry.path) for entry in data]
    if not _are_splits(names):
        return {None: data}
    splits: Splits = {}
    for name, entry in zip(names, data, strict=True):
        splits.setdefault(name, []).append(entry)
    if not (strays := splits.get(None)):
        return splits

    named = [entry for name, entry in zip(names, data, strict=True) if name]
    if _size(strays) > _size(named) and all(suffix(e.path) in TEXT_SUFFIXES for e in named):
        tell(f"{pattern}: most of its text is in no split, so {_some(named)} count as text too")
        return {None: data}
    # Files in another folder, or in the Hub's numbered parts, were plainly set apart.
    homes = {entry.path.parent for entry in named}
    beside = [
        e for e in strays if e.path.parent in homes and not re.search(r"\d-of-\d", e.path.name)
    ]
    if _size(beside) > _size(named):
        raise InputError(
            f"{pattern}: most of its bytes are in {_some(beside)}, of no split, beside "
            f"{_some(named)}. Name the files to use, one by one"
        )
    tell(f"warning: {pattern}: passing over {_some(strays)}, of no split; name a file to use it")
    return splits


def _data(
    pattern: str, kinds: Sequence[str], tell: Callable[[str], None], skipped: Skipped = None
) -> list[Entry]:
    """The data among all that a pattern leads to. A file that is named outright always is."""
    root = Path(pattern).expanduser()
    if pattern.startswith(DATASET_PREFIX):
        found = _dataset_matches(pattern, suffix(pattern) in (".bin", *kinds, *DATA_SUFFIXES))
        entries = [Entry(Path(name), size, Path(match)) for name, size, match in found]
        if len(entries) == 1 and pattern.endswith(f"/{entries[0].path}"):
            return entries
    elif os.path.exists(root) and not root.is_dir():
        return [Entry(root, 0, root)]
    elif saved := [root] if is_saved_split(root) else saved_splits(root):
        return [Entry(folder, 0, folder) for folder in saved]
    else:
        entries = _without_output(pattern, tell, skipped)

    usable = [entry for entry in entries if not _is_incidental(entry)]
    data: dict[Path, Entry] = {}
    for match, group in itertools.groupby(usable, lambda entry: entry.match):
        data |= {entry.path: entry for entry in _chosen(list(group), match, kinds)}
    passed = [e for e in {e.path: e for e in entries}.values() if e.path not in data]
    if passed := [entry for entry in passed if entry.path.name not in BESIDE_SHARDS]:
        lost = [entry for entry in passed if not _is_incidental(entry)]
        taken = sum(
            e.size * (SHARD_WEIGHT if suffix(e.path) == ".bin" else 1) for e in data.values()
        )
        if _size(lost) > taken:
            raise _mostly_passed_over(pattern, list(data.values()), lost, kinds)
        tell(f"{pattern}: passing over {len(passed):,} other file(s): {_some(lost or passed)}")
    if not data:
        cure = "; * stays in one folder, and **/ crosses any number" * ("*" in pattern)
        raise InputError(f"no data files at {pattern}; check the path{cure}")
    return list(data.values())


def _chosen(entries: list[Entry], match: Path, kinds: Sequence[str]) -> list[Entry]:
    """Of a folder: its shards, or else the caller's `kinds`, or else any other kind of data."""
    choices = [(".bin",), kinds, DATA_SUFFIXES]
    if entries[0].path == match:  # a glob matched this very file
        choices = [(".bin", *kinds, *DATA_SUFFIXES)]
    found = ([entry for entry in entries if suffix(entry.path) in own] for own in choices)
    return next(filter(None, found), [])


def _is_incidental(entry: Entry) -> bool:
    below = entry.path.parts[len(entry.match.parts) :]
    return bool(NOT_DATA.fullmatch(entry.path.name)) or any(part[0] == "." for part in below)


def _mostly_passed_over(
    pattern: str, data: list[Entry], lost: list[Entry], kinds: Sequence[str]
) -> InputError:
    readable, largest = dict.fromkeys([*kinds, *DATA_SUFFIXES]), max(lost, key=lambda e: e.size)

    def glob_for(entry: Entry) -> str:
        ending = entry.path.name[len(Path(unpacked_name(entry.path)).stem) :]
        return shlex.quote(f"{pattern.rstrip('/')}/**/*{ending}")

    if suffix(largest.path) in readable:
        cure = f"To read them, give {glob_for(largest)}"
    else:
        cure = f"Unpack, convert or rename them to one of {', '.join(readable)}"
    if data:
        cure += f". To read {_some(data)} alone, " + (
            f"give {glob_for(data[0])}" if data[0].path != data[0].match else "name only those"
        )
    return InputError(
        f"{pattern}: most of its bytes would be passed over, in {_some(lost)}. {cure}"
    )


def _without_output(pattern: str, tell: Callable[[str], None], skipped: Skipped) -> list[Entry]:
    """The local files, less those that runs, exports and the cache have left among them.
    Whatever part of the path exists is taken as it is spelled, brackets and all."""
    path = Path(pattern).expanduser()
    root = next(part for part in (path, *path.parents) if os.path.exists(part))
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)

    @cache
    def is_output(path: Path) -> bool:
        return path != root and (is_output(path.parent) or _is_output(path))

    entries, output = list[Entry](), list[Entry]()
    for match in (root / name for name in sorted(names)):
        for file in sorted(_files_under(match, tell)):
            entry = Entry(file, file.stat().st_size, match)
            is_ours = is_output(file) or (skipped and skipped(file))
            (output if is_ours else entries).append(entry)
    if output:
        tell(f"{pattern}: passing over lmsprint's own output: {_some(output)}")
    return entries


def _is_output(path: Path) -> bool:
    if RUN_OUTPUT.fullmatch(path.name):
        reports = (path.with_name(f"{name}.json") for name in ("run", "sweep", "check", "fit"))
        return any(file.is_file() and b'"format_version"' in file.read_bytes() for file in reports)
    if os.path.exists(path / "config.json"):  # an export, or any other model
        return any(path.glob("*.safetensors"))
    return bool(CACHE_ENTRY.fullmatch(path.name))


def _files_under(
    path: Path, tell: Callable[[str], None], above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Links are followed."""
    if path.is_file():
        yield path
    elif path.is_dir() and os.access(path, os.R_OK) and (real := path.resolve()) not in above:
        for child in path.iterdir():
            yield from _files_under(child, tell, (*above, real, *real.parents))
    else:
        tell(f"warning: passing over {path}, which cannot be read or links to a folder above it")


def _fetched(pattern: str, entries: Sequence[Entry]) -> list[Path]:
    paths = [entry.path for entry in entries]
    if pattern.startswith(DATASET_PREFIX):
        paths = [download_from_dataset(pattern, path.as_posix()) for path in paths]
    return list({path.resolve(): path for path in paths}.values())


def _size(entries: Sequence[Entry]) -> int:
    return sum(entry.size for entry in entries)


def _some(entries: Sequence[Entry]) -> str:
    """The largest three, by their names within what the pattern matched."""
    largest = sorted(entries, key=lambda entry: -entry.size)[:3]
    names = [
        e.path.name if e.path == e.match else str(e.path.relative_to(e.match)) for e in largest
    ]
    return ", ".join(names) + f" and {len(entries) - 3:,} more" * (len(entries) > 3)


def is_saved_split(path: Path) -> bool:
    index = path / "state.json"
    return index.is_file() and b"_data_files" in index.read_bytes()


def read_index(path: Path) -> Any:
    try:
        return read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}); save the dataset again") from None


def _listed(path: Path, key: str) -> list[Path]:
    """What an index names, which must lie beside it."""
    try:
        names = [x if isinstance(x, str) else x["filename"] for x in read_index(path)[key]]
        if all(Path(name).name == name != ".." for name in names):
            return [path.parent / name for name in names]
    except (KeyError, TypeError):
        pass
    raise InputError(f"{path} does not list {key} in its own folder; save the dataset again")


def saved_splits(folder: Path) -> list[Path]:
    """Empty unless this is a folder of several splits."""
    index = folder / "dataset_dict.json"
    return _listed(index, "splits") if index.is_file() else []


def named_split(folder: str, name: str, flag: str) -> str:
    """The path of one split of --dataset_path, which `flag` names."""
    splits = {path.name: str(path) for path in saved_splits(Path(folder).expanduser())}
    if name not in splits:
        raise InputError(
            f"--dataset_path {folder} has no split {name!r}; its splits are "
            f"{', '.join(splits) or 'none'}. Name one with --{flag}, or use --train_data"
        )
    return splits[name]


def arrow_files(split: Path) -> list[Path]:
    return _listed(split / "state.json", "_data_files")


def parse_address(address: str) -> tuple[str, str, str]:
    """The repository, revision and path of `hf://datasets/owner/name[@revision][/path]`."""
    if not (parts := ADDRESS.fullmatch(address.removeprefix(DATASET_PREFIX))):
        raise InputError(f"{address} is not of the form {DATASET_PREFIX}owner/name[@revision]/path")
    revision = unquote(parts[2] or "main").replace("~parquet", "refs/convert/parquet")
    return parts[1], revision, (parts[3] or "").strip("/")


def download_from_dataset(address: str, name: str) -> Path:
    repo, revision, _ = parse_address(address)
    return hub.download(repo, name, DATASET_CURE, "dataset", revision)


def _dataset_matches(address: str, is_file: bool = False) -> list[tuple[str, int, str]]:
    """Each file's name and size, with what the address matched: it, or a folder above it.
    `is_file` tells that it ends as a file's name does, so that only a glob needs a listing."""
    from huggingface_hub import try_to_load_from_cache

    repo, revision, pattern = parse_address(address)
    wanted = Path(pattern).parts
    folder = "/".join(takewhile(lambda part: not set(part) & set("*?["), wanted))
    if is_file and pattern and folder == pattern:
        with hub.explain_errors(f"look for {address}", DATASET_CURE):
            cached = try_to_load_from_cache(repo, pattern, revision=revision, repo_type="dataset")
        if not cached:
            _keep_listing(repo, revision, folder, {pattern: 0})  # the cache is about to be partial
        return [(pattern, 0, pattern)]
    found = []
    for name, size in sorted(list_dataset(repo, revision, folder).items()):
        parts = name.split("/")
        if (length := _matched_length(wanted, parts)) is not None:
            found.append((name, size, "/".join(parts[:length])))
    return found


def _matched_length(pattern: Sequence[str], parts: Sequence[str], done: int = 0) -> int | None:
    """How many parts of a name a glob covers, by the rules of `glob`. None if it does not fit."""
    if not pattern or done == len(parts):
        return None if pattern else done
    hidden = parts[done].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        here = _matched_length(pattern[1:], parts, done)
        return here if here is not None or hidden else _matched_length(pattern, parts, done + 1)
    fits = fnmatchcase(parts[done], pattern[0]) and not hidden
    return _matched_length(pattern[1:], parts, done + 1) if fits else None


def _listing_file(repo: str, revision: str, folder: str) -> Path:
    from huggingface_hub import constants

    home = Path(constants.HF_ASSETS_CACHE, "lmsprint", quote(f"{repo}@{revision}", safe=""))
    return home / f"files-{quote(folder, safe='')}.json"


def _keep_listing(repo: str, revision: str, folder: str, sizes: dict[str, int]) -> dict[str, int]:
    kept = _listing_file(repo, revision, folder)
    with suppress(OSError):  # a shared cache may be read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        (partial := kept.with_suffix(f".{os.getpid()}")).write_text(json.dumps(sizes))
        partial.replace(kept)
    return sizes


def list_dataset(repo: str, revision: str, folder: str) -> dict[str, int]:
    """The sizes of at least the files under a folder. They are kept, for use without the Hub."""
    from huggingface_hub import HfApi, errors

    with hub.explain_errors(f"list {DATASET_PREFIX}{repo}/{folder}", DATASET_CURE):
        try:
            tree = HfApi().list_repo_tree(
                repo, folder or None, recursive=True, revision=revision, repo_type="dataset"
            )
            sizes = {item.path: item.size for item in tree if hasattr(item, "size")}
        except errors.EntryNotFoundError:
            return {}
        except Exception as error:
            if (
                hub.http_status(error) == 404
                or (cached := _cached_listing(repo, revision, folder)) is None
            ):
                raise
            return cached
    return _keep_listing(repo, revision, folder, sizes)


def _cached_listing(repo: str, revision: str, folder: str) -> dict[str, int] | None:
    """The last one that was made, so that a missing file is noticed; or else, in a cache that
    another program filled, whatever is there."""
    from huggingface_hub import snapshot_download

    if _listing_file(repo, revision, folder).parent.exists():
        for above in (Path(folder), *Path(folder).parents):
            if (kept := _listing_file(repo, revision, "/".join(above.parts))).exists():
                return json.loads(kept.read_text())
        return None
    with suppress(OSError):
        under = f"{folder}/*".lstrip("/")
        options: Any = {"revision": revision, "local_files_only": True, "allow_patterns": under}
        root = Path(snapshot_download(repo, repo_type="dataset", **options))
        say(f"warning: the Hub cannot list {repo}, so the files in {root} stand for all of it")
        files = [path for path in root.rglob("*") if path.is_file()]
        return {path.relative_to(root).as_posix(): path.stat().st_size for path in files}
    return None
