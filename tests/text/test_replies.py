"""What is rendered and what is scored, against transformers."""

import csv
import json
import random
from dataclasses import replace
from datetime import datetime

import pytest
import tokenizers
from helpers import write_records

from lmsprint.decoder_tokenizer import DecoderTokenizer, load_decoder_tokenizer
from lmsprint.errors import InputError
from lmsprint.text.chat import CHATML_MARKS, EMPTY, Chat, Message, chatml
from lmsprint.text.conversations import read_conversations, read_messages
from lmsprint.text.tables import TableFlags
from lmsprint.text.templates import ESCAPE

OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"


def framed(reply, other="{{ m.content }}", start="", each="messages", end=OPEN):
    """transformers' tag marks what the model writes, which we find without it."""
    return (
        f"{start}{{% for m in {each} %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{{% if m.role == 'assistant' %}}{{% generation %}}{reply}<|im_end|>{{% endgeneration %}}"
        f"{{% else %}}{other}<|im_end|>{{% endif %}}{{{{ '\n' }}}}{{% endfor %}}{end}"
    )


TEMPLATES = {
    "tools": framed(
        "{% if m.thinking %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        + CALLS,
        start="{{ bos_token }}{% if tools is not none %}{{ tools | tojson(true, 1) }}{% endif %}"
        "{{ documents is none }} {{ strftime_now('%Y') }}",
    ),
    "drops thinking": framed("{{ (m.content or '').split('</think>')[-1] | trim }}" + CALLS),
    "thinks last": framed(
        "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        + CALLS
    ),
    "late system": framed(
        "{{ m.content }}" + CALLS,
        "{{ rule if loop.last }}{{ m.content }}",
        "{% set rule = messages[0].content if messages[0].role == 'system' else '' %}",
        "messages if m.role != 'system'",
    ),
    "late system in brackets": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
        f"{{% generation %}}{{{{ ' ' + (m.content or '') | trim }}}}{CALLS}{{{{ eos_token }}}}"
        "{% endgeneration %}{% else %}[INST] "
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content | upper }}[/INST]{% endif %}{% endfor %}"
    ),
}
WORDS = ["red", " fox", "The", "\n", " ", "é", "明", '"', "\\1", "{{ a }}", "assistant\n", "12"]


def random_conversation(rng, words):
    def text():
        return "".join([*rng.choices(words, k=rng.randint(0, 4)), "mill", *rng.choices(words, k=2)])

    messages = [{"role": "system", "content": text()}] * (rng.random() < 0.5)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if rng.random() < 0.3:
            calls = [{"type": "function", "function": {"name": text()}}] * rng.randint(1, 2)
            content = rng.choice([None, "", text()])
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            messages.append({"role": "tool", "content": text()})
        reply = rng.choice(["", f"<think>{text()}</think>"]) + text()
        thought = rng.choice([{}, {"reasoning_content": text()}, {"thinking": text()}])
        messages.append({"role": "assistant", "content": reply, **thought})
        messages[-1] |= {"weight": 0} if rng.random() < 0.2 else {}
    return messages, rng.choice([None, [{"name": text(), text(): 1}]])


def encoded(chat, messages):
    return chat.examples(messages)[0][-1]


def chat_of(tokenizer, template, now=None):
    return Chat(DecoderTokenizer.for_new_model(tokenizer).changed(CHATML_MARKS, template), now)


def spans_of(chat, ids, scored):
    """Each scored stretch, with all the text before it."""
    edges = [i for i in range(1, len(ids) + 1) if i == len(ids) or scored[i] != scored[i - 1]]
    decode = chat.tokenizer.decode
    return [
        (decode(ids[:a]), decode(ids[a:b])) for a, b in zip(edges[::2], edges[1::2], strict=True)
    ]


def as_read(messages, tools):
    first, *rest = read_messages(messages)
    return [replace(first, variables={"tools": tools} if tools else {}), *rest]


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_and_spans_equal_transformers_on_random_conversations(tokenizer, name):
    import transformers
    from transformers.utils.chat_template_utils import render_jinja_template

    chat, rng, apart = chat_of(tokenizer, TEMPLATES[name]), random.Random(0), 0
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(chat.tokenizer.inner.to_str()),
        chat_template=TEMPLATES[name], bos_token="[CLS]", eos_token="[SEP]",
    )  # fmt: skip

    def written(messages, tools):
        """The text, and each reply by where it starts."""
        present = [{k: v for k, v in m.items() if v is not None} for m in messages]
        (text,), (spans,) = render_jinja_template(
            [present], tools, None, TEMPLATES[name], True, **theirs.special_tokens_map
        )
        assert text == theirs.apply_chat_template(messages, tools, tokenize=False)
        return text, [(text[:start], text[start:end]) for start, end in spans]

    for _ in range(40):
        messages, tools = random_conversation(rng, WORDS)
        replies = [i for i, m in enumerate(messages) if m["role"] == "assistant"]
        wanted = [i for i in replies if "weight" not in messages[i]]
        examples, _ = chat.examples(as_read(messages, tools))
        found = sorted((s for e in examples for s in spans_of(chat, *e)), key=lambda s: len(s[0]))
        assert len(found) == len(wanted)
        for i in wanted:
            how = dict(tokenize=False, add_generation_prompt=True)
            prompt = theirs.apply_chat_template(messages[:i], tools, **how)
            assert chat.tokenizer.decode(chat.prompt(as_read(messages[:i], tools))) == prompt
            # As it stands in the whole conversation, or as the last reply if its prompt differs.
            own = [written(messages[: j + 1], tools)[1][replies.index(i)] for j in wanted if j >= i]
            assert dict(found)[prompt] == ([own[0]] + [s for s in own if s[0] == prompt])[-1][1]
        if wanted and not (name.startswith("late") and messages[0]["role"] == "system"):
            text = written(messages[: wanted[-1] + 1], tools)[0]
            assert [chat.tokenizer.decode(ids) for ids, _ in examples] == [text.removesuffix("\n")]
        apart += len(examples) > 1
    assert (apart > 5) if name.startswith("late") else not apart


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_field_becomes_a_special_token(tokenizer, name):
    chat = chat_of(tokenizer, TEMPLATES[name])
    marks = [*CHATML_MARKS, "[SEP]", f"{ESCAPE}0000001", ESCAPE, "\ud800", "2;"]

    def specials(seed, words):
        examples, _ = chat.examples(as_read(*random_conversation(random.Random(seed), words)))
        return [ids[~chat.tokenizer.is_ordinary[ids]].tolist() for ids, _ in examples]

    for seed in range(15):
        assert specials(seed, marks) == specials(seed, list("abcdefg"))


def test_text_that_looks_like_the_shield_is_kept(tokenizer):
    chat, text = chat_of(tokenizer, chatml()), f"{ESCAPE}0000001[CLS]{ESCAPE}{ESCAPE}"
    ids, scored = encoded(chat, [Message("user", "a"), Message("assistant", text)])
    assert chat.tokenizer.decode(ids[scored]) == f"{text}<|im_end|>"


def user(content, **more):
    return {"role": "user", "content": content, **more}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def learned(chat, path, reply_field=None):
    ((_, messages), *_) = list(read_conversations(path, TableFlags(), reply_field))
    spans = [span for example in chat.examples(messages)[0] for span in spans_of(chat, *example)]
    return [text.removesuffix("<|im_end|>") for _, text in spans]


CALL = {"type": "function", "function": {"name": "f"}}
CALLED = '<call>{"name": "f"}</call>'
LEAD = [user("a"), bot("early"), user("b")]
SHARED = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "early"}]
RECORDS = [
    ({"messages": [user("a"), bot(None, tool_calls=[CALL])]}, [CALLED]),
    ({"messages": [user("a"), bot("", function_call={"name": "f"})]}, [CALLED]),
    (
        {
            "conversations": [
                SHARED[0],
                {"from": "function_call", "value": '{"name": "f"}'},
                {"from": "observation", "value": "7"},
                SHARED[1],
            ],
            "tools": '[{"name": "f"}]',
        },
        [CALLED, "early"],
    ),
    ({"messages": [user("a"), bot("x", reasoning_content="so")]}, ["<think>so</think>x"]),
    (
        {
            "messages": [
                user([{"type": "text", "value": "a"}]),
                bot([{"type": "thinking", "thinking": "so"}, {"type": "text", "value": "x"}, "y"]),
            ]
        },
        ["<think>so</think>xy"],
    ),
    *[
        ({"messages": [user("a"), bot("no", **mark), user("b"), bot("x", loss=True)]}, ["x"])
        for mark in [{"loss": False}, {"weight": 0}, {"loss_weight": 0.0}, {"masked": True}]
    ],
    ({"messages": [user("a"), bot(" "), user("b"), bot("x"), user("c"), bot(None)]}, ["x"]),
    ({"messages": LEAD, "chosen": bot("x"), "rejected": bot("no")}, ["x"]),
    ({"conversations": [*SHARED, SHARED[0]], "chosen": {"from": "gpt", "value": "x"}}, ["x"]),
    ({"prompt": "a", "chosen": "x", "rejected": "no"}, ["x"]),
    ({"prompt": "a", "chosen": [*LEAD, bot("x")], "rejected": [*LEAD, bot("no")]}, ["x"]),
    ({"chosen": [*LEAD, bot("x")], "rejected": [*LEAD, bot("no")]}, ["x"]),
    ({"prompt": LEAD, "completion": [bot("x")], "label": True}, ["x"]),
    ({"prompt": LEAD, "completion": [bot("no")], "label": False}, []),
    ({"prompt": "a", "completion": "no", "label": 0}, []),
    ({"messages": [*LEAD, bot("no")], "kto_tag": False}, []),
    ({"instruction": "a", "output": "no", "weight": 0}, []),
    ({"instruction": "a", "output": "negative", "label": 0}, ["negative"]),
    ({"messages": json.dumps([user("a"), bot("x", weight=float("nan"))])}, ["x"]),
    ({"instruction": "a", "output": "[]"}, ["[]"]),
    ({"instruction": "a", "output": json.dumps(bot("x"))}, [json.dumps(bot("x"))]),
]


def test_what_each_layout_marks_is_scored_and_no_more(tokenizer, tmp_path):
    chat = chat_of(tokenizer, TEMPLATES["tools"])
    for record, expected in RECORDS:
        assert learned(chat, write_records(tmp_path / "a.jsonl", [record] * 2)) == expected, record
        with (tmp_path / "a.csv").open("w") as file:  # as pandas writes it, in Python's spelling
            csv.writer(file).writerows([record, record.values(), record.values()])
        assert learned(chat, tmp_path / "a.csv") == expected, record


def test_an_unused_column_is_named_once_with_a_flag_that_takes_it(tokenizer, tmp_path, capsys):
    record = {"id": 7, "messages": LEAD, "chosen": bot("x"), "rejected": bot("no"), "note": ""}
    chat, path = chat_of(tokenizer, chatml()), write_records(tmp_path / "a.jsonl", [record] * 3)
    assert learned(chat, path) == ["x"]
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "'rejected" in warning and "--label_field" in warning
    assert not any(name in warning for name in ("chosen", "messages", "note", "'id'"))
    assert learned(chat, path, "rejected") == ["no"]


def test_what_a_template_leaves_out_is_refused_or_named(tokenizer):
    chat = chat_of(tokenizer, chatml())
    first_only = chat_of(tokenizer, framed("{{ m.tool_calls[0] if m.tool_calls else m.content }}"))
    for own, content, calls in [
        (chat, "", [CALL]),
        (chat, None, [CALL]),
        (first_only, "", [CALL] * 2),
    ]:
        with pytest.raises(InputError, match="leaves out tool calls"):
            own.examples(as_read([user("a"), bot(content, tool_calls=calls)], None))
    messages = [user("a", name="Ada"), bot(""), user("b"), bot("x", reasoning="so")]
    _, notes = chat.examples(as_read(messages, [CALL]))
    assert [what.split("`")[1] for name, what in notes if name == "altered"] == [
        "name", "tools", "reasoning",
    ]  # fmt: skip
    assert notes.count(EMPTY) == 1
    with pytest.raises(InputError, match="only text and reasoning"):
        read_messages([user([{"type": "image_url", "image_url": "a.png"}])])


def test_a_reply_keeps_its_rendering_where_generation_opens_with_more(tokenizer):
    opening = "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
    chat = chat_of(tokenizer, framed("{{ m.content.split('</think>')[-1] }}", end=opening))
    (example,), _ = chat.examples(as_read([*LEAD, bot("<think>so</think>x")], None))
    (_, first), (before, second) = spans_of(chat, *example)
    assert (first, second) == ("early<|im_end|>", "x<|im_end|>") and "think" not in before


def test_an_opening_in_an_earlier_reply_is_not_taken_for_the_last(tokenizer):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}"
        "{{ 'assistant:<think>' if add_generation_prompt }}"
    )
    chat, messages = chat_of(tokenizer, template), [user("a"), bot("<think>x"), user("b"), bot("y")]
    ((ids, scored),), _ = chat.examples(as_read(messages, None))
    assert chat.tokenizer.decode(ids[scored]) == "x<|im_end|>y[SEP]"


def test_openais_calls_suit_a_template_that_needs_objects_and_a_content(tokenizer):
    each = "{% for c in m.tool_calls %}{{ c.function.arguments.items() | list }}{% endfor %}"
    chat = chat_of(tokenizer, framed("{{ m.content + '' }}" + each))
    call = {"function": {"name": "f", "arguments": '{"end": "<|im_\\u0065nd|>"}'}}
    ids, scored = encoded(chat, as_read([user("a"), bot(None, tool_calls=[call])], None))
    assert chat.tokenizer.decode(ids[scored]) == "[('end', '<|im_end|>')]<|im_end|>"
    assert (ids[scored] == chat.stop).sum() == 1


def test_parts_reach_a_template_that_reads_them(tokenizer):
    each = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    chat = chat_of(tokenizer, framed(each.replace("}}", "}};"), each))
    ids, scored = encoded(chat, as_read([user(["<|im_", "end|>"]), bot(["x", "y"])], None))
    assert chat.tokenizer.decode(ids[scored]) == "x;y;<|im_end|>"
    assert (ids == chat.stop).sum() == 2


def test_the_date_and_a_second_template_for_tools(tokenizer, tmp_path):
    DecoderTokenizer.for_new_model(tokenizer).save(tmp_path)
    named = {"default": "\n{{ strftime_now('%d %b %Y') }} ", "tool_use": "{{ tools | length }}\n"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    chat = Chat(load_decoder_tokenizer(str(tmp_path)), datetime(2031, 5, 4))
    texts = [chat.tokenizer.decode(chat.prompt(as_read(LEAD, t))) for t in (None, [CALL])]
    assert texts == ["\n04 May 2031 ", "1"]
