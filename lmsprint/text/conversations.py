"""Conversations from files, in the layouts in which people keep them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.text.cells import has_content, structure
from lmsprint.text.chat import Message, Turn
from lmsprint.text.messages import holds_messages, read_message, read_messages, truth
from lmsprint.text.tables import Faults, Record, Table, TableFlags, open_table, plain_name

TURN_FIELDS = "messages", "conversations", "conversation"
PROMPT_FIELDS = "instruction", "prompt", "question", "input"
CONTEXT_FIELDS = "context", "input"
REPLY_FIELDS = "output", "response", "completion", "answer", "chosen"
ROW_MARKS = "kto_tag", "desirable", "weight", "loss", "loss_weight"
VARIABLES = {"tools": list, "documents": list, "chat_template_kwargs": dict}


def _is_filled(cell: Any) -> bool:
    """The text `[]` may well be a reply."""
    if isinstance(cell, str):
        return bool(cell.strip())
    return bool(cell) if isinstance(cell, list | dict) else has_content(cell)


class _Row:
    """Its cells that hold something, and have not been used."""

    def __init__(self, record: Record):
        self.record, self.where = record, record.where
        self.left = {name: cell for name, cell in record.cells.items() if _is_filled(cell)}

    def first(self, columns: Sequence[str]) -> str | None:
        return next((column for column in columns if column in self.left), None)

    def take(self, columns: Sequence[str]) -> Any:
        return None if (column := self.first(columns)) is None else self.left.pop(column)

    def text(self, columns: Sequence[str]) -> str:
        column = self.first(columns)
        self.take(columns)
        return self.record.text(column)


def _as_context(messages: Sequence[Message]) -> list[Message]:
    return [Turn.of(m, scored=False) if m.role == "assistant" else m for m in messages]


def _history(pairs: Any, where: str) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(p, list | tuple) for p in pairs):
        return read_messages(pairs, where)
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"{where}: `history` must be a list of [prompt, reply] pairs")
    return [
        read_message({"role": role, "content": text}, where)
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


class _Layout:
    """Which columns may play each part. In a row, the first that holds something does."""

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
        self.named = [*self.prompts, *self.contexts, *self.replies]  # nested fields among them
        self.chosen = self.replies if reply else find("chosen")  # these follow any conversation
        self.systems, self.histories = find("system", "system_prompt"), find("history")
        self.variables = {c: (name, kind) for name, kind in VARIABLES.items() for c in find(name)}
        self.marks = find(*ROW_MARKS)
        for column in find("label"):  # KTO's, unless it may be a class
            labels = (str(cell).strip() for cell in table.cells(column) if has_content(cell))
            numbers = bool(find("completion"))
            if all(truth(label) is not None and (numbers or label.isalpha()) for label in labels):
                self.marks.append(column)
        self.main = self.lists or [*self.prompts[:1], *self.contexts[:1], *self.replies[:1]]
        if not self.lists and not any(holds_messages(next(table.cells(c))) for c in self.main):
            if not self.prompts:
                raise table.lacks("`messages` and no column of prompts", "--text_field")
            if needs_reply and not self.replies:
                raise table.lacks("column of replies", "--label_field")

    def _reply(self, row: _Row, columns: Sequence[str], may_be_json: bool) -> list[Message]:
        value = row.left.get(row.first(columns))
        value = structure(value) if may_be_json else value
        value = [value] if isinstance(value, Mapping) else value
        if isinstance(value, list) and holds_messages(value):
            row.take(columns)
            return read_messages(value, row.where)
        return [Message("assistant", row.text(columns))]

    def _exchange(self, row: _Row) -> list[Message]:
        """Replies that only lead up to a completion, or to a chosen reply, are context."""
        whole = row.first(self.lists) is not None
        listed = whole or holds_messages(row.left.get(row.first(self.prompts)))
        asked = read_messages(row.take([*self.lists, *self.prompts]), row.where) if listed else []
        answered = whole and [message.role for message in asked[-1:]] == ["assistant"]
        column = row.first(replies := self.chosen if answered else self.replies)
        if listed and column is None:
            return asked
        leads_up = listed or plain_name(column or "") == "chosen"
        if (reply := self._reply(row, replies, leads_up)) == asked:
            return asked
        if reply[0].role in ("system", "user") and (not asked or asked[0] in reply):
            last = max((i for i, m in enumerate(reply) if m.role == "user"), default=0)
            return _as_context(reply[:last]) + reply[last:]  # it holds its own prompt
        if answered:
            asked.pop()
        elif not listed:
            texts = row.text(self.prompts), row.text(self.contexts)
            asked = _history(structure(row.take(self.histories) or []), row.where)
            asked.append(Message("user", "\n\n".join(filter(None, texts))))
        return (_as_context(asked) if leads_up else asked) + reply

    def messages(self, row: _Row) -> list[Message]:
        messages = self._exchange(row)
        if row.first(self.systems) and not any(m.role == "system" for m in messages):
            messages.insert(0, Message("system", row.text(self.systems)))
        marks = [column for column in self.marks if truth(row.left.get(column)) is not None]
        if not all([truth(row.left.pop(column)) for column in marks]):
            messages = _as_context(messages)
        variables: dict[str, Any] = {}
        for column, (name, kind) in self.variables.items():
            if isinstance(value := structure(row.left.get(column)), kind) and messages:
                del row.left[column]
                variables |= value if isinstance(value, dict) else {name: value} if value else {}
        return [Turn.of(messages[0], variables=variables), *messages[1:]] if variables else messages


def read_conversations(
    path: Path,
    flags: TableFlags,
    reply_field: str | None = None,
    needs_reply: bool = True,
    named: set[str] | None = None,
    faults: Faults | None = None,
) -> Iterator[tuple[str, list[Message]]]:
    """Each with its place. Layouts may be mixed in one file. A prompt's context follows it.
    Unused columns are reported, but for those in `named`, which gains them. With `faults`, a
    bad row is noted there by its line, and passed over."""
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
        unused.update(row.left)
        return row.where, messages

    yield from (found for _, found in table.each(columns, read, faults))
    takers = ["--text_field", "--pair_field" * (not layout.lists), "--label_field" * needs_reply]
    used = (column for column in columns if column not in unused)
    table.name_unused(used, " or ".join(filter(None, takers)), set() if named is None else named)
