"""Conversations to ids, through a chat template. Only the template can write a special token."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken

from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError, say
from lmsprint.text.cells import structure
from lmsprint.text.replies import PROBE, ignored_fields, joined, last_reply
from lmsprint.text.templates import TOKEN, Record, Template
from lmsprint.text.templates import TemplateRefusal as TemplateRefusal

CHATML_MARKS = "<|im_start|>", "<|im_end|>"
REASONING = "reasoning_content", "thinking", "reasoning"  # transformers' names for one field
SEAM = f"{TOKEN};"  # keeps the texts on its two sides apart, and has no id
Note = tuple[str, str]  # a name in `row_counts`, and what happened
EMPTY = "empty_replies", "replies are empty, and are not scored"
CONTEXT = "context_replies", "replies are marked as context or as undesirable, and are not scored"
UNANSWERED = "unanswered", "conversations end in messages that no reply follows, which are left out"
APART = "split", "conversations become several, as the template rewrites earlier turns"
OTHER_PROMPT = "other_prompt", "replies are rendered with another opening than generation gives"


def chatml(
    user: str = "user", assistant: str = "assistant", end: str = "'<|im_end|>'", space: str = ""
) -> str:
    """The template, with these names for the two roles, this expression after a message, and
    `space` after each mark."""
    names = json.dumps({"system": "system", "user": user, "assistant": assistant})
    start = f"<|im_start|>{space}"
    return (
        "{% for message in messages %}"
        f"{{{{ '{start}' + {names}.get(message.role, message.role) + '\\n' }}}}"
        f"{{{{ message.content + {end} + '{space}\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{start}{assistant}\\n' }}}}{{% endif %}}"
    )


class Message(NamedTuple):
    role: str
    content: str


class Turn(Message):
    """A message with more to it than its text."""

    fields: Mapping[str, Any] = {}  # for the template; a `content` of parts or None stands in
    variables: Mapping[str, Any] = {}  # for the template too, of the whole conversation: `tools`
    scored = True  # if it is a reply

    @classmethod
    def of(cls, message: Message, **changes: Any) -> "Turn":
        turn = cls(*message)
        vars(turn).update(getattr(message, "__dict__", {}), **changes)
        return turn


class Chat:
    """`now` is the time that the template sees."""

    def __init__(self, tokenizer: DecoderTokenizer, now: datetime | None = None):
        self.tokenizer, self.template = tokenizer, Template(tokenizer, now or datetime.now())
        self._forms: dict[str, tuple[bool, bool]] = {}
        self._named: set[str] = set()
        # Only `tokenizers` sees these aliases, which no text can spell. It gives them back as ids.
        self.secret, control = secrets.token_hex(12), tokenizer.control_tokens()
        self.aliased = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
        self.aliased.encode_special_tokens = True
        aliases = {
            i: AddedToken(f"{self.secret}{i};", lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for i, t in control.items()
        }
        seam = SEAM.replace(TOKEN, self.secret)
        self.aliased.add_tokens([*aliases.values(), AddedToken(seam, normalized=False)])
        self.meaning = {self.aliased.token_to_id(t.content): [i] for i, t in aliases.items()}
        self.meaning[self.aliased.token_to_id(seam)] = []
        for i in control.keys() - {tokenizer.unknown}:  # a vocabulary may hold it as a piece too
            self.meaning[i] = tokenizer.encode(control[i].content).tolist()

    def _shows(self, role: str, content: Any) -> bool:
        """Whether the template renders the text of such content, and not its repr."""
        asked = [] if role == "user" else [{"role": "user", "content": "a"}]
        own = [{"role": role, "content": content}]
        text = self.template.attempt(own + asked if role == "system" else asked + own, {})
        return bool(re.search(f"(?<!['\"]){PROBE}", text or ""))

    def _record(self, turn: Turn) -> Record:
        """As transformers hands it to a template, with its content in a form that this takes."""
        if turn.role not in self._forms:
            parts = [{"type": "text", "text": PROBE}]
            self._forms[turn.role] = self._shows(turn.role, PROBE), self._shows(turn.role, parts)
        takes_text, takes_parts = self._forms[turn.role]
        record = self.template.shielded({**turn._asdict(), **turn.fields})
        if isinstance(content := record["content"], str | list):
            text = self.template.shielded(turn.content)
            # Parts that together spell a special token must not reach the template apart.
            apart = isinstance(content, list) and "".join(part["text"] for part in content) == text
            if not (apart and takes_parts):
                only_parts = takes_parts and not takes_text
                record["content"] = [{"type": "text", "text": text}] if only_parts else text
        if reasoning := next((record[name] for name in REASONING if record.get(name)), None):
            record = {"thinking": reasoning, **record, "reasoning_content": reasoning}
        return {name: value for name, value in record.items() if value is not None}

    def _prepared(self, turns: Sequence[Turn]) -> tuple[list[Record], Record, list[str]]:
        """The template's messages and variables, and the names of the fields that it ignores."""
        records = list(map(self._record, turns))
        variables = self.template.shielded({k: v for t in turns for k, v in t.variables.items()})
        names = {name for turn in turns for name in turn.fields}
        # Files follow OpenAI's form, which many templates refuse. They get the nearest that works.
        for parse in (False, True) if "tool_calls" in names else ():
            if self.template.attempt(records, variables) is None:
                records = [self._record(_with_plainer_calls(turn, parse)) for turn in turns]
        names |= variables.keys() & {"tools", "documents"}
        names -= {"content", "tool_calls", *REASONING}
        ignored = list(ignored_fields(self.template, records, variables, sorted(names)))
        if "tool_calls" in ignored:
            raise InputError(
                f"the chat template of {self.tokenizer.name} leaves out tool calls. Remove the "
                "conversations that have them, or put a template that renders `tool_calls` in "
                "the model's folder, as chat_template.jinja"
            )
        return records, variables, ignored

    def _encode(self, text: str) -> list[int]:
        spelled = [text.replace(TOKEN, self.secret)]
        (encoding,) = self.aliased.encode_batch_fast(spelled, add_special_tokens=False)
        return [i for found in encoding.ids for i in self.meaning.get(found, (found,))]

    def _scored(self, parts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        ids: list[int] = []
        scored: list[bool] = []
        before = ""
        for number, part in enumerate(parts):
            # In its context, unless a token would then lie across the border.
            context, both = self._encode(before), self._encode(before + part)
            fits = both[: len(context)] == context
            new = both[len(context) :] if fits else self._encode(SEAM + part)
            ids += new
            scored += [number % 2 == 1] * len(new)
            before = part or before
        return np.array(ids, np.int32), np.array(scored, bool)

    def examples(
        self, messages: Sequence[Message]
    ) -> tuple[list[tuple[np.ndarray, np.ndarray]], list[Note]]:
        """Ids up to a reply's stop token, and which of them are scored: once for most templates,
        and more often for one that rewrites earlier turns. The notes say what is not learned."""
        turns, notes = list(map(Turn.of, messages)), list[Note]()
        ends = [i + 1 for i, turn in enumerate(turns) if turn.role == "assistant"]
        notes += [UNANSWERED] * (len(turns) > max(ends, default=0))
        notes += [CONTEXT for end in ends if not turns[end - 1].scored]
        if not (ends := [end for end in ends if turns[end - 1].scored]):
            return [], notes
        records, variables, ignored = self._prepared(turns[: ends[-1]])
        probe = self._record(Turn("assistant", PROBE))
        found = {end: last_reply(self.template, records[:end], variables, probe) for end in ends}
        replies = [reply for reply in found.values() if reply]
        texts = joined(replies, self.template.written[self.tokenizer.special["eos"]])
        last = max((end for end in ends if found[end]), default=0)
        lost = [*(f"`{name}`" for name in ignored), *_altered(turns[:last], texts)]
        notes += [
            ("altered", f"conversations have {what} that the chat template drops or changes")
            for what in dict.fromkeys(lost)
        ]
        notes += [EMPTY] * (len(ends) - len(replies)) + [APART] * (len(texts) > 1)
        notes += [OTHER_PROMPT for reply in replies if not reply.as_generated]
        return list(map(self._scored, texts)), notes

    def encode(self, messages: Sequence[Message]) -> tuple[np.ndarray, np.ndarray]:
        """Ids up to the last reply's stop token, and which of them belong to a reply."""
        examples, _ = self.examples(messages)
        return examples[-1] if examples else self._scored([])

    def prompt(self, messages: Sequence[Message]) -> np.ndarray:
        """What the model reads before it replies."""
        records, variables, ignored = self._prepared(list(map(Turn.of, messages)))
        for name in sorted(set(ignored) - self._named):
            say(f"warning: the chat template leaves out `{name}`")
            self._named.add(name)
        ids = self._encode(self.template.render(records, variables, reply=True))
        return np.array(ids or [self.tokenizer.opener], np.int64)

    @property
    def stop(self) -> int:
        """The token that ends a reply."""
        ids, _ = self.encode([Message("user", "a"), Message("assistant", "b")])
        if not len(ids):
            raise InputError(f"the chat template of {self.tokenizer.name} leaves replies out")
        return int(ids[-1])


def _with_plainer_calls(turn: Turn, parse: bool) -> Turn:
    """With an empty content in place of none, and with `parse` objects in place of JSON text."""

    def parsed(value: Any, name: str = "") -> Any:
        if parse and name == "arguments":
            return structure(value)
        return {k: parsed(v, k) for k, v in value.items()} if isinstance(value, dict) else value

    if not (calls := turn.fields.get("tool_calls")):
        return turn
    own = {"tool_calls": list(map(parsed, calls)), "content": turn.content}
    return Turn.of(turn, fields={**turn.fields, **own})


def _altered(turns: Sequence[Turn], texts: Sequence[Sequence[str]]) -> Iterator[str]:
    """The kinds of text that do not appear whole."""
    rendered = "".join(part for parts in texts for part in parts)
    for turn in turns:
        own = {name: str(turn.fields.get(name) or "") for name in REASONING}
        for name, text in {"content": turn.content, **own}.items():
            if text.strip() not in rendered:
                yield f"`{name}` from the {turn.role}"
