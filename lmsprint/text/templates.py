"""A model's chat template, run as transformers runs it, and where it puts each reply.

Only the template may write a special token, so special tokens that a message spells are escaped
before rendering. Replies, and the fields that a template ignores, are found by comparing
renderings.
"""

import json
import os
import re
import resource
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
MAX_SECONDS, MAX_BYTES, MAX_OWN_TEXT = 3, 2**29, 100_000  # for one rendering


class TemplateRefusal(InputError):
    """The template does not take this conversation."""


def refuse(message: str) -> NoReturn:
    raise TemplateRefusal(f"the chat template refuses it: {message!s:.300}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


class _OverLimit(BaseException):
    """No `Exception`, as Jinja ignores those while it folds constants."""


def _over_limit(*_: Any) -> NoReturn:
    raise _OverLimit


@contextmanager
def _limited(model: str) -> Iterator[None]:
    """A template is a downloaded program. Jinja's sandbox limits neither its loops nor its strings,
    so the operating system does. Only Linux can limit memory."""
    try:
        with ExitStack() as undo:
            if os.path.exists("/proc/self/statm"):
                with open("/proc/self/statm") as sizes:
                    most = int(sizes.read().split()[5]) * resource.getpagesize() + MAX_BYTES
                soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
                if soft == resource.RLIM_INFINITY or soft > most:
                    undo.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
                    resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
            undo.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, _over_limit))
            undo.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            yield
    except (_OverLimit, MemoryError):
        raise InputError(
            f"the chat template of {model} passes a limit: {MAX_SECONDS} s of CPU time, "
            f"{MAX_BYTES >> 20} MiB of memory, or {MAX_OWN_TEXT:,} characters of its own. Put "
            "another template in the model's folder, as chat_template.jinja"
        ) from None


class Template:
    def __init__(self, tokenizer: DecoderTokenizer, now: datetime):
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self.model = tokenizer.name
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
            with _limited(self.model):
                self.compiled = environment.from_string(source.replace("endgeneration", "endif"))
        except (TemplateError, SyntaxError, RecursionError, ValueError) as error:
            raise InputError(f"the chat template of {self.model} is damaged ({error})") from None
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
        variables = {**variables, "messages": messages, "add_generation_prompt": reply}
        with _limited(self.model):
            try:
                text = self.compiled.render(variables)
            except (TemplateRefusal, MemoryError):
                raise
            except Exception as error:  # a template is a program, and can fail in any way
                refuse(f"{type(error).__name__}: {error}")
            # Escaping and indenting may lengthen the conversation itself several times.
            if len(text) > MAX_OWN_TEXT and len(text) > MAX_OWN_TEXT + 8 * len(repr(variables)):
                _over_limit()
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
