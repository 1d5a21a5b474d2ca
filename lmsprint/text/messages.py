"""One message, or a list of them, as chat formats spell it."""

import json
from collections.abc import Mapping
from typing import Any

from lmsprint.errors import InputError
from lmsprint.text.cells import structure
from lmsprint.text.chat import Message, Turn
from lmsprint.text.fields import without_surrogates
from lmsprint.text.tables import plain_name

CALLERS = "function_call", "tool_call"  # ShareGPT's roles for a reply that is a call
ROLES = {
    **dict.fromkeys(["user", "human", "prompter", "question"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "answer"], "assistant"),
    **dict.fromkeys(CALLERS, "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response"], "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
MARKS = "loss", "weight", "loss_weight", "loss_mask", "train", "training", "train_on_turn"
TRUTHS = {
    **dict.fromkeys(["true", "1", "1.0", "desirable"], True),
    **dict.fromkeys(["false", "0", "0.0", "undesirable"], False),
}


def truth(mark: Any) -> bool | None:
    return TRUTHS.get(str(mark).strip().lower())


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes the first of these that is there, in any spelling."""
    keys = {plain_name(key): key for key in fields}
    return next((fields.pop(keys[name]) for name in map(plain_name, names) if name in keys), None)


def _is_scored(fields: dict[str, Any], where: str) -> bool:
    """Takes the marks out of the fields."""
    marks = {name: mark for name in MARKS if fields and (mark := _take(fields, name)) is not None}
    if truth(fields.get("label")) is not None:  # others hold a rating in it
        marks["label"] = fields.pop("label")
    for name, mark in marks.items():
        if truth(mark) is None:
            raise InputError(
                f"{where}: a reply is scored in full or not at all, so make its `{name}` 1 or 0, "
                f"not {str(mark)[:20]}"
            )
    return not truth(fields.pop("masked", False)) and all(map(truth, marks.values()))


def _read_parts(parts: list[Any], fields: dict[str, Any], where: str) -> str:
    """Returns their text. The parts, and any reasoning among them, go into `fields`."""
    texts = []
    for part in parts:
        own = dict(part) if isinstance(part, Mapping) else {"text": part}
        own = {name: value for name, value in own.items() if value is not None}
        kind, text = own.get("type", "text"), _take(own, "text", "value", "content", "thinking")
        if isinstance(text, str) and kind in ("thinking", "reasoning"):
            fields["reasoning_content"] = fields.get("reasoning_content", "") + text
        elif isinstance(text, str) and kind in ("text", "input_text", "output_text"):
            texts.append(text)
        else:
            raise InputError(
                f"{where}: only text and reasoning are read among a message's parts; remove or "
                f"rewrite {str(part)[:60]}"
            )
    fields["content"] = [{"type": "text", "text": text} for text in texts]
    return "".join(texts)


def _calls(fields: dict[str, Any], where: str) -> list[Any]:
    """A `function_call`, which is the older form, becomes a tool call."""
    older = not fields.get("tool_calls")
    calls = structure(fields.pop("function_call" if older else "tool_calls"))
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, Mapping) for call in calls):
        raise InputError(f"{where}: a tool call must be a JSON object, not {str(calls)[:60]}")
    return [{"type": "function", "function": call} for call in calls] if older else calls


def read_message(turn: Any, where: str) -> Message:
    given = turn.items() if isinstance(turn, Mapping) else ()
    # pandas writes NaN for what is missing.
    fields = {str(k): v for k, v in given if v not in (None, "", [], {}) and v == v}
    role, content = _take(fields, "role", "from"), _take(fields, "content", "value", "text")
    blank = any(plain_name(str(k)) in ("content", "value", "text") and v == "" for k, v in given)
    name = ROLES.get(spelled := str(role).strip().lower())
    if not isinstance(role, str) or (content is None and not blank and name != "assistant"):
        raise InputError(
            f"{where}: a message needs a `role` and a `content`, or `from` and `value`; found "
            f"{str(turn)[:60]}"
        )
    if name is None:
        raise InputError(
            f"{where}: the role {role[:30]!r} is unknown; use system, user, assistant or tool"
        )
    if spelled in CALLERS:
        fields["function_call"], content, blank = content, None, True
    if fields.get("tool_calls") or fields.get("function_call"):
        fields["tool_calls"] = _calls(fields, where)
        fields |= {} if content or blank else {"content": None}
    if name == "tool" and isinstance(content, Mapping):  # a result, which templates write as JSON
        fields["content"], content = content, json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | Mapping):
        content = _read_parts(content if isinstance(content, list) else [content], fields, where)
    if name != "assistant":  # only replies are scored, whatever the marks say
        fields = {k: v for k, v in fields.items() if k not in (*MARKS, "masked")}
    scored = name != "assistant" or _is_scored(fields, where)
    message = Message(name, "" if content is None else without_surrogates(str(content)))
    return message if scored and not fields else Turn.of(message, fields=fields, scored=scored)


def read_messages(value: Any, where: str) -> list[Message]:
    if not isinstance(value := structure(value), list):
        raise InputError(f"{where}: expected a list of messages, not {str(value)[:40]!r}")
    return [read_message(turn, where) for turn in value]


def holds_messages(value: Any) -> bool:
    """Whether it is a list, or the spelling of one, that starts with a known role."""
    turns = structure(value)
    if not (isinstance(turns, list) and turns and isinstance(turns[0], Mapping)):
        return False
    role = _take({str(name): cell for name, cell in turns[0].items() if cell}, "role", "from")
    return str(role).strip().lower() in ROLES
