"""A model's chat template, run as transformers runs it. Only it can write a special token."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError
from lmsprint.text.fields import without_surrogates

Record = Mapping[str, Any]
TOKEN = "\ud800"  # which no text can hold. With an id and `;`, it is the template's special token
SPECIAL = rf"{TOKEN}\d+;"
# With a number, it stands before a special token that a message spells, and before itself.
# Digits pass through any escaping and any change of case.
SHIELD = "90217364558102736455"


class TemplateRefusal(InputError):
    """The template does not take this conversation."""


def refuse(message: str) -> NoReturn:
    raise TemplateRefusal(f"the chat template refuses it: {message}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Template:
    def __init__(self, tokenizer: DecoderTokenizer, now: datetime):
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= dict(raise_exception=refuse, strftime_now=now.strftime)
        environment.globals |= dict(tools=None, documents=None)
        environment.globals |= {f"{role}_token": text for role, text in tokenizer.special.items()}
        # transformers' own tag, which changes no text.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", tokenizer.template or "")
        try:
            self.compiled = environment.from_string(source.replace("endgeneration", "endif"))
        except TemplateError as error:
            raise InputError(
                f"the chat template of {tokenizer.name} is damaged ({error})"
            ) from None
        ids = {token.content: i for i, token in tokenizer.control_tokens().items()}
        self.written = {spelling: f"{TOKEN}{i};" for spelling, i in ids.items()}
        self.shields = {text: f"{SHIELD}{i:07}" for i, text in enumerate([SHIELD, *ids])}
        spelled = "|".join(map(re.escape, sorted(self.shields, key=len, reverse=True)))
        self.spelled = re.compile(spelled)
        self.rendered = re.compile(rf"{SHIELD}(\d{{7}})({spelled})?|{spelled}")

    def shielded(self, value: Any) -> Any:
        """Plain data, in whose every string a special token will stay text."""
        if isinstance(value, Mapping):
            return {self.shielded(key): self.shielded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shielded(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        text = without_surrogates(str(value))
        return self.spelled.sub(lambda found: self.shields[found[0]] + found[0], text)

    def _settled(self, found: re.Match[str]) -> str:
        spelling = (found[2] or "") if found[1] else found[0]
        is_text = found[1] and self.shields.get(spelling) == SHIELD + found[1]
        return spelling if is_text else self.written.get(spelling, spelling)

    def render(self, messages: Sequence[Record], variables: Record, reply: bool = False) -> str:
        """Of shielded data. With `reply`, the text ends where the model would start to write."""
        try:
            text = self.compiled.render(variables, messages=messages, add_generation_prompt=reply)
        except TemplateRefusal:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            refuse(f"{type(error).__name__}: {error}")
        return self.rendered.sub(self._settled, text)

    def attempt(self, messages: Sequence[Record], variables: Record) -> str | None:
        """None if the template refuses."""
        try:
            return self.render(messages, variables)
        except TemplateRefusal:
            return None
