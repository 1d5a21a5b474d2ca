"""The command line. A flag is a dataclass field, and its help is the comment beside it."""

import ast
import dataclasses
import difflib
import inspect
import io
import math
import re
import sys
import textwrap
import tokenize
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NewType, TypeVar

from lmsprint.errors import InputError, say
from lmsprint.files import read_json

Flags = TypeVar("Flags")
Signed = NewType("Signed", float)  # a flag of any other number cannot be negative
Spelled = list[tuple[str, list[str]]]  # flags as they were written, each with its words
HELP = {"--help", "-h"}
BOOLEANS = {"true": True, "false": False}
OFF = r"false|none|0|0\.0"
FOR_TOOLS = re.compile(r"# *(noqa|type:|fmt:)[^#]*")  # comments that are no help


@dataclass(frozen=True)
class Command:
    """Everything that a script accepts."""

    about: str
    groups: Mapping[str, type]  # `--train.seed` and `--seed` are the same flag
    aliases: Mapping[str, str] = field(default_factory=dict)  # an original's name: ours
    refused: Mapping[str, str] = field(default_factory=dict)  # a name: why it has no meaning here
    other_groups: Sequence[str] = ()  # an original's, under which any flag may stand
    blanks: Spelled = field(default_factory=list)  # by which an original means that none is given
    positional: str | None = None  # the list flag that takes bare words; else one is a config file
    # An original's flags that we do not honour, as names between spaces under each reason.
    idle: Mapping[str, str] = field(default_factory=dict)  # they leave the result as it is
    # These would change it, and pass only where they are off, or as `name=regex` allows.
    unsupported: Mapping[str, str] = field(default_factory=dict)

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """The values that the user gave, by flag name. Flags override a config file."""
        path, in_file, typed = self._split(words)
        return self._resolve(in_file, f"{path}: ") | self._resolve(typed, "")

    def glance(self, words: Sequence[str]) -> dict[str, list[str]]:
        """Each flag's words, unchecked: enough to tell which command they are meant for."""
        _, in_file, typed = self._split(words)
        return {name.replace("-", "_").rpartition(".")[2]: value for name, value in in_file + typed}

    def _split(self, words: Sequence[str]) -> tuple[str, Spelled, Spelled]:
        """A config file, its flags, and those of the command line."""
        bare: list[str] = []
        flags: Spelled = []
        for word in (word for word in words if word not in HELP):
            if word.startswith("--"):
                name, has_value, value = word[2:].partition("=")
                flags.append((name, [value] if has_value else []))
            else:
                (flags[-1][1] if flags else bare).append(word)
        if self.positional and bare:
            flags, bare = [(self.positional, bare), *flags], []
        files = bare + [path for name, paths in flags if name == "config" for path in paths or [""]]
        if len(files) > 1:
            raise InputError(f"expected one config file at most, then flags; got {' '.join(files)}")
        typed = [flag for flag in flags if flag[0] != "config"]
        return (files[0], _read_config(files[0]), typed) if files else ("", [], typed)

    def _honoured(self, flags: Spelled, own: set[str], where: str) -> Spelled:
        """Without the idle and unsupported ones, which are reported or refused."""
        foreign = {
            name: (reason, "(?s).*" if table is self.idle else f"{OFF}|{harmless or OFF}")
            for table in (self.idle, self.unsupported)
            for reason, entries in table.items()
            for name, _, harmless in (entry.partition("=") for entry in entries.split())
            if name not in own
        }
        rest, passed = [], dict[str, list[str]]()
        for spelling, words in (flag for flag in flags if flag not in self.blanks):
            name = spelling.replace("-", "_").partition(".")[0]  # a config file's nested settings
            if name not in foreign and name.removeprefix("no_") in foreign:  # as Trainer says false
                name, words = name.removeprefix("no_"), ["false"]
            if name not in foreign:
                rest.append((spelling, words))
                continue
            reason, harmless = foreign[name]
            if not re.fullmatch(harmless, " ".join(words).lower()):
                raise InputError(f"{where}--{spelling} is not supported: {reason}")
            passed.setdefault(reason, []).append(f"--{spelling}")
        for reason, names in passed.items():
            say(f"{', '.join(names)} {'have' if names[1:] else 'has'} no effect here: {reason}")
        return rest

    def _resolve(self, flags: Spelled, where: str) -> dict[str, Any]:
        known = {
            name: (group, kind)
            for group, cls in self.groups.items()
            for name, kind in typing.get_type_hints(cls).items()
            if name not in self.refused
        }
        values: dict[str, Any] = {}
        spelled: dict[str, str] = {}
        for spelling, words in self._honoured(flags, {*known, *self.aliases, *self.refused}, where):
            group, _, short = spelling.replace("-", "_").rpartition(".")
            name = self.aliases.get(short, short)
            if name in self.refused:
                raise InputError(f"{where}--{spelling} has no meaning here: {self.refused[name]}")
            if name not in known:
                near = difflib.get_close_matches(short, [*known, *self.aliases], n=1)
                cure = f"did you mean --{near[0]}?" if near else "see --help"
                raise InputError(f"{where}unknown flag --{spelling}; {cure}")
            home, kind = known[name]
            if group not in ("", home, *self.other_groups) and not (
                short in self.aliases and group in self.groups
            ):
                raise InputError(f"{where}unknown flag --{spelling}; did you mean --{home}.{name}?")
            value = _convert(words, kind, f"{where}--{spelling}")
            if spelled.setdefault(name, short) != short and values[name] != value:
                raise InputError(f"{where}--{spelled[name]} and --{short} conflict; give only one")
            values[name] = value
        return values

    def exit_if_help(self, words: Sequence[str], defaults: Mapping[str, Any] | None = None) -> None:
        if not HELP & set(words):
            return
        print(self.about.strip())
        for group, cls in self.groups.items():
            print(f"\n{group} flags, with their defaults:")
            helps = comments(cls)
            for flag in dataclasses.fields(cls):
                if flag.name not in self.refused:
                    default = _show((defaults or {}).get(flag.name, flag.default))
                    print(f"  {f'--{flag.name} {default}':38} {helps[flag.name]}")
        if self.aliases:
            print("\nother names:")
            print("\n".join(f"  --{old:36} --{new}" for old, new in self.aliases.items()))
        sys.exit(0)


def comments(cls: type) -> dict[str, str]:
    """Each flag's help. One that a subclass declares again with no comment keeps its base's."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__[:-1]):
        found |= _field_comments(inspect.getsource(base))
    return {flag.name: found.get(flag.name, "") for flag in dataclasses.fields(cls)}


def _field_comments(source: str) -> dict[str, str]:
    """Of one class: the comments on any of a field's lines, or else those just above it."""
    source = textwrap.dedent(source)
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    said = {x.start[0]: FOR_TOOLS.sub("", x.string) for x in tokens if x.type == tokenize.COMMENT}
    (cls,) = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    found, end = {}, cls.lineno
    for node in cls.body:
        above = range(end + 1, node.lineno)
        end = node.end_lineno or node.lineno
        for lines in (above, range(node.lineno, end + 1)):
            text = " ".join(said[line][1:].strip() for line in lines if said.get(line))
            if text and isinstance(node, ast.AnnAssign):
                found[ast.unparse(node.target)] = text
    return found


def report_idle(cls: type, given: Mapping[str, Any]) -> None:
    """`cls` holds an original's flags that have no effect here. Their comments say why."""
    for name, reason in comments(cls).items():
        if name in given:
            say(f"--{name} has no effect here: {reason}")


def build(cls: type[Flags], values: Mapping[str, Any]) -> Flags:
    """The dataclass `cls` from those of `values` that are its fields."""
    names = typing.get_type_hints(cls)
    try:
        return cls(**{name: value for name, value in values.items() if name in names})
    except ValueError as error:
        raise InputError(str(error)) from None


def refuse_together(given: Mapping[str, Any], name: str, *others: str) -> None:
    for other in others:
        if given.get(name) is not None and given.get(other) is not None:
            raise InputError(f"--{name} and --{other} conflict; give only one")


def require_positive(flags: object, *names: str) -> None:
    for name in names:
        if getattr(flags, name) == 0:  # negative numbers do not get past parsing
            raise InputError(f"--{name} must be greater than 0")


def require_fraction(flags: object, *names: str) -> None:
    for name in names:
        if (value := getattr(flags, name) or 0) > 1:
            raise InputError(f"--{name} is a fraction from 0 to 1, not {value}")


def _show(value: Any) -> str:
    if value is None or value == ():
        return "none"
    if isinstance(value, tuple):
        return " ".join(map(_show, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _convert(words: list[str], kind: Any, flag: str) -> Any:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):  # only `X | None`
        if [word.lower() for word in words] == ["none"]:
            return None
        kind = typing.get_args(kind)[0]
    if kind is bool and not words:
        return True
    if not words or "" in words:
        raise InputError(f"{flag} needs a value")
    if typing.get_origin(kind) is tuple:
        return tuple(_convert([word], typing.get_args(kind)[0], flag) for word in words)
    if len(words) > 1:
        raise InputError(f"{flag} takes one value, not {len(words)}: {' '.join(words)}")
    word = words[0]
    if kind is bool or typing.get_origin(kind) is Literal:
        choices = BOOLEANS if kind is bool else {choice: choice for choice in typing.get_args(kind)}
        if word.lower() not in choices:
            raise InputError(f"{flag} takes one of {', '.join(choices)}; not {word!r}")
        return choices[word.lower()]
    if kind is str:
        return word
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if kind is Signed:
        if not math.isfinite(number):
            raise InputError(f"{flag} takes a number, not {word!r}")
        return number
    if not 0 <= number < 2**53 or (kind is int and not number.is_integer()):
        wanted = "a whole number" if kind is int else "a number"
        raise InputError(f"{flag} takes {wanted} that is 0 or more, not {word!r}")
    return kind(number)


def _read_config(path: str) -> Spelled:
    """A JSON object as flags. Groups may be nested objects or dotted names."""
    try:
        config = read_json(Path(path))
    except OSError as error:
        raise InputError(
            f"cannot read the config file {path!r}: {error.strerror}. Flags are written --name "
            "value"
        ) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f'{path} must hold one JSON object, such as {{"num_steps": 500}}')
    flat: dict[str, Any] = {}
    for name, value in config.items():
        is_group = isinstance(value, dict)
        flat |= {f"{name}.{k}": v for k, v in value.items()} if is_group else {name: value}
    return [
        (name, [_show(item) for item in (value if isinstance(value, list) else [value])])
        for name, value in flat.items()
    ]
