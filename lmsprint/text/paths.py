"""What a path means: the data files, by split, of a file, a folder, a glob, a `save_to_disk` folder
or an hf://datasets/ address."""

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
# The module that opens each kind of compressed file.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": ZSTD, ".zstd": ZSTD}
NOT_DATA = re.compile(
    r"\..*|(readme|licen[sc]e|changelog|contributing)(\.\w+)?|merges\.txt"
    r"|(tokenizer.*|vocab|config|dataset_infos?|dataset_dict|state|labels)\.json",
    re.IGNORECASE,
)
BESIDE_SHARDS = "tokenizer.json", "labels.json"  # part of a folder of shards, so never reported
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

    path: Path  # for a file on the Hub, relative to its repository
    size: int
    match: Path  # what the pattern matched: the file, or a folder above it


Splits = dict[Split | None, list[Entry]]
OutputTest = Callable[[Path], bool] | None


def unpacked_name(path: str | Path) -> str:
    path = Path(path)
    return path.stem if path.suffix.lower() in COMPRESSIONS else path.name


def suffix(path: str | Path) -> str:
    return Path(unpacked_name(path)).suffix.lower()


def find_split(
    pattern: str, suffixes: Sequence[str], wanted: Split = "train", is_own_output: OutputTest = None
) -> list[Path]:
    """The files of one split, or all files if there are no splits. Reports what it leaves out.

    `suffixes` are those that the caller can read. `is_own_output` tells whether a file is the
    caller's own output, to be left out.
    """
    splits = _splits(pattern, suffixes, say, is_own_output)
    if "train" not in splits:
        return _local_paths(pattern, splits[None])
    if wanted not in splits:
        raise InputError(f"{pattern} has no {wanted} split; name the files or the folder to use")
    others = [entry for split in splits if split not in (wanted, None) for entry in splits[split]]
    taken = _names(splits[wanted])
    say(f"{pattern}: taking {taken} as its {wanted} split, and not {_names(others)}")
    return _local_paths(pattern, splits[wanted])


def validation_beside(pattern: str, suffixes: Sequence[str]) -> list[Path]:
    """The validation split that goes with a pattern's training split, if it has one."""
    return _local_paths(pattern, _splits(pattern, suffixes).get("valid", []))


def find_files(patterns: Sequence[str], suffixes: Sequence[str] = RAW_SUFFIXES) -> list[Path]:
    """The data files of all splits, each once."""
    found = [_local_paths(pattern, _data_files_at(pattern, suffixes, say)) for pattern in patterns]
    return each_file_once([path for paths in found for path in paths])


def each_file_once(paths: Sequence[Path]) -> list[Path]:
    """Without duplicates, and with each `save_to_disk` folder replaced by its Arrow files."""
    files = [file for path in paths for file in (_arrow_files(path) if path.is_dir() else [path])]
    return list({file.resolve(): file for file in files}.values())


def without_validation(train_files: list[Path], valid_files: list[Path]) -> list[Path]:
    valid = {path.resolve() for path in valid_files}
    rest = [path for path in train_files if path.resolve() not in valid]
    if not rest:
        say("warning: --valid_data names the training files, so its loss says nothing of new text")
    elif len(rest) < len(train_files):
        say(f"leaving {len(train_files) - len(rest)} validation file(s) out of the training data")
    return rest or train_files


def _split_of(path: Path) -> Split | None:
    """The split that a word of the file's name stands for, or else its folder's name."""
    return _split_among(re.findall("[a-z]+", path.name.lower())) or _split_among([path.parent.name])


def _split_among(words: Sequence[str]) -> Split | None:
    return next((split for split, own in SPLIT_WORDS.items() if own.intersection(words)), None)


def _are_splits(names: Collection[Split | None]) -> bool:
    return "train" in names and ("valid" in names or "test" in names)


def _splits(
    pattern: str,
    suffixes: Sequence[str],
    report: Callable[[str], None] = lambda _: None,
    is_own_output: OutputTest = None,
) -> Splits:
    """The data files by split, with those of no split under None. Names count as splits only if
    there is a training split and at least one other."""
    data = _data_files_at(pattern, suffixes, report, is_own_output)
    # Folders decide first, so that train/test-drive.txt is training data.
    top = len(Path(os.path.commonpath([entry.path.parent for entry in data])).parts)
    names = [_split_among(entry.path.parent.parts[top:]) for entry in data]
    if not _are_splits(names):
        names = [_split_of(entry.path) for entry in data]
    if not _are_splits(names):
        return {None: data}
    splits: Splits = {}
    for name, entry in zip(names, data, strict=True):
        splits.setdefault(name, []).append(entry)
    if not (unsplit := splits.get(None)):
        return splits

    named = [entry for name, entry in zip(names, data, strict=True) if name]
    if _total_size(unsplit) > _total_size(named) and all(
        suffix(e.path) in TEXT_SUFFIXES for e in named
    ):
        report(f"{pattern}: most of its text is in no split, so {_names(named)} count as text too")
        return {None: data}
    # Files in another folder, or in the Hub's numbered parts, were plainly set apart.
    folders = {entry.path.parent for entry in named}
    beside = [
        e for e in unsplit if e.path.parent in folders and not re.search(r"\d-of-\d", e.path.name)
    ]
    if _total_size(beside) > _total_size(named):
        raise InputError(
            f"{pattern}: most of its bytes are in {_names(beside)}, of no split, beside "
            f"{_names(named)}. Name the files to use, one by one"
        )
    report(
        f"warning: {pattern}: passing over {_names(unsplit)}, of no split; name a file to use it"
    )
    return splits


def _data_files_at(
    pattern: str,
    suffixes: Sequence[str],
    report: Callable[[str], None],
    is_own_output: OutputTest = None,
) -> list[Entry]:
    """The data files among all that a pattern matches. A file named outright always counts."""
    root = Path(pattern).expanduser()
    if pattern.startswith(DATASET_PREFIX):
        found = _dataset_matches(pattern, suffix(pattern) in (".bin", *suffixes, *DATA_SUFFIXES))
        entries = [Entry(Path(name), size, Path(match)) for name, size, match in found]
        if len(entries) == 1 and pattern.endswith(f"/{entries[0].path}"):
            return entries
    elif (os.path.exists(root) and not root.is_dir()) or is_saved_split(root):
        return [Entry(root, 0, root)]
    elif saved := _saved_splits(root):
        return [Entry(folder, 0, folder) for folder in saved]
    else:
        entries = _local_entries(pattern, report, is_own_output)

    usable = [entry for entry in entries if not _is_incidental(entry)]
    data: dict[Path, Entry] = {}
    for match, group in itertools.groupby(usable, lambda entry: entry.match):
        data |= {entry.path: entry for entry in _readable(list(group), match, suffixes)}
    passed = [e for e in {e.path: e for e in entries}.values() if e.path not in data]
    if passed := [entry for entry in passed if entry.path.name not in BESIDE_SHARDS]:
        lost = [entry for entry in passed if not _is_incidental(entry)]
        taken = sum(
            e.size * (SHARD_WEIGHT if suffix(e.path) == ".bin" else 1) for e in data.values()
        )
        if _total_size(lost) > taken:
            raise _mostly_passed_over(pattern, list(data.values()), lost, suffixes)
        report(f"{pattern}: passing over {len(passed):,} other file(s): {_names(lost or passed)}")
    if not data:
        cure = "; * stays in one folder, and **/ crosses any number" * ("*" in pattern)
        raise InputError(f"no data files at {pattern}; check the path{cure}")
    return list(data.values())


def _readable(entries: list[Entry], match: Path, suffixes: Sequence[str]) -> list[Entry]:
    """Of one folder's files: the shards if there are any, or else those with the caller's
    `suffixes`, or else any other kind of data."""
    choices = [(".bin",), suffixes, DATA_SUFFIXES]
    if entries[0].path == match:  # a glob matched this very file
        choices = [(".bin", *suffixes, *DATA_SUFFIXES)]
    found = ([entry for entry in entries if suffix(entry.path) in own] for own in choices)
    return next(filter(None, found), [])


def _is_incidental(entry: Entry) -> bool:
    """Whether a file is hidden, or is a README, a licence, a tokenizer or the like."""
    below = entry.path.parts[len(entry.match.parts) :]
    return bool(NOT_DATA.fullmatch(entry.path.name)) or any(part[0] == "." for part in below)


def _mostly_passed_over(
    pattern: str, data: list[Entry], lost: list[Entry], suffixes: Sequence[str]
) -> InputError:
    """The error for a folder in which the files that are left out outweigh those that are read."""
    readable, largest = dict.fromkeys([*suffixes, *DATA_SUFFIXES]), max(lost, key=lambda e: e.size)

    def glob_for(entry: Entry) -> str:
        ending = entry.path.name[len(Path(unpacked_name(entry.path)).stem) :]
        return shlex.quote(f"{pattern.rstrip('/')}/**/*{ending}")

    if suffix(largest.path) in readable:
        cure = f"To read them, give {glob_for(largest)}"
    else:
        cure = f"Unpack, convert or rename them to one of {', '.join(readable)}"
    if data:
        cure += f". To read {_names(data)} alone, " + (
            f"give {glob_for(data[0])}" if data[0].path != data[0].match else "name only those"
        )
    return InputError(
        f"{pattern}: most of its bytes would be passed over, in {_names(lost)}. {cure}"
    )


def _local_entries(
    pattern: str, report: Callable[[str], None], is_own_output: OutputTest
) -> list[Entry]:
    """The local files, except those that runs, exports and the cache have left among them. The part
    of the path that exists is taken literally, even if it holds a glob's brackets."""
    path = Path(pattern).expanduser()
    root = next(part for part in (path, *path.parents) if os.path.exists(part))
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)

    @cache
    def is_output(path: Path) -> bool:
        return path != root and (is_output(path.parent) or _is_output(path))

    entries, output = list[Entry](), list[Entry]()
    for match in (root / name for name in sorted(names)):
        for file in sorted(_files_under(match, report)):
            entry = Entry(file, file.stat().st_size, match)
            is_ours = is_output(file) or (is_own_output and is_own_output(file))
            (output if is_ours else entries).append(entry)
    if output:
        report(f"{pattern}: passing over lmsprint's own output: {_names(output)}")
    return entries


def _is_output(path: Path) -> bool:
    if RUN_OUTPUT.fullmatch(path.name):
        reports = (path.with_name(f"{name}.json") for name in ("run", "sweep", "check", "fit"))
        return any(file.is_file() and b'"format_version"' in file.read_bytes() for file in reports)
    if os.path.exists(path / "config.json"):  # an export, or any other model
        return any(path.glob("*.safetensors"))
    return bool(CACHE_ENTRY.fullmatch(path.name))


def _files_under(
    path: Path, report: Callable[[str], None], above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Follows links. `above` holds the folders on the way here, so that no link makes a loop."""
    if path.is_file():
        yield path
    elif path.is_dir() and os.access(path, os.R_OK) and (real := path.resolve()) not in above:
        for child in path.iterdir():
            yield from _files_under(child, report, (*above, real, *real.parents))
    else:
        report(f"warning: passing over {path}, which cannot be read or links to a folder above it")


def _local_paths(pattern: str, entries: Sequence[Entry]) -> list[Path]:
    """The entries' paths without duplicates. Files on the Hub are downloaded."""
    paths = [entry.path for entry in entries]
    if pattern.startswith(DATASET_PREFIX):
        paths = [download_from_dataset(pattern, path.as_posix()) for path in paths]
    return list({path.resolve(): path for path in paths}.values())


def _total_size(entries: Sequence[Entry]) -> int:
    return sum(entry.size for entry in entries)


def _names(entries: Sequence[Entry]) -> str:
    """For a message: the three largest files, named from what the pattern matched."""
    largest = sorted(entries, key=lambda entry: -entry.size)[:3]
    names = [
        e.path.name if e.path == e.match else str(e.path.relative_to(e.match)) for e in largest
    ]
    return ", ".join(names) + f" and {len(entries) - 3:,} more" * (len(entries) > 3)


def is_saved_split(path: Path) -> bool:
    """Whether the folder is one split, as `datasets`' `save_to_disk` writes it."""
    index = path / "state.json"
    return index.is_file() and b"_data_files" in index.read_bytes()


def read_index(path: Path) -> Any:
    try:
        return read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}); save the dataset again") from None


def _listed(path: Path, key: str) -> list[Path]:
    """The paths that a `save_to_disk` index lists under `key`, which must be in its own folder."""
    try:
        names = [x if isinstance(x, str) else x["filename"] for x in read_index(path)[key]]
        if all(Path(name).name == name != ".." for name in names):
            return [path.parent / name for name in names]
    except (KeyError, TypeError):
        pass
    raise InputError(f"{path} does not list {key} in its own folder; save the dataset again")


def _saved_splits(folder: Path) -> list[Path]:
    """The splits' folders of a saved `DatasetDict`. Empty for any other folder."""
    index = folder / "dataset_dict.json"
    return _listed(index, "splits") if index.is_file() else []


def named_split(folder: str, name: str, flag: str) -> str:
    """The path of one split of --dataset_path, which `flag` names."""
    splits = {path.name: str(path) for path in _saved_splits(Path(folder).expanduser())}
    if name not in splits:
        raise InputError(
            f"--dataset_path {folder} has no split {name!r}; its splits are "
            f"{', '.join(splits) or 'none'}. Name one with --{flag}, or use --train_data"
        )
    return splits[name]


def _arrow_files(split: Path) -> list[Path]:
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
    """For each file at a Hub address: its name, its size, and what the address matched (the file,
    or a folder above it). `is_file` says that the address ends in a data file's suffix, so that no
    listing is needed unless it is a glob."""
    from huggingface_hub import try_to_load_from_cache

    repo, revision, pattern = parse_address(address)
    wanted = Path(pattern).parts
    folder = "/".join(takewhile(lambda part: not set(part) & set("*?["), wanted))
    if is_file and pattern and folder == pattern:
        with hub.explain_errors(f"look for {address}", DATASET_CURE):
            cached = try_to_load_from_cache(repo, pattern, revision=revision, repo_type="dataset")
        if not cached:
            _save_listing(repo, revision, folder, {pattern: 0})  # marks the cache as incomplete
        return [(pattern, 0, pattern)]
    found = []
    for name, size in sorted(list_dataset(repo, revision, folder).items()):
        parts = name.split("/")
        if (length := _matched_length(wanted, parts)) is not None:
            found.append((name, size, "/".join(parts[:length])))
    return found


def _matched_length(pattern: Sequence[str], parts: Sequence[str], done: int = 0) -> int | None:
    """How many of a path's `parts` the glob covers, by the rules of `glob`. None if no match."""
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


def _save_listing(repo: str, revision: str, folder: str, sizes: dict[str, int]) -> dict[str, int]:
    kept = _listing_file(repo, revision, folder)
    with suppress(OSError):  # a shared cache may be read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        (partial := kept.with_suffix(f".{os.getpid()}")).write_text(json.dumps(sizes))
        partial.replace(kept)
    return sizes


def list_dataset(repo: str, revision: str, folder: str) -> dict[str, int]:
    """File sizes by name, for at least the files under a folder. Saved for use offline."""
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
    return _save_listing(repo, revision, folder, sizes)


def _cached_listing(repo: str, revision: str, folder: str) -> dict[str, int] | None:
    """The listing last saved, so that a missing file is noticed. In a cache that another program
    filled there is none, and the files in the cache stand for the data set."""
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
