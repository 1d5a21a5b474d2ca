"""Conversations from files, in the layouts in which people keep them: OpenAI's and ShareGPT's lists
of messages, and columns of prompts and replies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.text.chat import Message
from lmsprint.text.records import has_content, structure, without_surrogates
from lmsprint.text.tables import Faults, Record, Table, TableFlags, open_table, plain_name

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
BOOLEANS = {
    **dict.fromkeys(["true", "1", "1.0", "desirable"], True),
    **dict.fromkeys(["false", "0", "0.0", "undesirable"], False),
}
TURN_FIELDS = "messages", "conversations", "conversation"
PROMPT_FIELDS = "instruction", "prompt", "question", "input"
CONTEXT_FIELDS = "context", "input"
REPLY_FIELDS = "output", "response", "completion", "answer", "chosen"
LOSS_COLUMNS = "kto_tag", "desirable", "weight", "loss", "loss_weight"
VARIABLES = {"tools": list, "documents": list, "chat_template_kwargs": dict}


def _boolean(switch: Any) -> bool | None:
    return BOOLEANS.get(str(switch).strip().lower())


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Pops the first of `names` that `fields` has, in any spelling."""
    keys = {plain_name(key): key for key in fields}
    return next((fields.pop(keys[name]) for name in map(plain_name, names) if name in keys), None)


def _is_scored(fields: dict[str, Any], where: str) -> bool:
    """Whether a reply counts in the loss. Pops the fields that say so."""
    switches = {
        name: switch
        for name in LOSS_FIELDS
        if fields and (switch := _take(fields, name)) is not None
    }
    if _boolean(fields.get("label")) is not None:  # otherwise `label` is a rating
        switches["label"] = fields.pop("label")
    for name, switch in switches.items():
        if _boolean(switch) is None:
            raise InputError(
                f"{where}: a reply is scored in full or not at all, so make its `{name}` 1 or 0, "
                f"not {str(switch)[:20]}"
            )
    return not _boolean(fields.pop("masked", False)) and all(map(_boolean, switches.values()))


def _read_parts(parts: list[Any], fields: dict[str, Any], where: str) -> str:
    """The text of a message's list of parts. Stores the parts and any reasoning in `fields`."""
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
    """Pops a message's tool calls. The older `function_call` is converted to a tool call."""
    older = not fields.get("tool_calls")
    calls = structure(fields.pop("function_call" if older else "tool_calls"))
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, Mapping) for call in calls):
        raise InputError(f"{where}: a tool call must be a JSON object, not {str(calls)[:60]}")
    return [{"type": "function", "function": call} for call in calls] if older else calls


def _read_message(turn: Any, where: str) -> Message:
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
    if spelled in CALL_ROLES:
        fields["function_call"], content, blank = content, None, True
    if fields.get("tool_calls") or fields.get("function_call"):
        fields["tool_calls"] = _calls(fields, where)
        if not content and not blank:
            fields["content"] = None
    if name == "tool" and isinstance(content, Mapping):  # a result, which templates write as JSON
        fields["content"], content = content, json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | Mapping):
        content = _read_parts(content if isinstance(content, list) else [content], fields, where)
    if name != "assistant":  # only replies are scored, whatever the fields say
        fields = {k: v for k, v in fields.items() if k not in (*LOSS_FIELDS, "masked")}
    scored = name != "assistant" or _is_scored(fields, where)
    text = "" if content is None else without_surrogates(str(content))
    return Message(name, text, fields, scored=scored)


def read_messages(value: Any, where: str) -> list[Message]:
    if not isinstance(value := structure(value), list):
        raise InputError(f"{where}: expected a list of messages, not {str(value)[:40]!r}")
    return [_read_message(turn, where) for turn in value]


def _holds_messages(value: Any) -> bool:
    """Whether a cell is a list, or spells a list, whose first item has a known role."""
    turns = structure(value)
    if not (isinstance(turns, list) and turns and isinstance(turns[0], Mapping)):
        return False
    role = _take({str(name): cell for name, cell in turns[0].items() if cell}, "role", "from")
    return str(role).strip().lower() in ROLES


def _is_filled(cell: Any) -> bool:
    """Unlike `has_content`, true for the text `[]`, which may well be a reply."""
    if isinstance(cell, str):
        return bool(cell.strip())
    return bool(cell) if isinstance(cell, list | dict) else has_content(cell)


class _Row:
    """A row, which keeps track of the filled cells that have not been used yet."""

    def __init__(self, record: Record):
        self.record, self.where = record, record.where
        self.unused_cells = {name: cell for name, cell in record.cells.items() if _is_filled(cell)}

    def first(self, columns: Sequence[str]) -> str | None:
        return next((column for column in columns if column in self.unused_cells), None)

    def take(self, columns: Sequence[str]) -> Any:
        return None if (column := self.first(columns)) is None else self.unused_cells.pop(column)

    def text(self, columns: Sequence[str]) -> str:
        column = self.first(columns)
        self.take(columns)
        return self.record.text(column)


def _as_context(messages: Sequence[Message]) -> list[Message]:
    """The same messages, with no reply counted in the loss."""
    return [replace(m, scored=False) if m.role == "assistant" else m for m in messages]


def _history(pairs: Any, where: str) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(p, list | tuple) for p in pairs):
        return read_messages(pairs, where)
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"{where}: `history` must be a list of [prompt, reply] pairs")
    return [
        _read_message({"role": role, "content": text}, where)
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


class _Layout:
    """The columns that may hold each part of a conversation. A row uses the first filled one."""

    def __init__(self, table: Table, flags: TableFlags, reply: str | None, needs_reply: bool):
        def find(*names: str) -> list[str]:
            return [column for name in names if (column := table.find(name))]

        def named(given: str | None, flag: str, *usual: str) -> list[str]:
            return [table.require(given, flag)] if given else find(*usual)

        usual = PROMPT_FIELDS if needs_reply else (*PROMPT_FIELDS, "text")
        self.lists = [] if flags.text_field else find(*TURN_FIELDS)
        self.prompts = named(flags.text_field, "--text_field", *usual)
        self.contexts = named(flags.pair_field, "--pair_field", *CONTEXT_FIELDS)
        self.replies = named(reply, "--label_field", *REPLY_FIELDS)
        self.named = [*self.prompts, *self.contexts, *self.replies]  # may include nested fields
        self.chosen = self.replies if reply else find("chosen")  # appended to any conversation
        self.systems, self.histories = find("system", "system_prompt"), find("history")
        self.variables = {c: (name, kind) for name, kind in VARIABLES.items() for c in find(name)}
        self.switches = find(*LOSS_COLUMNS)
        for column in find("label"):  # KTO's true or false, unless it may be a class
            labels = (str(cell).strip() for cell in table.cells(column) if has_content(cell))
            numbers = bool(find("completion"))
            if all(
                _boolean(label) is not None and (numbers or label.isalpha()) for label in labels
            ):
                self.switches.append(column)
        self.main = self.lists or [*self.prompts[:1], *self.contexts[:1], *self.replies[:1]]
        if not self.lists and not any(_holds_messages(next(table.cells(c))) for c in self.main):
            if not self.prompts:
                raise table.lacks("`messages` and no column of prompts", "--text_field")
            if needs_reply and not self.replies:
                raise table.lacks("column of replies", "--label_field")

    def _reply(self, row: _Row, columns: Sequence[str], may_be_json: bool) -> list[Message]:
        value = row.unused_cells.get(row.first(columns))
        value = structure(value) if may_be_json else value
        value = [value] if isinstance(value, Mapping) else value
        if isinstance(value, list) and _holds_messages(value):
            row.take(columns)
            return read_messages(value, row.where)
        return [Message("assistant", row.text(columns))]

    def _exchange(self, row: _Row) -> list[Message]:
        """A row's messages. Replies that precede a completion or a chosen reply are not scored."""
        whole = row.first(self.lists) is not None
        listed = whole or _holds_messages(row.unused_cells.get(row.first(self.prompts)))
        asked = read_messages(row.take([*self.lists, *self.prompts]), row.where) if listed else []
        answered = whole and [message.role for message in asked[-1:]] == ["assistant"]
        column = row.first(replies := self.chosen if answered else self.replies)
        if listed and column is None:
            return asked
        only_last_scored = listed or plain_name(column or "") == "chosen"
        if (reply := self._reply(row, replies, only_last_scored)) == asked:
            return asked
        if reply[0].role in ("system", "user") and (not asked or asked[0] in reply):
            last = max((i for i, m in enumerate(reply) if m.role == "user"), default=0)
            return _as_context(reply[:last]) + reply[last:]  # the reply includes its prompt
        if answered:
            asked.pop()
        elif not listed:
            texts = row.text(self.prompts), row.text(self.contexts)
            asked = _history(structure(row.take(self.histories) or []), row.where)
            asked.append(Message("user", "\n\n".join(filter(None, texts))))
        return (_as_context(asked) if only_last_scored else asked) + reply

    def messages(self, row: _Row) -> list[Message]:
        messages = self._exchange(row)
        if row.first(self.systems) and not any(m.role == "system" for m in messages):
            messages.insert(0, Message("system", row.text(self.systems)))
        switches = [
            column for column in self.switches if _boolean(row.unused_cells.get(column)) is not None
        ]
        if not all([_boolean(row.unused_cells.pop(column)) for column in switches]):
            messages = _as_context(messages)
        variables: dict[str, Any] = {}
        for column, (name, kind) in self.variables.items():
            if isinstance(value := structure(row.unused_cells.get(column)), kind) and messages:
                del row.unused_cells[column]
                if value:
                    variables |= value if isinstance(value, dict) else {name: value}
        return [replace(messages[0], variables=variables), *messages[1:]] if variables else messages


def read_conversations(
    path: Path,
    flags: TableFlags,
    reply_field: str | None = None,
    needs_reply: bool = True,
    named: set[str] | None = None,
    faults: Faults | None = None,
) -> Iterator[tuple[str, list[Message]]]:
    """Each conversation, after its file and line. One file may mix layouts. A context column is
    appended to the prompt.

    Unused columns get a warning, unless they are in `named`, to which they are then added. With
    `faults`, a bad row is recorded there and skipped.
    """
    known = *TURN_FIELDS, *PROMPT_FIELDS, *CONTEXT_FIELDS, *REPLY_FIELDS
    table = open_table(path, flags, [*known, reply_field or "system"], faults)
    if table.find("role", "from") and not table.find(*known) and not flags.text_field:
        raise InputError(
            f"{path} holds one message a row; join each thread into one row with a list `messages`"
        )
    layout = _Layout(table, flags, reply_field, needs_reply)
    main = ", ".join(map(repr, dict.fromkeys(layout.main)))
    say(f"{path}: {len(table.rows):,} conversations, in {main}")
    columns, unused = list(dict.fromkeys([*table.columns, *layout.named])), set[str | None]()

    def read(record: Record) -> tuple[str, list[Message]]:
        messages = layout.messages(row := _Row(record))
        unused.update(row.unused_cells)
        return row.where, messages

    yield from (found for _, found in table.each(columns, read, faults))
    advice = ["--text_field", "--pair_field" * (not layout.lists), "--label_field" * needs_reply]
    used = (column for column in columns if column not in unused)
    table.name_unused(used, " or ".join(filter(None, advice)), set() if named is None else named)
