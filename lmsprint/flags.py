"""The command line. A flag is a dataclass field, and its help is the comment beside it."""

import difflib
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, TypeVar

from lmsprint.errors import InputError, say
from lmsprint.files import read_json

Flags = TypeVar("Flags")
Number = TypeVar("Number")
Signed = NewType("Signed", float)  # a flag of any other number cannot be negative
# Limits that `build` checks, as in `depth: Positive[int | None]`.
Positive = Annotated[Number, (lambda x: x > 0, "must be greater than 0")]
Fraction = Annotated[Number, (lambda x: x <= 1, "is a fraction from 0 to 1")]
BelowOne = Annotated[Number, (lambda x: x < 1, "must be less than 1")]
# The most that a flag of these names takes, in any command. Each is far above real use.
LIMITS = {
    name: most
    for most, names in {
        2**10: "num_layers encoder_layers depth num_experts num_attention_heads workers neighbours "
        "muon_iterations mlp_ratio",
        2**16: "model_dim head_size size_per_head lora_rank sentinel_tokens vocab_extra_ids "
        "epochs min_epochs minutes widths",
        2**20: "intermediate_dim row_length max_length valid_length max_new_tokens crop_length "
        "max_answer_length learned_positions num_labels global_batch_size",
        2**22: "num_steps train_bpe",
        2**26: "batch_size batch_size_start max_batch_size check_tokens",
        2**30: "local_window global_window window_start",
    }.items()
    for name in names.split()
}
Values = Mapping[str, Any]  # by flag name
Spelled = list[tuple[str, list[str]]]  # flags as they were written, each with its words
HELP = {"--help", "-h"}
BOOLEANS = {"true": True, "false": False}
OFF = r"false|none|0|0\.0"


@dataclass(frozen=True)
class Original:
    """How a script takes the flags of a project that it replaces: see lmsprint/originals/."""

    name: str
    aliases: Mapping[str, str]  # its name for a flag: ours
    refused: Mapping[str, str] = field(default_factory=dict)  # a flag: why it has no meaning here
    # A reason: the flags, between spaces, that are reported as having no effect for that reason.
    # One written `name=regex` could change the result: it is refused unless it matches or is off.
    ignored: Mapping[str, str] = field(default_factory=dict)
    flags: type | None = None  # a dataclass of the flags that only `translate` reads
    # From the flags that the user gave and all values so far, the values that follow for ours.
    translate: Callable[[Values, Values], dict[str, Any]] = lambda given, values: {}
    # From each flag's words, the flags and words by which it means "not set".
    unset: Callable[[Values], Spelled] = lambda spelled: []


@dataclass(frozen=True)
class Command:
    """Everything that a script accepts."""

    about: str
    groups: Mapping[str, type]  # `--train.seed` and `--seed` are the same flag
    aliases: Mapping[str, str] = field(default_factory=dict)  # another name for a flag: ours
    originals: Sequence[Original] = ()
    common: str = ""  # the flags, between spaces, with which --help opens
    other_groups: Sequence[str] = ()  # an original's, under which any flag may stand
    positional: str | None = None  # the list flag that takes bare words; else one is a config file

    @cached_property
    def classes(self) -> dict[str, type]:
        theirs = {x.name.lower().partition("-")[0]: x.flags for x in self.originals if x.flags}
        return {**self.groups, **theirs}

    @cached_property
    def all_aliases(self) -> dict[str, str]:
        return {**self.aliases, **{k: v for x in self.originals for k, v in x.aliases.items()}}

    @cached_property
    def refused(self) -> dict[str, str]:
        return {name: why for x in self.originals for name, why in x.refused.items()}

    @cached_property
    def known(self) -> dict[str, tuple[str, Any]]:
        """Each flag's group and type."""
        return {
            name: (group, kind)
            for group, cls in self.classes.items()
            for name, kind in typing.get_type_hints(cls).items()
            if kind is not KW_ONLY and name not in self.refused
        }

    @cached_property
    def ignored(self) -> dict[str, tuple[str, str]]:
        """Each ignored flag's reason, and a regex of the values with which it is harmless."""
        return {
            name: (reason, f"{OFF}|{harmless or '.*'}")
            for original in self.originals
            for reason, entries in original.ignored.items()
            for name, _, harmless in (entry.partition("=") for entry in entries.split())
            if not (name in self.known or name in self.all_aliases or name in self.refused)
        }

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """The values that the user gave, by flag name. Flags override a config file."""
        path, in_file, typed = self._split(words)
        unset = [flag for x in self.originals for flag in x.unset(dict(in_file + typed))]
        in_file, typed = ([x for x in flags if x not in unset] for flags in (in_file, typed))
        return self._resolve(in_file, f"{path}: ") | self._resolve(typed, "")

    def glance(self, words: Sequence[str]) -> dict[str, list[str]]:
        """Each flag's words, unchecked: enough to tell which command they are meant for."""
        _, in_file, typed = self._split(words)
        return {name.replace("-", "_").rpartition(".")[2]: value for name, value in in_file + typed}

    def translate(self, given: Values, values: dict[str, Any]) -> dict[str, Any]:
        """`values`, overridden by what follows from the originals' flags among those `given`."""
        for original in self.originals:
            values = values | original.translate(given, values)
        return values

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

    def _without_ignored(self, flags: Spelled, where: str) -> Spelled:
        """Reports the ignored flags, and refuses one whose value would change the result."""
        rest, passed = [], dict[str, list[str]]()
        for spelling, words in flags:
            name = spelling.replace("-", "_").partition(".")[0]  # a config file's nested settings
            value = " ".join(words).lower()
            if name not in self.ignored:  # Trainer's `--no_x` is `--x false`
                name, value = name.removeprefix("no_"), "false"
            if name not in self.ignored:
                rest.append((spelling, words))
                continue
            reason, harmless = self.ignored[name]
            if not re.fullmatch(harmless, value, re.DOTALL):
                raise InputError(f"{where}--{spelling} is not supported: {reason}")
            passed.setdefault(reason, []).append(f"--{spelling}")
        for reason, names in passed.items():
            say(f"{', '.join(names)} {'have' if names[1:] else 'has'} no effect here: {reason}")
        return rest

    def _resolve(self, flags: Spelled, where: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        spelled: dict[str, str] = {}
        for spelling, words in self._without_ignored(flags, where):
            group, _, short = spelling.replace("-", "_").rpartition(".")
            name = self.all_aliases.get(short, short)
            if name in self.refused:
                raise InputError(f"{where}--{spelling} has no meaning here: {self.refused[name]}")
            if name not in self.known:
                near = difflib.get_close_matches(short, [*self.known, *self.all_aliases], n=1)
                cure = f"did you mean --{near[0]}?" if near else "see --help"
                raise InputError(f"{where}unknown flag --{spelling}; {cure}")
            home, kind = self.known[name]
            homes = self.classes if short in self.all_aliases else [home]
            if group not in ("", *homes, *self.other_groups):
                raise InputError(f"{where}unknown flag --{spelling}; did you mean --{home}.{name}?")
            value = _convert(words, kind, f"{where}--{spelling}")
            _require_within_limit(name, value)
            if spelled.setdefault(name, short) != short and values[name] != value:
                raise InputError(f"{where}--{spelled[name]} and --{short} conflict; give only one")
            values[name] = value
        return values

    def exit_if_help(self, words: Sequence[str], defaults: Values | None = None) -> None:
        if HELP & set(words):
            from lmsprint.help import help_text  # a run does not load it

            values = {
                name: (defaults or {}).get(name, getattr(self.classes[group], name))
                for name, (group, _) in self.known.items()
            }
            print(help_text(self, {name: _show(value) for name, value in values.items()}))
            sys.exit(0)


def build(cls: type[Flags], values: Values) -> Flags:
    """The dataclass `cls` from those of `values` that are its fields."""
    kinds = typing.get_type_hints(cls, include_extras=True)
    own = {name: value for name, value in values.items() if name in kinds}
    for name, value in own.items():
        _require_within_limit(name, value)
        for holds, rule in getattr(kinds[name], "__metadata__", ()):
            if value is not None and not holds(value):
                raise InputError(f"--{name} {rule}, not {value}")
    try:
        return cls(**own)
    except ValueError as error:
        raise InputError(str(error)) from None


def _require_within_limit(name: str, value: Any) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if name in LIMITS and isinstance(number, int | float) and number > LIMITS[name]:
            raise InputError(f"--{name} is {number:,.0f}, past the limit of {LIMITS[name]:,}")


def refuse_together(given: Values, name: str, *others: str) -> None:
    for other in others:
        if given.get(name) is not None and given.get(other) is not None:
            raise InputError(f"--{name} and --{other} conflict; give only one")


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
