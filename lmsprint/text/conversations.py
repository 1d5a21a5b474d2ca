"""Conversations from files: OpenAI's and ShareGPT's lists of messages, and columns of prompts and
replies. A file has one layout, and a row that does not fit it is that row's error."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.text.chat import Message
from lmsprint.text.delimited import Faults, plain_name
from lmsprint.text.records import has_content, structure, without_surrogates
from lmsprint.text.tables import Record, Table, TableFlags, open_table

CALL_ROLES = "function_call", "tool_call"  # ShareGPT's roles for a reply that is a call
ROLES = {
    **dict.fromkeys(["user", "human", "prompter", "question"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "answer"], "assistant"),
    **dict.fromkeys(CALL_ROLES, "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response"], "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
# Fields of a message, and below columns of a row, that say whether a reply counts in the loss.
LOSS_FIELDS = "loss", "weight", "loss_weight", "loss_mask", "train", "training", "train_on_turn"
LOSS_COLUMNS = "kto_tag", "desirable", "weight", "loss", "loss_weight"
BOOLEANS = {
    **dict.fromkeys(["true", "1", "1.0", "desirable"], True),
    **dict.fromkeys(["false", "0", "0.0", "undesirable"], False),
}
TURN_FIELDS = "messages", "conversations", "conversation"
PROMPT_FIELDS = "instruction", "prompt", "question"
CONTEXT_FIELDS = "input", "context"
REPLY_FIELDS = "output", "response", "completion", "answer", "chosen"
VARIABLES = "tools", "documents", "chat_template_kwargs"  # for the chat template
INSPECTED_CELLS = 100  # that show what a column holds


def _boolean(switch: Any) -> bool | None:
    return BOOLEANS.get(str(switch).strip().lower())


def _is_scored(switches: Mapping[str, Any]) -> bool:
    """Whether all of a reply's switches that have a value are on."""
    given = {name: switch for name, switch in switches.items() if has_content(switch)}
    for name, switch in given.items():
        if _boolean(switch) is None:
            raise InputError(
                f"a reply is scored in full or not at all, so make its `{name}` 1 or 0, not "
                f"{str(switch)[:20]!r}; or rename `{name}` if it means something else"
            )
    return all(map(_boolean, given.values()))


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Pops the first of `names` that `fields` has, in any spelling."""
    keys = {plain_name(key): key for key in fields}
    return next((fields.pop(keys[name]) for name in map(plain_name, names) if name in keys), None)


def _filled(value: Any) -> dict[str, Any]:
    """An object's fields, without those that Arrow fills with None, or pandas with NaN."""
    given = value.items() if isinstance(value, Mapping) else ()
    return {str(name): item for name, item in given if item not in (None, [], {}) and item == item}


def _read_parts(parts: list[Any], fields: dict[str, Any]) -> str:
    """The text of a message's list of parts. Stores the parts and any reasoning in `fields`."""
    texts = []
    for part in parts:
        own = _filled(part) or {"text": part}
        kind, text = own.get("type", "text"), _take(own, "text", "value", "content", "thinking")
        if isinstance(text, str) and kind in ("thinking", "reasoning"):
            fields["reasoning_content"] = fields.get("reasoning_content", "") + text
        elif isinstance(text, str) and kind in ("text", "input_text", "output_text"):
            texts.append(text)
        else:
            raise InputError(f"only text and reasoning are read; remove the part {str(part)[:60]}")
    fields["content"] = [{"type": "text", "text": text} for text in texts]
    return "".join(texts)


def _calls(value: Any) -> list[Any]:
    calls = calls if isinstance(calls := structure(value), list) else [calls]
    if not all(isinstance(call, Mapping) for call in calls):
        raise InputError(f"a tool call must be a JSON object, not {str(calls)[:60]}")
    return calls


def _read_message(turn: Any) -> Message:
    fields = _filled(turn)
    spelled = str(_take(fields, "role", "from") or "").strip().lower()
    role, content = ROLES.get(spelled), _take(fields, "content", "value", "text")
    if not spelled or (content is None and role != "assistant"):
        needs = "a `role` and a `content`, or `from` and `value`"
        raise InputError(f"a message needs {needs}; found {str(turn)[:60]}")
    if role is None:
        known = "system, user, assistant or tool"
        raise InputError(f"the role {spelled[:30]!r} is unknown; use {known}")
    fields = {name: value for name, value in fields.items() if value != ""}
    if spelled in CALL_ROLES:
        fields["function_call"], content = content, ""
    if "tool_calls" in fields:
        fields["tool_calls"] = _calls(fields["tool_calls"])
    elif "function_call" in fields:  # the older form
        older = _calls(fields.pop("function_call"))
        fields["tool_calls"] = [{"type": "function", "function": call} for call in older]
    if content is None and "tool_calls" in fields:
        fields["content"] = None
    elif role == "tool" and isinstance(content, Mapping):  # a result, which templates write as JSON
        fields["content"], content = content, json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | Mapping):
        content = _read_parts(content if isinstance(content, list) else [content], fields)
    switches = {name: _take(fields, name) for name in LOSS_FIELDS if fields}
    if _boolean(fields.get("label")) is not None:  # otherwise `label` is a rating
        switches["label"] = fields.pop("label")
    masked = _boolean(_take(fields, "masked"))
    scored = role != "assistant" or (_is_scored(switches) and not masked)
    text = "" if content is None else without_surrogates(str(content))
    return Message(role, text, fields, scored=scored)


def read_messages(cell: Any) -> list[Message]:
    """From a list of messages, one message, or a text that spells either."""
    if not isinstance(turns := structure(cell), list | Mapping):
        raise InputError(f"expected a list of messages, as in other rows, not {cell!r:.40}")
    return list(map(_read_message, turns if isinstance(turns, list) else [turns]))


def _last_role(cell: Any) -> str | None:
    """None if the cell holds no messages."""
    turns = structure(cell)
    last = turns[-1] if isinstance(turns, list) and turns else turns
    return ROLES.get(str(_take(_filled(last), "role", "from")).strip().lower())


def _history(cell: Any) -> list[Message]:
    """Alpaca's earlier turns: pairs of a prompt and its reply, or else messages."""
    pairs = structure(cell)
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) for pair in pairs):
        return read_messages(pairs)
    if any(len(pair) != 2 for pair in pairs):
        raise InputError("`history` must be a list of [prompt, reply] pairs")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [_read_message({"role": role, "content": text}) for role, text in turns]


def _variables(column: str, cell: Any) -> dict[str, Any]:
    """The chat template's variables that a cell of `tools`, `documents` or their like sets."""
    name, value = plain_name(column), structure(cell)
    if not has_content(cell):
        return {}
    if isinstance(value, list if name in ("tools", "documents") else dict):
        return value if isinstance(value, dict) else {name: value}
    raise InputError(f"the chat template cannot take {cell!r:.40} as {column!r}; rename the column")


def _as_context(messages: Sequence[Message]) -> list[Message]:
    """The same messages, with no reply counted in the loss."""
    return [replace(message, scored=False) for message in messages]


def _columns(table: Table, *names: str) -> list[str]:
    """The columns of these names in which some row has content. The text `[]` may be a reply."""
    found = filter(None, map(table.find, names))
    return [name for name in found if any(has_content(x) or x == "[]" for x in table.cells(name))]


def _mostly(table: Table, column: str | None, test: Callable[[Any], Any]) -> bool:
    filled = filter(has_content, table.cells(column) if column else ())
    passed = [bool(test(cell)) for cell in itertools.islice(filled, INSPECTED_CELLS)]
    return 2 * sum(passed) > len(passed)


def _one_of(table: Table, candidates: Sequence[str], given: str | None, flag: str) -> str | None:
    if given:
        return table.require(given, flag)
    if len(candidates) > 1:
        raise InputError(
            f"{table.path}: {' or '.join(map(repr, candidates))} could be read; choose one with "
            f"{flag}. If they are one field, under different names in different rows, rename them"
        )
    return candidates[0] if candidates else None


def _prompt_columns(table: Table, reply: str | None, needs_reply: bool) -> list[str]:
    """Published data repeats itself: its `messages` in a column of prompts, or Alpaca's three
    columns in a formatted `prompt`. Neither is another reading."""
    is_alpaca = all(map(table.find, ("instruction", "input", "output")))
    return (
        _columns(table, *TURN_FIELDS)
        or _columns(table, *(["instruction"] if is_alpaca else PROMPT_FIELDS))
        or _columns(table, "input")
        or [name for name in _columns(table, reply or "chosen") if _mostly(table, name, _last_role)]
        or ([] if needs_reply else _columns(table, "text"))
    )


def _is_switch(table: Table, column: str) -> bool:
    """Whether the column marks some replies as undesirable. A `label` may be a class instead,
    unless it stands beside KTO's `completion`, or holds only the words true and false."""
    values = {str(cell).strip() for cell in table.cells(column) if has_content(cell)}
    all_words = all(value.isalpha() and _boolean(value) is not None for value in values)
    is_class = plain_name(column) == "label" and not (all_words or table.find("completion"))
    return not is_class and False in map(_boolean, values)


class _Layout:
    """The column, if any, that holds each part of a file's conversations."""

    def __init__(self, table: Table, flags: TableFlags, reply: str | None, needs_reply: bool):
        prompts = _prompt_columns(table, reply, needs_reply)
        if (prompt := _one_of(table, prompts, flags.text_field, "--text_field")) is None:
            raise table.lacks("`messages` and no column of prompts", "--text_field")
        self.prompt, name = prompt, plain_name(prompt)
        self.is_listed = name in TURN_FIELDS or _mostly(table, prompt, _last_role)
        ends_in_reply = _mostly(table, prompt, lambda cell: _last_role(cell) == "assistant")
        self.is_answered = ends_in_reply and name not in PROMPT_FIELDS

        contexts = [] if self.is_listed else _columns(table, *CONTEXT_FIELDS)
        contexts = [column for column in contexts if column != prompt]
        self.context = _one_of(table, contexts, flags.pair_field, "--pair_field")
        if self.context and self.is_listed:
            raise InputError(f"{table.path}: {prompt!r} holds messages; drop --pair_field")
        # Only a chosen reply replaces the one in which a conversation ends.
        replies = _columns(table, *(["chosen"] if self.is_answered else REPLY_FIELDS))
        replies = [column for column in replies if self.is_listed or column != prompt]
        self.reply = _one_of(table, replies, reply, "--label_field") if needs_reply else None
        if needs_reply and not (self.reply or self.is_listed):
            raise table.lacks("column of replies", "--label_field")
        self.only_last_scored = self.is_listed or plain_name(self.reply or "") == "chosen"
        # After a plain prompt, a text that spells a message is the very reply to learn.
        self.reply_is_listed = _mostly(
            table,
            self.reply,
            lambda cell: (self.only_last_scored or not isinstance(cell, str)) and _last_role(cell),
        )

        self.system = next(iter(_columns(table, "system", "system_prompt")), None)
        self.history = None if self.is_listed else table.find("history")
        marks = _columns(table, *LOSS_COLUMNS, "label") if needs_reply else []
        self.switches = [column for column in marks if _is_switch(table, column)]
        self.variables = [
            column
            for column in _columns(table, *VARIABLES)
            if _mostly(table, column, lambda cell: isinstance(structure(cell), list | dict))
        ]
        self.main = [column for column in (prompt, self.context, self.reply) if column]
        self.used = [*self.main, self.system, self.history, *self.switches, *self.variables]

    def _asked(self, row: Record) -> list[Message]:
        if row.cells[self.prompt] is None and not row.text(self.context):
            raise InputError(f"other rows have {self.prompt!r}, and this one must have it too")
        if self.is_listed:
            return read_messages(row.cells[self.prompt])
        history = row.cells.get(self.history)
        texts = filter(str.strip, [row.text(self.prompt), row.text(self.context)])
        earlier = _history(history) if has_content(history) else []
        return [*earlier, Message("user", "\n\n".join(texts))]

    def _exchange(self, row: Record) -> list[Message]:
        asked = self._asked(row)
        if self.reply is None:
            return asked
        if self.reply_is_listed and has_content(row.cells[self.reply]):
            reply = read_messages(row.cells[self.reply])
        else:
            reply = [Message("assistant", row.text(self.reply))]
        if reply[0].role in ("system", "user") and (not self.is_listed or asked[0] in reply):
            last = max((i for i, turn in enumerate(reply) if turn.role == "user"), default=0)
            return _as_context(reply[:last]) + reply[last:]  # the reply includes its prompt
        if self.is_answered and asked and asked[-1].role == "assistant":
            asked.pop()
        return (_as_context(asked) if self.only_last_scored else asked) + reply

    def messages(self, row: Record) -> list[Message]:
        messages, system = self._exchange(row), row.text(self.system)
        if not self.is_listed and not (messages[0].content or system):  # nothing to reply to
            return []
        if system.strip() and not any(message.role == "system" for message in messages):
            messages.insert(0, Message("system", system))
        if not _is_scored({column: row.cells[column] for column in self.switches}):
            messages = _as_context(messages)
        variables: dict[str, Any] = {}
        for column in self.variables:
            variables |= _variables(column, row.cells[column])
        return [replace(first, variables=variables) for first in messages[:1]] + messages[1:]


def read_conversations(
    path: Path,
    flags: TableFlags,
    reply_field: str | None = None,
    needs_reply: bool = True,
    named: set[str] | None = None,
    faults: Faults | None = None,
) -> Iterator[tuple[str, list[Message]]]:
    """Each conversation, after its file and line. Unused columns get a warning, unless they are in
    `named`, to which they are then added. With `faults`, a bad row is recorded and skipped."""
    known = *TURN_FIELDS, *PROMPT_FIELDS, *CONTEXT_FIELDS, *REPLY_FIELDS
    table = open_table(path, flags, [*known, reply_field or "system"], faults)
    if table.find("role", "from") and not any(map(table.find, known)) and not flags.text_field:
        raise InputError(
            f"{path} holds one message a row; join each thread into one row with a list `messages`"
        )
    layout = _Layout(table, flags, reply_field, needs_reply)
    say(f"{path}: {len(table.rows):,} conversations, in {', '.join(map(repr, layout.main))}")

    def read(row: Record) -> tuple[str, list[Message]]:
        try:
            return row.where, layout.messages(row)
        except InputError as error:
            reason = str(error).removeprefix(f"{row.where}: ")
            raise InputError(f"{row.where}: {reason}") from None

    yield from (found for _, found in table.each(layout.used, read, faults))
    if needs_reply:
        advice = ["--text_field", "--pair_field" * (not layout.is_listed), "--label_field"]
        table.name_unused(
            layout.used, " or ".join(filter(None, advice)), set() if named is None else named
        )
