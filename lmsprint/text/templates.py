"""A model's chat template, run as transformers runs it, and where it puts each reply.

Only the template may write a special token, so special tokens that a message spells are escaped
before rendering. Replies, and the fields that a template ignores, are found by comparing
renderings.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError
from lmsprint.text.records import without_surrogates

Record = Mapping[str, Any]
# A special token that the template writes becomes a placeholder: TOKEN, its id and `;`.
TOKEN = "\ud800"  # a lone surrogate, which no valid text can hold
SPECIAL = rf"{TOKEN}\d+;"
# ESCAPE and a number go before each special token that a message spells, and before ESCAPE itself.
# Digits survive whatever escaping or change of case a template applies.
ESCAPE = "90217364558102736455"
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
        # transformers' {% generation %} tag changes no text, and plain Jinja does not know it.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", tokenizer.template or "")
        try:
            self.compiled = environment.from_string(source.replace("endgeneration", "endif"))
        except TemplateError as error:
            raise InputError(
                f"the chat template of {tokenizer.name} is damaged ({error})"
            ) from None
        ids = {token.content: i for i, token in tokenizer.control_tokens().items()}
        self.placeholders = {spelling: f"{TOKEN}{i};" for spelling, i in ids.items()}
        self.escapes = {text: f"{ESCAPE}{i:07}" for i, text in enumerate([ESCAPE, *ids])}
        spelled = "|".join(map(re.escape, sorted(self.escapes, key=len, reverse=True)))
        self.spelled = re.compile(spelled)
        self.rendered = re.compile(rf"{ESCAPE}(\d{{7}})({spelled})?|{spelled}")

    def escaped(self, value: Any) -> Any:
        """A copy as plain data, with every special token in its strings escaped to stay text."""
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        text = without_surrogates(str(value))
        return self.spelled.sub(lambda found: self.escapes[found[0]] + found[0], text)

    def _resolve(self, found: re.Match[str]) -> str:
        """An escaped special token becomes text again; any other becomes its placeholder."""
        spelling = (found[2] or "") if found[1] else found[0]
        is_text = found[1] and self.escapes.get(spelling) == ESCAPE + found[1]
        return spelling if is_text else self.placeholders.get(spelling, spelling)

    def render(self, messages: Sequence[Record], variables: Record, reply: bool = False) -> str:
        """Takes `escaped` data. With `reply`, the text ends with the generation prompt."""
        try:
            text = self.compiled.render(variables, messages=messages, add_generation_prompt=reply)
        except TemplateRefusal:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            refuse(f"{type(error).__name__}: {error}")
        return self.rendered.sub(self._resolve, text)

    def try_render(self, messages: Sequence[Record], variables: Record) -> str | None:
        """As `render`, but None if the template refuses the conversation."""
        try:
            return self.render(messages, variables)
        except TemplateRefusal:
            return None


class Reply(NamedTuple):
    context: str  # what the model reads before the reply
    text: str  # the reply, with the stop token if the template has one
    as_generated: bool  # whether `context` equals the prompt used in generation


def _common_prefix(first: str, second: str) -> int:
    """The length of the texts' common prefix, shortened so as to cut no special token."""
    prefix = os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
    return len(re.sub(rf"{TOKEN}\d*\Z", "", prefix))


def last_reply(
    template: Template, messages: Sequence[Record], variables: Record, probe: Record
) -> Reply | None:
    """The last message as the template renders it, or None if it renders as empty. `probe` is a
    reply whose text is PROBE, which shows what the template puts around a reply."""
    earlier, whole = messages[:-1], template.render(messages, variables)
    head, found, tail = template.render([*earlier, probe], variables).rpartition(PROBE)
    if not found:
        refuse("it leaves replies out")
    if "".join(whole.split()) == "".join((head + tail).split()):
        return None
    stop = re.match(rf"(?s).*?{SPECIAL}", tail)
    prompt = template.render(earlier, variables, reply=True) if earlier else head
    context, start = prompt, len(prompt)
    if not whole.startswith(prompt):  # earlier messages change once a reply follows them
        opening = prompt[_common_prefix(prompt, template.render(earlier, variables)) :].rstrip()
        asked = earlier[-1].get("content")
        content = asked + PROBE if type(asked) is str else probe["content"]
        longer = {**earlier[-1], "content": content}
        after_question = _common_prefix(
            head, template.render([*earlier[:-1], longer, probe], variables)
        )
        at = head.rstrip().rfind(opening, min(after_question, len(head.rstrip())))
        if at >= 0 and whole.startswith(head[: (start := at + len(opening))]):
            start += _common_prefix(whole[start:], prompt[len(prompt.rstrip()) :])
        else:  # the generation prompt ends in what no rendered reply has, such as <think>
            start = _common_prefix(whole, head)
            context = whole[:start]
    text = whole[start:].removesuffix(tail[stop.end() :] if stop else tail)
    return Reply(context, text.rstrip(), context == prompt)


def _end_in(text: str, reply: Reply) -> int | None:
    """Where the reply ends in a longer conversation's `text`. None unless the reply follows the
    same context there."""
    if not text.startswith(reply.context):
        return None
    start, stop = len(reply.context), LAST_SPECIAL.search(reply.text)
    words = reply.text[: stop.start()].rstrip() if stop else reply.text
    if text.startswith(words, start):
        if following := NEXT_SPECIAL.match(text, start + len(words)):
            return following.end()
        return None if stop else start + len(words)
    if stop:  # the reply's start may be gone: templates drop reasoning from earlier turns
        kept, found, _ = text[start:].partition(stop[0])
        if found and kept.strip() and words.endswith(kept.strip()):
            return start + len(kept + found)
    return None


def merge_replies(replies: Sequence[Reply], eos: str) -> list[list[str]]:
    """The fewest training texts in which each reply follows its own context. Each text is a list
    that alternates between context and reply."""
    texts: list[list[str]] = []
    for reply in reversed(replies):
        for parts in texts:
            if (end := _end_in(parts[0], reply)) is not None:
                parts[:1] = reply.context, parts[0][len(reply.context) : end], parts[0][end:]
                break
        else:
            ending = "" if LAST_SPECIAL.search(reply.text) else eos
            texts.append([reply.context, reply.text + ending])
    return texts[::-1]


def ignored_fields(
    template: Template, messages: Sequence[Record], variables: Record, names: Sequence[str]
) -> Iterator[str]:
    """The fields and variables among `names` whose removal does not change the rendering."""

    def same(before: Sequence[Record], after: Sequence[Record], own: Record) -> bool:
        text = template.try_render(before, variables)
        return text is not None and text == template.try_render(after, own)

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
