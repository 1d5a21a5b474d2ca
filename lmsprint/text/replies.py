"""Where a template puts each reply, and what it leaves out: both found by comparing renderings."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lmsprint.text.templates import SPECIAL, TOKEN, Record, Template, refuse

PROBE = "70418265530418266012"  # a stand-in for a message's text
LAST_SPECIAL = re.compile(rf"{SPECIAL}\Z")
NEXT_SPECIAL = re.compile(rf"\s*{SPECIAL}")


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
