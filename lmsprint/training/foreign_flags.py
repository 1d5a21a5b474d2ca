"""A command that also knows those flags of an original's which it does not honour."""

import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.flags import Command, Spelled

OFF = r"false|none|0|0\.0"


@dataclass(frozen=True)
class ForeignCommand(Command):
    """Each table maps a reason to names, between spaces. The command's own flags go first.

    An unsupported flag is let through where it is off, or has a value that `name=regex` matches.
    """

    idle: Mapping[str, str] = field(default_factory=dict)  # they leave the result as it is
    unsupported: Mapping[str, str] = field(default_factory=dict)  # they would change it

    def _resolve(self, flags: Spelled, where: str) -> dict[str, Any]:
        own = {name for group in self.groups.values() for name in typing.get_type_hints(group)}
        own |= {*self.aliases, *self.refused}
        known = {
            name: (reason, "(?s).*" if table is self.idle else f"{OFF}|{harmless or OFF}")
            for table in (self.idle, self.unsupported)
            for reason, entries in table.items()
            for name, _, harmless in (entry.partition("=") for entry in entries.split())
            if name not in own
        }
        rest, passed = [], dict[str, list[str]]()
        for spelling, words in flags:
            name = spelling.replace("-", "_").partition(".")[0]  # a config file's nested settings
            if name not in known and name.removeprefix("no_") in known:  # as Trainer says false
                name, words = name.removeprefix("no_"), ["false"]
            if name not in known:
                rest.append((spelling, words))
                continue
            reason, harmless = known[name]
            if not re.fullmatch(harmless, " ".join(words).lower()):
                raise InputError(f"{where}--{spelling} is not supported: {reason}")
            passed.setdefault(reason, []).append(f"--{spelling}")
        for reason, names in passed.items():
            say(f"{', '.join(names)} {'have' if names[1:] else 'has'} no effect here: {reason}")
        return super()._resolve(rest, where)
