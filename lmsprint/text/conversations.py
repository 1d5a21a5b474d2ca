"""Conversations from files, in the layouts in which people keep them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.text.chat import Message
from lmsprint.text.readers import without_surrogates
from lmsprint.text.tables import Table, TableFlags, plain_name, read_table

TURN_FIELDS = "messages", "conversations", "conversation"
PROMPT_FIELDS = "instruction", "prompt", "question", "input"
CONTEXT_FIELDS = "context", "input"
REPLY_FIELDS = "output", "response", "completion", "answer"
ROLES = {
    **dict.fromkeys(["user", "human", "prompter", "question"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "answer"], "assistant"),
    **{role: role for role in ("system", "tool")},
}


def _message(turn: Any, where: str) -> Message:
    fields = {plain_name(k): v for k, v in turn.items()} if isinstance(turn, Mapping) else {}
    role = fields.get("role") or fields.get("from")
    content = next(
        (fields[k] for k in ("content", "value", "text") if fields.get(k) is not None), None
    )
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(role, str) or not isinstance(content, str | int | float):
        raise InputError(
            f"{where}: a message needs a `role` and a `content` of text, or `from` and `value`; "
            f"found {str(turn)[:60]}"
        )
    if fields.get("weight") not in (None, 1) and ROLES.get(role.lower()) == "assistant":
        raise InputError(
            f"{where}: a reply's `weight` is not implemented, as all are learned; remove the "
            "reply or the field"
        )
    if (name := ROLES.get(role.strip().lower())) is None:
        raise InputError(
            f"{where}: the role {role[:30]!r} is unknown; use system, user or assistant"
        )
    return Message(name, without_surrogates(str(content)))


def _turns(value: Any, where: str) -> list[Message]:
    if isinstance(value, str):  # a spreadsheet's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise InputError(f"{where}: expected a list of messages, not {str(value)[:40]!r}")
    return [_message(turn, where) for turn in value]


def _first_filled(table: Table, names: tuple[str, ...]) -> list[tuple[str, str]]:
    """For each row, the first of these columns that has text, and that text."""
    columns = {column: table.texts(column) for name in names if (column := table.find(name))}
    return [
        next(
            ((name, texts[row]) for name, texts in columns.items() if texts[row].strip()), ("", "")
        )
        for row in range(len(table.rows))
    ]


def read_conversations(
    path: Path, flags: TableFlags, reply_field: str | None = None, needs_reply: bool = True
) -> Iterator[tuple[str, list[Message]]]:
    """Each with its place. Layouts may be mixed in one file. A prompt's context follows it."""
    known = *TURN_FIELDS, *PROMPT_FIELDS, *CONTEXT_FIELDS, *REPLY_FIELDS
    table = read_table(path, flags, [*known, reply_field or "system"])
    if table.find("role", "from") and not table.find(*known) and not flags.text_field:
        raise InputError(
            f"{path} holds one message a row; join each thread into one row with a list `messages`"
        )

    def fields(given: str | None, flag: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        return (table.require(given, flag),) if given else usual

    usual = PROMPT_FIELDS if needs_reply else (*PROMPT_FIELDS, "text")
    prompt_fields = fields(flags.text_field, "--text_field", usual)
    reply_fields = fields(reply_field, "--label_field", REPLY_FIELDS)
    lists = [] if flags.text_field else [c for name in TURN_FIELDS if (c := table.find(name))]
    if not lists and not table.find(*prompt_fields):
        raise table.lacks("`messages` and no column of prompts", "--text_field")
    if not lists and needs_reply and not table.find(*reply_fields):
        raise table.lacks("column of replies", "--label_field")
    context_fields = fields(flags.pair_field, "--pair_field", CONTEXT_FIELDS)
    halves = [
        table.values(c) for names in (prompt_fields, reply_fields) if (c := table.find(*names))
    ]
    if not lists and isinstance(halves[0][0], list):  # a prompt and a completion, each of messages
        for row, parts in enumerate(zip(*halves, strict=True)):
            yield table.where(row), [m for part in parts for m in _turns(part, table.where(row))]
        return
    used = lists or [
        c for names in (prompt_fields, context_fields, reply_fields) if (c := table.find(*names))
    ]
    say(
        f"{path}: {len(table.rows):,} conversations, in {', '.join(map(repr, dict.fromkeys(used)))}"
    )

    turns = [table.values(column) for column in lists]
    histories = table.values(column) if (column := table.find("history")) else None
    columns = ("system", "system_prompt"), prompt_fields, context_fields, reply_fields
    for row, cells in enumerate(zip(*(_first_filled(table, c) for c in columns), strict=True)):
        (_, system), prompt, context, (_, reply) = cells
        where = table.where(row)
        if listed := next((values[row] for values in turns if values[row]), None):
            messages = _turns(listed, where)
        else:
            asked = "\n\n".join(text for _, text in dict.fromkeys([prompt, context]) if text)
            earlier = _history(histories[row], where) if histories and histories[row] else []
            messages = [*earlier, Message("user", asked), Message("assistant", reply)]
        if system and not any(message.role == "system" for message in messages):
            messages = [Message("system", system), *messages]
        yield where, messages


def _history(pairs: Any, where: str) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError(f"{where}: `history` must be a list of [prompt, reply] pairs")
    return [
        _message({"role": role, "content": text}, where)
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
