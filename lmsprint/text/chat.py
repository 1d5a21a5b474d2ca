"""Conversations to ids, through a chat template. Only the template can write a special token."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken

from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError, say
from lmsprint.text.records import structure
from lmsprint.text.templates import (
    PROBE,
    TOKEN,
    Record,
    Template,
    ignored_fields,
    last_reply,
    merge_replies,
)

CHATML_MARKS = "<|im_start|>", "<|im_end|>"
REASONING = "reasoning_content", "thinking", "reasoning"  # transformers' names for one field
BOUNDARY = f"{TOKEN};"  # a placeholder with no id, across which no tokens merge
Scored = tuple[np.ndarray, np.ndarray]  # ids, and which of them belong to a reply
Note = tuple[str, str]  # a key of result.json's `row_counts`, and the warning's text
EMPTY = "empty_replies", "replies are empty, and are not scored"
CONTEXT = "context_replies", "replies are marked as context or as undesirable, and are not scored"
UNANSWERED = "unanswered", "conversations end in messages that no reply follows, which are left out"
SPLIT = "split", "conversations become several, as the template rewrites earlier turns"
OTHER_PROMPT = "other_prompt", "replies are rendered with another opening than generation gives"


def chatml(
    user: str = "user", assistant: str = "assistant", end: str = "'<|im_end|>'", space: str = ""
) -> str:
    """The ChatML template. `user` and `assistant` name the two roles, `end` is the Jinja expression
    after a message, and `space` follows each special token."""
    names = json.dumps({"system": "system", "user": user, "assistant": assistant})
    start = f"<|im_start|>{space}"
    return (
        "{% for message in messages %}"
        f"{{{{ '{start}' + {names}.get(message.role, message.role) + '\\n' }}}}"
        f"{{{{ message.content + {end} + '{space}\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{start}{assistant}\\n' }}}}{{% endif %}}"
    )


@dataclass(frozen=True)
class Message:
    """Two messages are equal if their roles and texts are."""

    role: str
    content: str
    # Further fields for the template. A `content` among them (parts, or None) replaces the text.
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # The template's variables for the whole conversation, such as `tools`.
    variables: Mapping[str, Any] = field(default_factory=dict, compare=False)
    scored: bool = field(default=True, compare=False)  # whether a reply counts in the loss


class Chat:
    """Encodes conversations for one tokenizer. `now` is the date that the template sees."""

    def __init__(self, tokenizer: DecoderTokenizer, now: datetime | None = None):
        self.tokenizer, self.template = tokenizer, Template(tokenizer, now or datetime.now())
        self._content_forms: dict[str, tuple[bool, bool]] = {}
        self._warned: set[str] = set()
        self.longest_token = max(16, *map(len, tokenizer.inner.get_vocab()))  # in characters
        # A copy of the tokenizer has a random alias for each special token, which no text can
        # spell. `ids_of` maps the copy's ids back to the real ones.
        self.secret, control = secrets.token_hex(12), tokenizer.control_tokens()
        self.aliased = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
        self.aliased.encode_special_tokens = True
        aliases = {
            i: AddedToken(f"{self.secret}{i};", lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for i, t in control.items()
        }
        boundary = BOUNDARY.replace(TOKEN, self.secret)
        self.aliased.add_tokens([*aliases.values(), AddedToken(boundary, normalized=False)])
        self.ids_of = {self.aliased.token_to_id(t.content): [i] for i, t in aliases.items()}
        self.ids_of[self.aliased.token_to_id(boundary)] = []
        for i in control.keys() - {tokenizer.unknown}:  # plain text may encode to this id
            self.ids_of[i] = tokenizer.encode(control[i].content).tolist()

    def _shows(self, role: str, content: Any) -> bool:
        """Whether the template renders the text of such content, and not its repr."""
        asked = [] if role == "user" else [{"role": "user", "content": "a"}]
        own = [{"role": role, "content": content}]
        text = self.template.try_render(own + asked if role == "system" else asked + own, {})
        return bool(re.search(f"(?<!['\"]){PROBE}", text or ""))

    def _record(self, message: Message) -> Record:
        """The message as transformers hands it to a template. Its content is a string or a list of
        parts, whichever this template takes."""
        role = message.role
        if role not in self._content_forms:
            parts = [{"type": "text", "text": PROBE}]
            self._content_forms[role] = self._shows(role, PROBE), self._shows(role, parts)
        takes_text, takes_parts = self._content_forms[role]
        record = self.template.escaped({"role": role, "content": message.content, **message.fields})
        if isinstance(content := record["content"], str | list):
            text = self.template.escaped(message.content)
            # Parts that together spell a special token must not reach the template apart.
            apart = isinstance(content, list) and "".join(part["text"] for part in content) == text
            if not (apart and takes_parts):
                only_parts = takes_parts and not takes_text
                record["content"] = [{"type": "text", "text": text}] if only_parts else text
        if reasoning := next((record[name] for name in REASONING if record.get(name)), None):
            record = {"thinking": reasoning, **record, "reasoning_content": reasoning}
        return {name: value for name, value in record.items() if value is not None}

    def _prepared(self, messages: Sequence[Message]) -> tuple[list[Record], Record, list[str]]:
        """The template's messages and variables, and the names of the fields that it ignores."""
        records = list(map(self._record, messages))
        variables = self.template.escaped({k: v for t in messages for k, v in t.variables.items()})
        names = {name for message in messages for name in message.fields}
        # Many templates refuse tool calls in OpenAI's form, so simpler forms are tried in turn.
        for parse in (False, True) if "tool_calls" in names else ():
            if self.template.try_render(records, variables) is None:
                records = [
                    self._record(_simplify_tool_calls(message, parse)) for message in messages
                ]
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
        return [i for found in encoding.ids for i in self.ids_of.get(found, (found,))]

    def _ids_and_mask(self, parts: Sequence[str], most: int) -> Scored:
        """Encodes parts that alternate between context and reply, until it has `most` tokens."""
        ids: list[int] = []
        scored: list[bool] = []
        before = ""
        for number, part in enumerate(parts):
            if len(ids) >= most:
                break
            part = part[: most * self.longest_token]
            # Encode a part after the one before it, unless a token would then span the two.
            context, both = self._encode(before), self._encode(before + part)
            fits = both[: len(context)] == context
            new = both[len(context) :] if fits else self._encode(BOUNDARY + part)
            ids += new
            scored += [number % 2 == 1] * len(new)
            before = part or before
        return np.array(ids, np.int32), np.array(scored, bool)

    def examples(
        self, messages: Sequence[Message], most: int = 2**31
    ) -> tuple[list[Scored], list[Note]]:
        """Training examples, each up to a reply's stop token, or to some way past `most` tokens.
        Most templates give one example, and a template that rewrites earlier turns gives several.
        The notes say what is not learned."""
        notes: list[Note] = []
        ends = [i + 1 for i, message in enumerate(messages) if message.role == "assistant"]
        if len(messages) > max(ends, default=0):
            notes.append(UNANSWERED)
        notes += [CONTEXT for end in ends if not messages[end - 1].scored]
        if not (ends := [end for end in ends if messages[end - 1].scored]):
            return [], notes
        records, variables, ignored = self._prepared(messages[: ends[-1]])
        probe = self._record(Message("assistant", PROBE))
        found = {end: last_reply(self.template, records[:end], variables, probe) for end in ends}
        replies = [reply for reply in found.values() if reply]
        texts = merge_replies(replies, self.template.placeholders[self.tokenizer.special["eos"]])
        last = max((end for end in ends if found[end]), default=0)
        lost = [*(f"`{name}`" for name in ignored), *_altered(messages[:last], texts)]
        notes += [
            ("altered", f"conversations have {what} that the chat template drops or changes")
            for what in dict.fromkeys(lost)
        ]
        notes += [EMPTY] * (len(ends) - len(replies))
        if len(texts) > 1:
            notes.append(SPLIT)
        notes += [OTHER_PROMPT for reply in replies if not reply.as_generated]
        return [self._ids_and_mask(parts, most) for parts in texts], notes

    def prompt(self, messages: Sequence[Message]) -> np.ndarray:
        """The ids of the conversation and the generation prompt."""
        records, variables, ignored = self._prepared(messages)
        for name in sorted(set(ignored) - self._warned):
            say(f"warning: the chat template leaves out `{name}`")
            self._warned.add(name)
        ids = self._encode(self.template.render(records, variables, reply=True))
        return np.array(ids or [self.tokenizer.bos_id], np.int64)

    @property
    def stop(self) -> int:
        """The token that ends a reply."""
        examples, _ = self.examples([Message("user", "a"), Message("assistant", "b")])
        if not examples:
            raise InputError(f"the chat template of {self.tokenizer.name} leaves replies out")
        return int(examples[-1][0][-1])


def _simplify_tool_calls(message: Message, parse: bool) -> Message:
    """Gives a tool call an empty content in place of None. With `parse`, also turns its arguments
    from JSON text into objects."""

    def parsed(value: Any, name: str = "") -> Any:
        if parse and name == "arguments":
            return structure(value)
        return {k: parsed(v, k) for k, v in value.items()} if isinstance(value, dict) else value

    if not (calls := message.fields.get("tool_calls")):
        return message
    own = {"tool_calls": list(map(parsed, calls)), "content": message.content}
    return replace(message, fields={**message.fields, **own})


def _altered(messages: Sequence[Message], texts: Sequence[Sequence[str]]) -> Iterator[str]:
    """Names each kind of text in the messages that does not appear whole in the rendering."""
    rendered = "".join(part for parts in texts for part in parts)
    for message in messages:
        own = {name: str(message.fields.get(name) or "") for name in REASONING}
        for name, text in {"content": message.content, **own}.items():
            if text.strip() not in rendered:
                yield f"`{name}` from the {message.role}"
