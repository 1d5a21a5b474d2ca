"""Conversations to ids, through a chat template. Only the template can write a special token."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tokenizers
from tokenizers import AddedToken

from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError

CHATML_MARKS = "<|im_start|>", "<|im_end|>"


def chatml(user: str = "user", assistant: str = "assistant", end: str = "'<|im_end|>'") -> str:
    """The template, with these names for the two roles, and this expression after a message."""
    names = json.dumps({"system": "system", "user": user, "assistant": assistant})
    return (
        "{% for message in messages %}"
        f"{{{{ '<|im_start|>' + {names}.get(message.role, message.role) + '\\n' }}}}"
        f"{{{{ message.content + {end} + '\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '<|im_start|>{assistant}\\n' }}}}{{% endif %}}"
    )


class Message(NamedTuple):
    role: str
    content: str


class TemplateRefusal(InputError):
    """The template does not take this conversation."""


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusal(f"the chat template refuses it: {message}")


class Chat:
    """Special tokens are encoded under secret aliases, which no text can spell. Their usual
    spellings in a message hide behind other secrets while the template runs."""

    def __init__(self, tokenizer: DecoderTokenizer):
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self.tokenizer, self.secret = tokenizer, secrets.token_hex(12)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals["raise_exception"] = _refuse
        environment.filters["tojson"] = lambda x, **how: json.dumps(x, ensure_ascii=False, **how)
        # transformers' own tag, which changes no text.
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", tokenizer.template or "")
        try:
            self.template = environment.from_string(source.replace("endgeneration", "endif"))
        except TemplateError as error:
            raise InputError(
                f"the chat template of {tokenizer.name} is damaged ({error})"
            ) from None

        control = tokenizer.control_tokens()
        self.ids = {token.content: i for i, token in control.items()}
        self.special = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True)))
        self.seam = f"{self.secret}s;"  # keeps the texts on its two sides apart, and has no id
        self.aliased = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
        self.aliased.encode_special_tokens = True
        aliases = {
            i: AddedToken(f"{self.secret}a{i};", lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for i, t in control.items()
        }
        self.aliased.add_tokens([*aliases.values(), AddedToken(self.seam, normalized=False)])
        self.meaning = {self.aliased.token_to_id(t.content): [i] for i, t in aliases.items()}
        self.meaning[self.aliased.token_to_id(self.seam)] = []

    def _hidden(self, messages: Sequence[Message]) -> list[Message]:
        def hide(text: str) -> str:
            return re.sub(self.special, lambda found: f"{self.secret}h{self.ids[found[0]]};", text)

        return [Message(hide(role), hide(content)) for role, content in messages]

    def _render(self, messages: Sequence[Message], reply: bool) -> str:
        spellings = {f"{role}_token": token for role, token in self.tokenizer.special.items()}
        records: list[Any] = [message._asdict() for message in messages]
        try:
            return self.template.render(messages=records, add_generation_prompt=reply, **spellings)
        except TemplateRefusal:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            _refuse(f"{type(error).__name__}: {error}")

    def _encode(self, text: str) -> list[int]:
        spelled = {i: token for token, i in self.ids.items()}
        text = re.sub(self.special, lambda found: f"{self.secret}a{self.ids[found[0]]};", text)
        text = re.sub(rf"{self.secret}h(\d+);", lambda found: spelled[int(found[1])], text)
        ids: list[int] = []
        for i in self.aliased.encode(text, add_special_tokens=False).ids:
            if i in self.meaning:
                ids += self.meaning[i]
            elif self.tokenizer.is_ordinary[i] or i == self.tokenizer.unknown:
                ids.append(i)
            else:  # the vocabulary also holds this special token as a plain piece
                ids += self.tokenizer.encode(spelled[i]).tolist()
        return ids

    def _parts(self, messages: Sequence[Message]) -> Iterator[str]:
        """The rendered text: what is given, a reply with its stop token, what is given, and on."""
        marked = [
            Message(
                role,
                re.sub(r"(?s)^(\s*)(.*\S|)", rf"\g<1>{self.secret}<{i};\g<2>{self.secret}>", text),
            )
            if role == "assistant"
            else Message(role, text)
            for i, (role, text) in enumerate(messages)
        ]
        first, *rest = re.split(
            rf"(?s){self.secret}<(\d+);(.*?){self.secret}>", self._render(marked, False)
        )
        done, given = "", first
        for number, reply, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            # A reply starts where generation would, which may be before its first visible letter.
            prompt = self._render(messages[: int(number)], True) if int(number) else ""
            if len(prompt) > len(done) and (done + given).startswith(prompt):
                cut = len(prompt) - len(done)
                given, reply = given[:cut], given[cut:] + reply
            if stop := re.match(rf"\s*(?:{self.special})", after):
                reply, after = reply + stop[0], after[stop.end() :]
            elif int(number) == len(messages) - 1:
                reply += self.tokenizer.special["eos"]
            yield from (given, reply)
            done, given = done + given + reply, after

    def encode(self, messages: Sequence[Message]) -> tuple[np.ndarray, np.ndarray]:
        """Ids up to the last reply's stop token, and which of them belong to a reply."""
        ids: list[int] = []
        scored: list[bool] = []
        before = ""
        for number, part in enumerate(self._parts(self._hidden(messages))):
            # In its context, unless a token would then lie across the border.
            context, both = self._encode(before), self._encode(before + part)
            fits = both[: len(context)] == context
            new = both[len(context) :] if fits else self._encode(self.seam + part)
            ids, scored, before = ids + new, scored + [number % 2 == 1] * len(new), part or before
        return np.array(ids, np.int32), np.array(scored, bool)

    def prompt(self, messages: Sequence[Message]) -> np.ndarray:
        """What the model reads before it replies."""
        ids = self._encode(self._render(self._hidden(messages), True))
        return np.array(ids or [self.tokenizer.opener], np.int64)

    @property
    def stop(self) -> int:
        """The token that ends a reply."""
        ids, _ = self.encode([Message("user", "a"), Message("assistant", "b")])
        if not len(ids):
            raise InputError(f"the chat template of {self.tokenizer.name} leaves replies out")
        return int(ids[-1])
