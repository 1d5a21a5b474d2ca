"""What a path means: the data files, by split, of a file, a folder, a glob, a `save_to_disk` folder
or an hf://datasets/ address. docs/data.md states the rules."""

import glob
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
RUN_OUTPUT = re.compile(
    r"checkpoints|model|wandb|metrics\.jsonl|run\.log|(run|result|sweep|check|fit)\.(json|png)"
)
CACHE_ENTRY = re.compile(r"[\w-]+-[0-9a-f]{20}(\.lock|\.partial)?")
SHARD_WEIGHT = 8  # a byte of a shard stands for at most about this many of raw text

Split = Literal["train", "valid", "test"]
SPLIT_WORDS: dict[Split, str] = {
    "train": "train training trn",
    "valid": "valid validation val dev devel development eval evaluation testa",
    "test": "test testing tst testb devtest holdout heldout",
}
SPLIT_OF = {word: split for split, words in SPLIT_WORDS.items() for word in words.split()}
WHOLE_SET_WORDS = {"all", "full", "whole", "complete", "combined", "merged"}
WORD = re.compile(r"\d+|[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")  # also parts camelCase
FILLER = re.compile(r"(data)?(set)?$|^(split|of|part|shard)$")  # as in trainset or test_data
DATASET_PREFIX = "hf://datasets/"
ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")
DATASET_CURE = "Check the name, or give local files"
OutputTest = Callable[[Path], bool] | None


class Entry(NamedTuple):
    """A file that a pattern leads to."""

    path: Path  # for a file on the Hub, relative to its repository
    size: int
    match: Path  # what the pattern matched: the file, or a folder above it


class Name(NamedTuple):
    """A file's or folder's name, as the words around the one that stands for its split."""

    split: Split | None
    before: tuple[str, ...]
    after: tuple[str, ...]
    home: Path  # the folder that the name stands in

    @property
    def rest(self) -> list[str]:
        """The other words, without numbers. A plain name, such as train-01.csv, has none."""
        return [word for word in self.before + self.after if not word.isdecimal()]

    @property
    def is_plain_train(self) -> bool:
        return self.split == "train" and not self.rest

    @property
    def ends_in_split(self) -> bool:
        return bool(self.split) and all(map(str.isdecimal, self.after))

    def is_kin_of(self, other: "Name") -> bool:
        """As dev_matched is of train, and dev of train_small, but not dev_de of train_en."""
        own, others = set(self.rest), set(other.rest)
        return self.before == other.before and (own <= others or others <= own)

    def goes_with(self, others: Iterable["Name"]) -> bool:
        """As test_gold and reviews_test go with reviews, and blood_test does not."""
        return any(set(self.before) <= {*other.before, *other.after} for other in others)


def unpacked_name(path: str | Path) -> str:
    path = Path(path)
    return path.stem if path.suffix.lower() in COMPRESSIONS else path.name


def suffix(path: str | Path) -> str:
    return Path(unpacked_name(path)).suffix.lower()


def find_split(
    pattern: str, suffixes: Sequence[str], wanted: Split = "train", is_own_output: OutputTest = None
) -> list[Path]:
    """The files of one split, or all files if they are of one split or none. Names the others.

    `suffixes` are those that the caller can read. `is_own_output` tells whether a file is the
    caller's own output, to be left out.
    """
    data = _data_at(pattern, suffixes, say, is_own_output)
    splits = _by_split(pattern, data)
    if not (taken := splits.get(wanted) if len(splits) > 1 else next(iter(splits.values()))):
        raise InputError(f"{pattern} has no {wanted} split; name the files or the folder to use")
    if others := set(data).difference(taken):
        say(f"{pattern}: taking {_names(taken)} as its {wanted} split, and not {_names(others)}")
    return _local_paths(pattern, taken)


def held_out_beside(pattern: str, suffixes: Sequence[str], split: Split) -> list[Path]:
    """The validation or test split that goes with a pattern's training data, if there is one. For
    a local file such as train.tsv, named outright or by a glob, it lies in that file's folder."""
    splits = _by_split(pattern, _data_at(pattern, suffixes))
    if "train" not in splits:
        return []
    if len(splits) > 1 or pattern.startswith(DATASET_PREFIX):
        return _local_paths(pattern, splits.get(split, []))
    train = {entry.path: _file_name(entry.path) for entry in splits["train"]}
    # One file of each name is enough to find the others by: a corpus may have thousands.
    kinds = {(n.home, n.before, *n.rest): path for path, n in train.items() if n.split == "train"}
    beside = {
        Entry(other, 0, other): name
        for path in kinds.values()
        for other in sorted(path.parent.glob("[!.]*"))
        if (name := _file_name(other)).split == split
        and name.is_kin_of(train[path])
        and (suffix(other), other.is_dir()) == (suffix(path), path.is_dir())
    }
    return _local_paths(pattern, _closest(beside, list(train.values())))


def without_tests(patterns: Sequence[str]) -> list[str]:
    """A shell expands `*.csv` to the files of all splits, and the test file must not train."""
    names = {x: _file_name(Path(x)) for x in patterns if os.path.isfile(x)}
    others = [name for name in names.values() if name.split != "test"]
    tests = [x for x, name in names.items() if name.split == "test" and name.goes_with(others)]
    if tests:
        say(f"not training on the test split, {', '.join(tests)}; to train on it, rename it")
    return [pattern for pattern in patterns if pattern not in tests]


def find_files(patterns: Sequence[str], suffixes: Sequence[str] = RAW_SUFFIXES) -> list[Path]:
    """The data files of all splits, each once."""
    found = (_local_paths(pattern, _data_at(pattern, suffixes, say)) for pattern in patterns)
    return each_file_once([path for paths in found for path in paths])


def each_file_once(paths: Sequence[Path]) -> list[Path]:
    """Without duplicates, and with each `save_to_disk` folder replaced by its Arrow files."""
    inside = (_listed(p / "state.json", "_data_files") if p.is_dir() else [p] for p in paths)
    return list({file.resolve(): file for files in inside for file in files}.values())


def without_validation(train_files: list[Path], valid_files: list[Path]) -> list[Path]:
    valid = {path.resolve() for path in valid_files}
    rest = [path for path in train_files if path.resolve() not in valid]
    if not rest:
        say("warning: --valid_data names the training files, so its loss says nothing of new text")
    elif len(rest) < len(train_files):
        say(f"leaving {len(train_files) - len(rest)} validation file(s) out of the training data")
    return rest or train_files


# ------------------------------ Which files are in which split


def _name(text: str, home: Path) -> Name:
    words = [FILLER.sub("", word.lower()) for word in WORD.findall(text)]
    words = [word for word in words if word]
    splits = [SPLIT_OF.get(word) for word in words]
    # A name with two splits, such as train_dev, is of neither, unless it may hold test rows.
    found = {"test"} if "test" in splits else set(splits) - {None}
    if len(found) != 1:
        return Name(None, tuple(words), (), home)
    at = splits.index(found.pop())  # type: ignore[arg-type]
    return Name(splits[at], tuple(words[:at]), tuple(words[at + 1 :]), home)


def _file_name(path: Path, first_words: Sequence[str] = ()) -> Name:
    """Markdown files are prose, so a training.md or an eval.md is no split."""
    stem = Path(unpacked_name(path)).stem * (suffix(path) != ".md")
    first = next(filter(stem.startswith, first_words), "")
    return _name(f"{first} {stem.removeprefix(first)}", path.parent)


def _split_names(data: Sequence[Entry]) -> dict[Entry, Name]:
    """The name that gives each file its split: the file's own, or a folder's. Where folders name
    several splits they come first, so that train/test-drive.txt is training data."""
    top = Path(os.path.commonpath([entry.path.parent for entry in data]))

    @cache
    def outermost(folder: Path) -> Name | None:
        if folder == top:
            return None
        name = _name(folder.name, folder.parent)
        is_split = name.ends_in_split or (name.split and not name.before)
        return outermost(folder.parent) or (name if is_split else None)

    folders = {entry: name for entry in data if (name := outermost(entry.path.parent))}
    # In engtrain.bio and engtest.bio, only the pair shows where the words part.
    stems = {Path(unpacked_name(entry.path)).stem for entry in data}
    glued = [x[:-5] for x in stems if re.search("[a-z]train$", x) and f"{x[:-5]}test" in stems]
    files = {entry: name for entry in data if (name := _file_name(entry.path, glued)).split}
    several = len({name.split for name in folders.values()}) > 1
    return files | folders if several else folders | files


def _by_split(pattern: str, data: list[Entry]) -> dict[Split | None, list[Entry]]:
    """Beside a training split, files of no split are left out. Without one, they train."""
    names = _split_names(data)
    unsplit = [entry for entry in data if entry not in names]
    train = [name for name in names.values() if name.split == "train"]
    held = [name for name in names.values() if name.split != "train"]
    # With more plain text outside the splits than in them, last-train.txt is only a title.
    is_prose = all(suffix(entry.path) in TEXT_SUFFIXES for entry in names)
    is_collection = is_prose and _total_size(unsplit) > _total_size(names)
    has_train = (train and held) or any(name.is_plain_train for name in train)
    if unsplit and (is_collection or not has_train):
        others = [_file_name(entry.path) for entry in unsplit] + train
        strangers = {e for e, n in names.items() if n.split != "train" and not n.goes_with(others)}
        if strangers and not is_prose:
            raise InputError(
                f"{pattern}: {_names(strangers)} may be held out, or only named so. Give the files "
                "to train on one by one, and any others as --valid_data"
            )
        titles = strangers | {e for e, name in names.items() if is_prose and not name.ends_in_split}
        rest = unsplit + [e for e, name in names.items() if e in titles or name.split == "train"]
        names |= dict.fromkeys(rest, Name("train", (), (), Path()))
        _refuse_whole_sets(pattern, unsplit, [e for e, n in names.items() if n.split != "train"])
    else:
        # Where there are several splits, other folders and the Hub's numbered parts are set apart.
        homes = {entry.path.parent for entry in names}
        beside = [e for e in unsplit if e.path.parent in homes and "-of-" not in e.path.name]
        if _total_size(lost := beside if held else unsplit) > _total_size(names):
            raise InputError(
                f"{pattern}: most of its bytes are in {_names(lost)}, of no split, beside "
                f"{_names(names)}. Name the files or the folders to use, one by one"
            )
        # A folder with several splits is a whole data set. Those below it, such as GLUE's
        # original/, hold its sources. So does msr_train.txt beside train.tsv.
        whole = {name.home for name in train} & {name.home for name in held}
        names = {e: n for e, n in names.items() if whole.isdisjoint(n.home.parents)}
        if formats := {suffix(e.path) for e, n in names.items() if n.is_plain_train}:
            names = {e: n for e, n in names.items() if not n.rest or suffix(e.path) in formats}
    splits: dict[Split | None, dict[Entry, Name]] = {}
    for entry in filter(names.get, data):
        splits.setdefault(names[entry].split, {})[entry] = names[entry]
    train = list(splits.get("train", {}).values())
    return {s: list(own) if s == "train" else _closest(own, train) for s, own in splits.items()}


def _closest(held_out: dict[Entry, Name], train: Sequence[Name]) -> list[Entry]:
    """The files that are named like the training files, or all if none is. So dev.tsv goes with
    train.tsv and dev_ids.tsv does not, and of several folds dev_2.csv goes with train_2.csv."""
    rests = {tuple(name.rest) for name in train}
    alike = [entry for entry, name in held_out.items() if tuple(name.rest) in rests]
    same = [entry for entry in alike if len(train) == 1 and held_out[entry].after == train[0].after]
    return same or alike or list(held_out)


def _refuse_whole_sets(pattern: str, train: Sequence[Entry], held_out: Sequence[Entry]) -> None:
    """An all.jsonl beside a dev.jsonl probably holds the rows of dev.jsonl too."""
    wholes = [e for e in train if WHOLE_SET_WORDS.intersection(_file_name(e.path).rest)]
    if wholes and held_out and 2 * _total_size(wholes) > _total_size(train):
        raise InputError(
            f"{pattern}: {_names(wholes)} may hold the rows of {_names(held_out)} too. If so, give "
            "it alone, and some of its rows are held out. If not, put `train` in its name"
        )


def _refuse_copies(pattern: str, entries: Sequence[Entry]) -> None:
    """Two files may hold the same rows if one is the other compressed, or if they are one split's
    in two formats. Nor is it clear what a train_small.csv is beside a train.csv."""
    names = {entry: _file_name(entry.path) for entry in entries}
    plain = {(n.split, n.home): e for e, n in names.items() if n.split and not n.rest}
    seen: dict[object, Entry] = {}
    for entry, name in names.items():
        # A browser saves a second train.csv as `train (1).csv`.
        original = re.sub(r" \(\d\)(?=\.)| copy(?=\.)", "", unpacked_name(entry.path))
        unpacked = entry.path.with_name(original if name.split else unpacked_name(entry.path))
        twin = seen.setdefault(unpacked.stem if name.split else unpacked, entry)
        if name.split and name.rest:
            twin = plain.get((name.split, name.home), twin)
        if twin.path.name != entry.path.name:
            raise InputError(
                f"{pattern}: {_names([twin])} and {_names([entry])} may hold the same rows. Move "
                "one away, or name the files to use, one by one"
            )


# ------------------------------ Which files are data


def _data_at(
    pattern: str,
    suffixes: Sequence[str],
    report: Callable[[str], None] = lambda _: None,
    is_own_output: OutputTest = None,
) -> list[Entry]:
    """The data files among all that a pattern matches. A file named outright always counts."""
    root = Path(pattern).expanduser()
    if pattern.startswith(DATASET_PREFIX):
        entries = _dataset_entries(pattern, suffix(pattern) in (".bin", *suffixes, *DATA_SUFFIXES))
        if len(entries) == 1 and pattern.endswith(f"/{entries[0].path}"):
            return entries
    elif (os.path.exists(root) and not root.is_dir()) or is_saved_split(root):
        return [Entry(root, 0, root)]
    elif saved := _saved_splits(root):
        return [Entry(folder, 0, folder) for folder in saved]
    else:
        entries = _local_entries(pattern, report, is_own_output)

    usable = list({entry.path: entry for entry in entries if not _is_incidental(entry)}.values())
    data = _readable(usable, suffixes)
    if passed := set(usable).difference(data):
        taken = sum(e.size * (SHARD_WEIGHT if suffix(e.path) == ".bin" else 1) for e in data)
        if _total_size(passed) > taken and not _has_plain_train(data):
            raise _mostly_passed_over(pattern, data, passed)
        report(f"{pattern}: passing over {len(passed):,} other file(s): {_names(passed)}")
    if not data:
        cure = "; * stays in one folder, and **/ crosses any number" * ("*" in pattern)
        raise InputError(f"no data files at {pattern}; check the path{cure}")
    folders = {folder for home in {e.path.parent for e in data} for folder in (home, *home.parents)}
    for folder in sorted(folders):  # Dolma keeps its taggers' scores beside the text
        if folder.name == "documents" and folder.with_name("attributes") in folders:
            own = os.path.join(pattern, os.path.relpath(folder, data[0].match))
            raise InputError(f"{pattern}: its attributes/ hold no text; give {shlex.quote(own)}")
    return data


def _readable(entries: list[Entry], suffixes: Sequence[str]) -> list[Entry]:
    """The files of any kind of data that a glob matched one by one. Of each folder's files: the
    shards if there are any, or else those with the caller's `suffixes`, or else any other data."""
    matches: dict[Path, list[Entry]] = {}
    for entry in entries:
        matches.setdefault(entry.match, []).append(entry)
    data = []
    for own in matches.values():
        shards, usual, other = (
            [entry for entry in own if suffix(entry.path) in kinds]
            for kinds in ([".bin"], suffixes, DATA_SUFFIXES)
        )
        is_other = _has_plain_train(other) and not _has_plain_train(usual)
        data += shards or (other if is_other else usual or other)
    return data


def _has_plain_train(entries: Iterable[Entry]) -> bool:
    return any(_file_name(entry.path).is_plain_train for entry in entries)


def _is_incidental(entry: Entry) -> bool:
    """Whether a file is hidden, or is a README, a licence, a tokenizer or the like."""
    below = entry.path.parts[len(entry.match.parts) :]
    return bool(NOT_DATA.fullmatch(entry.path.name)) or any(part[0] == "." for part in below)


def _mostly_passed_over(pattern: str, data: list[Entry], lost: set[Entry]) -> InputError:
    def glob_for(entry: Entry) -> str:
        ending = entry.path.name[len(Path(unpacked_name(entry.path)).stem) :]
        return shlex.quote(f"{pattern.rstrip('/')}/**/*{ending}")

    cure = f"Name the files one by one, or unpack or convert them to {', '.join(DATA_SUFFIXES)}"
    if suffix((largest := max(lost, key=lambda entry: entry.size)).path) in DATA_SUFFIXES:
        cure = f"To read them, give {glob_for(largest)}"
    if data:
        how = "name only those" if data[0].path == data[0].match else f"give {glob_for(data[0])}"
        cure += f". To read {_names(data)} alone, {how}"
    return InputError(f"{pattern}: most of its bytes go unread, in {_names(lost)}. {cure}")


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
    elif not path.exists() and suffix(path) in (".bin", *DATA_SUFFIXES) and path.name[0] != ".":
        raise InputError(f"{path} is a link to nothing; restore its file, or remove the link")
    else:
        report(f"warning: passing over {path}, which cannot be read or links to a folder above it")


def _local_paths(pattern: str, entries: Sequence[Entry]) -> list[Path]:
    """The entries' paths without duplicates. Files on the Hub are downloaded."""
    _refuse_copies(pattern, entries)
    paths = [entry.path for entry in entries]
    if pattern.startswith(DATASET_PREFIX):
        paths = [download_from_dataset(pattern, path.as_posix()) for path in paths]
    return list({path.resolve(): path for path in paths}.values())


def _total_size(entries: Iterable[Entry]) -> int:
    return sum(entry.size for entry in entries)


def _names(entries: Collection[Entry]) -> str:
    """For a message: the three largest files, named from what the pattern matched."""
    largest = sorted(entries, key=lambda entry: (-entry.size, entry.path))[:3]
    names = [
        e.path.name if e.path == e.match else str(e.path.relative_to(e.match)) for e in largest
    ]
    return ", ".join(names) + f" and {len(entries) - 3:,} more" * (len(entries) > 3)


# ------------------------------ Folders of `save_to_disk`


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


# ------------------------------ Data sets on the Hub


def parse_address(address: str) -> tuple[str, str, str]:
    """The repository, revision and path of `hf://datasets/owner/name[@revision][/path]`."""
    if not (parts := ADDRESS.fullmatch(address.removeprefix(DATASET_PREFIX))):
        raise InputError(f"{address} is not of the form {DATASET_PREFIX}owner/name[@revision]/path")
    revision = unquote(parts[2] or "main").replace("~parquet", "refs/convert/parquet")
    return parts[1], revision, (parts[3] or "").strip("/")


def download_from_dataset(address: str, name: str) -> Path:
    repo, revision, _ = parse_address(address)
    return hub.download(repo, name, DATASET_CURE, "dataset", revision)


def _dataset_entries(address: str, is_file: bool) -> list[Entry]:
    """`is_file` says that the address ends in a data file's suffix, so that no listing is needed
    unless it is a glob."""
    repo, revision, pattern = parse_address(address)
    wanted = Path(pattern).parts
    folder = "/".join(takewhile(lambda part: not set(part) & set("*?["), wanted))
    if is_file and pattern and folder == pattern:
        return [Entry(Path(pattern), 0, Path(pattern))]
    return [
        Entry(Path(name), size, Path(*name.split("/")[:length]))
        for name, size in sorted(list_dataset(repo, revision, folder).items())
        if (length := _matched_length(wanted, name.split("/"))) is not None
    ]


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


def list_dataset(repo: str, revision: str, folder: str) -> dict[str, int]:
    """File sizes by name, for at least the files under a folder. Offline, a listing that was saved
    earlier stands in. The cached files alone cannot, since they may be only part of the data."""
    import huggingface_hub as client
    from huggingface_hub import constants, errors

    home = Path(constants.HF_ASSETS_CACHE, "lmsprint", quote(f"{repo}@{revision}", safe=""))
    folders = ("/".join(above.parts) for above in (Path(folder), *Path(folder).parents))
    listings = [home / f"files-{quote(name, safe='')}.json" for name in folders]
    where: Any = {"revision": revision, "repo_type": "dataset"}
    cure = f"{DATASET_CURE}. Offline, an address works once lmsprint has read it online"
    with hub.explain_errors(f"list {DATASET_PREFIX}{repo}/{folder}", cure):
        try:
            tree = client.HfApi().list_repo_tree(repo, folder or None, recursive=True, **where)
            sizes = {item.path: item.size for item in tree if hasattr(item, "size")}
        except errors.EntryNotFoundError:
            return {}
        except Exception as error:
            if hub.http_status(error) != 404:
                for saved in filter(Path.exists, listings):
                    return json.loads(saved.read_text())
                with suppress(Exception):  # newer clients keep a listing with a download
                    return {f.path: f.size for f in client.get_cached_repo_tree(repo, **where)}
            raise
    with suppress(OSError):  # a shared cache may be read-only
        home.mkdir(parents=True, exist_ok=True)
        (partial := listings[0].with_suffix(f".{os.getpid()}")).write_text(json.dumps(sizes))
        partial.replace(listings[0])
    return sizes
