"""A model's chat template, run as transformers runs it. Only it can write a special token."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError
from lmsprint.text.records import without_surrogates

Record = Mapping[str, Any]
TOKEN = "\ud800"  # which no text can hold. With an id and `;`, it is the template's special token
SPECIAL = rf"{TOKEN}\d+;"
# With a number, it stands before a special token that a message spells, and before itself.
# Digits pass through any escaping and any change of case.
SHIELD = "90217364558102736455"
PROBE = "70418265530418266012"  # a stand-in for a message's text
LAST_SPECIAL = re.compile(rf"{SPECIAL}\Z")
NEXT_SPECIAL = re.compile(rf"\s*{SPECIAL}")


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


class Reply(NamedTuple):
    given: str  # what the model reads first
    text: str  # and then writes, with the stop token if the template has one
    as_generated: bool  # `given` is the prompt that generation would have


def _shared(first: str, second: str) -> int:
    """The length of their common start, in which no special token is cut."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    end = next(differing, min(len(first), len(second)))
    return len(re.sub(rf"{TOKEN}\d*\Z", "", first[:end]))


def last_reply(
    template: Template, messages: Sequence[Record], variables: Record, probe: Record
) -> Reply | None:
    """None if nothing of it is rendered. `probe` is a reply of PROBE, which shows the frame."""
    earlier, whole = messages[:-1], template.render(messages, variables)
    head, found, tail = template.render([*earlier, probe], variables).rpartition(PROBE)
    if not found:
        refuse("it leaves replies out")
    if "".join(whole.split()) == "".join((head + tail).split()):
        return None
    stop = re.match(rf"(?s).*?{SPECIAL}", tail)
    prompt = template.render(earlier, variables, reply=True) if earlier else head
    given, start = prompt, len(prompt)
    if not whole.startswith(prompt):  # it renders earlier messages otherwise once a reply follows
        opening = prompt[_shared(prompt, template.render(earlier, variables)) :].rstrip()
        asked = earlier[-1].get("content")
        longer = {
            **earlier[-1],
            "content": asked + PROBE if type(asked) is str else probe["content"],
        }
        after_it = _shared(head, template.render([*earlier[:-1], longer, probe], variables))
        at = head.rstrip().rfind(opening, min(after_it, len(head.rstrip())))
        if at >= 0 and whole.startswith(head[: (start := at + len(opening))]):
            start += _shared(whole[start:], prompt[len(prompt.rstrip()) :])
        else:  # generation opens a reply as no rendered one opens, such as with a <think>
            start = _shared(whole, head)
            given = whole[:start]
    text = whole[start:].removesuffix(tail[stop.end() :] if stop else tail)
    return Reply(given, text.rstrip(), given == prompt)


def _end_in(text: str, reply: Reply) -> int | None:
    """Where the reply ends in a longer conversation, if it follows the same prompt there."""
    if not text.startswith(reply.given):
        return None
    start, stop = len(reply.given), LAST_SPECIAL.search(reply.text)
    words = reply.text[: stop.start()].rstrip() if stop else reply.text
    if text.startswith(words, start):
        if following := NEXT_SPECIAL.match(text, start + len(words)):
            return following.end()
        return None if stop else start + len(words)
    if stop:  # its start may be gone, as reasoning goes from earlier turns
        kept, found, _ = text[start:].partition(stop[0])
        if found and kept.strip() and words.endswith(kept.strip()):
            return start + len(kept + found)
    return None


def joined(replies: Sequence[Reply], eos: str) -> list[list[str]]:
    """As few texts as hold each reply after its own prompt: what is given, a reply, and so on."""
    texts: list[list[str]] = []
    for reply in reversed(replies):
        for parts in texts:
            if (end := _end_in(parts[0], reply)) is not None:
                parts[:1] = reply.given, parts[0][len(reply.given) : end], parts[0][end:]
                break
        else:
            texts.append([reply.given, reply.text + eos * (not LAST_SPECIAL.search(reply.text))])
    return texts[::-1]


def ignored_fields(
    template: Template, messages: Sequence[Record], variables: Record, names: Sequence[str]
) -> Iterator[str]:
    """Those of `names`, in messages or among the variables, without which the text is the same."""

    def same(before: Sequence[Record], after: Sequence[Record], own: Record) -> bool:
        text = template.attempt(before, variables)
        return text is not None and text == template.attempt(after, own)

    def without(name: str, record: Record) -> Record:
        return {key: value for key, value in record.items() if key != name}

    messages = [{"content": "", **message} for message in messages]
    for i, message in enumerate(messages):
        if calls := message.get("tool_calls"):  # some templates render the first call only
            fewer = {"tool_calls": calls[:-1]} if calls[1:] else {}
            shorter = [*messages[:i], {**without("tool_calls", message), **fewer}]
            if same(messages[: i + 1], shorter, variables):
                yield "tool_calls"
    for name in names:
        if same(messages, [without(name, m) for m in messages], without(name, variables)):
            yield name
