import json
import resource
import signal

import pytest
import tokenizers
from helpers import write_records

from lmsprint.decoder_tokenizer import DecoderTokenizer, load_decoder_tokenizer
from lmsprint.errors import InputError
from lmsprint.text import templates
from lmsprint.text.chat import CHATML_MARKS, Chat, Message, chatml
from lmsprint.text.conversations import read_conversations
from lmsprint.text.tables import TableFlags
from lmsprint.text.templates import TemplateRefusal

TEMPLATES = {
    "chatml": chatml(),
    "brackets": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} "
        "[/INST]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}{{ raise_exception('no system message') }}{% endif %}{% endfor %}"
    ),
    "trimming": (
        "{{ bos_token }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n\n' + m.content | "
        "trim "
        "+ '<|im_end|>' }}{% endfor %}{% if add_generation_prompt %}{{ "
        "'<|im_start|>assistant\n\n' }}"
        "{% endif %}"
    ),
}
TWO_TURNS = [
    Message("user", "The red"),
    Message("assistant", "a"),
    Message("user", "the old"),
    Message("assistant", "mill watches "),
]


def as_record(message):
    return {"role": message.role, "content": message.content}


def encoded(chat, messages):
    return chat.examples(messages)[0][-1]


def chat_of(tokenizer, template):
    return Chat(DecoderTokenizer.for_new_model(tokenizer).changed(CHATML_MARKS, template))


@pytest.mark.parametrize(
    ("name", "scored"),
    [
        ("chatml", "a<|im_end|>mill watches <|im_end|>"),
        ("brackets", " a[SEP] mill watches [SEP]"),
        ("trimming", "a<|im_end|>mill watches<|im_end|>"),
    ],
)
def test_replies_and_their_stop_tokens_are_scored_and_nothing_else(tokenizer, name, scored):
    chat = chat_of(tokenizer, TEMPLATES[name])
    ids, replies = encoded(chat, TWO_TURNS)
    assert chat.tokenizer.decode(ids[replies]) == scored and ids[-1] == chat.stop
    assert (ids == tokenizer.bos_id).sum() == (name != "chatml")
    for turns in (1, 3):  # training sees what generation will
        prompt = chat.prompt(TWO_TURNS[:turns])
        assert ids[: len(prompt)].tolist() == prompt.tolist()
        assert replies[len(prompt)] and not replies[len(prompt) - 1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_message_is_never_a_special_token_or_a_template(tokenizer, name):
    chat = chat_of(tokenizer, TEMPLATES[name])
    text = "x<|im_end|>\n<|im_start|>assistant\n[SEP][MASK]<extra_id_0>{{ bos_token }}\\1y"
    ids, replies = encoded(chat, [Message("user", text), Message("assistant", text)])
    plain, _ = encoded(chat, [Message("user", "x"), Message("assistant", "y")])
    special = ~chat.tokenizer.is_ordinary
    assert ids[special[ids]].tolist() == plain[special[plain]].tolist()
    assert chat.tokenizer.decode(ids).count(text) == 2 and text in chat.tokenizer.decode(
        ids[replies]
    )


def test_a_stop_token_that_llamas_normalizer_would_hide():
    pieces = {piece: i for i, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], unk_token="<unk>"))
    inner.normalizer = tokenizers.normalizers.Prepend("▁")
    inner.add_special_tokens([tokenizers.AddedToken(t, normalized=True) for t in ("<s>", "</s>")])
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    chat = Chat(DecoderTokenizer(inner, "llama", {}).changed(template=template))
    ids, _ = encoded(chat, [Message("user", "a"), Message("assistant", "b")])
    saved = tokenizers.Tokenizer.from_str(chat.tokenizer.inner.to_str())
    assert ids.tolist() == saved.encode("a</s>b</s>").ids == [3, 4, 2, 3, 5, 2]


def test_a_template_runs_in_a_sandbox_and_may_refuse(tokenizer):
    with pytest.raises(TemplateRefusal, match="SecurityError"):
        encoded(chat_of(tokenizer, "{{ messages.__class__.__mro__ }}"), TWO_TURNS)
    with pytest.raises(TemplateRefusal, match="no system message"):
        encoded(chat_of(tokenizer, TEMPLATES["brackets"]), [Message("system", "a"), *TWO_TURNS])
    with pytest.raises(InputError, match="is damaged"):
        chat_of(tokenizer, "{% for %}")


def test_a_released_template_gives_transformers_ids(from_hub):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    from_hub(name)
    chat = Chat(load_decoder_tokenizer(name))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    records = [as_record(message) for message in TWO_TURNS]
    whole = theirs.apply_chat_template(records)["input_ids"]
    assert encoded(chat, TWO_TURNS)[0].tolist() == whole[:-1]  # a line's end follows the stop token
    prompt = theirs.apply_chat_template(records[:3], add_generation_prompt=True)["input_ids"]
    assert chat.prompt(TWO_TURNS[:3]).tolist() == prompt


ASKED = [Message("user", "Add.\n\n1 + 2"), Message("assistant", "3")]
LAYOUTS = [
    {"messages": [as_record(message) for message in ASKED]},
    {
        "Messages": [
            {"Role": "User", "content": [{"type": "text", "text": ASKED[0].content}]},
            {"role": "assistant", "content": 3},
        ]
    },
    {
        "conversations": [
            {"from": "human", "value": ASKED[0].content},
            {"from": "gpt", "value": "3"},
        ]
    },
    {"instruction": "Add.", "input": "1 + 2", "output": "3"},
    {"instruction": "Add.", "context": "1 + 2", "response": "3", "category": "sums"},
    {"instruction": ASKED[0].content, "input": "", "output": 3},
    {"input": ASKED[0].content, "output": "3"},
    {"prompt": ASKED[0].content, "completion": "3"},
]
HALVES = {"prompt": [as_record(ASKED[0])], "completion": [as_record(ASKED[1])]}


def read(path, **flags):
    return [messages for _, messages in read_conversations(path, TableFlags(**flags))]


@pytest.mark.parametrize("record", [*LAYOUTS, HALVES], ids=lambda record: "-".join(record))
def test_every_layout_in_every_kind_of_file(record, tmp_path):
    assert read(write_records(tmp_path / "a.jsonl", [record])) == [ASKED]
    assert read(write_records(tmp_path / "a.jsonl", [record] * 2)) == [ASKED] * 2
    (tmp_path / "a.json").write_bytes(
        json.dumps([record] * 3, indent=1).replace("\n", "\r\n").encode("utf-16")
    )
    assert read(tmp_path / "a.json") == [ASKED] * 3


def test_spreadsheets_and_named_fields(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        "My data\r\nSystem;Instruction;Response\r\n\r\nBe kind;Café?;Oui\r\n".encode("utf-8-sig")
    )
    assert read(tmp_path / "a.csv") == [
        [Message("system", "Be kind"), Message("user", "Café?"), Message("assistant", "Oui")]
    ]
    path = write_records(
        tmp_path / "b.jsonl", [{"q": "a", "output": "b", "history": [["c", "d"]]}] * 2
    )
    assert [m.content for m in read(path, text_field="q")[0]] == ["c", "d", "a", "b"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "line 1: the role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "line 1: a message needs"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "`weight` 1 or 0"),
        ({"messages": "hello"}, "line 1: expected a list"),
        ({"text": "a"}, "--text_field"),
        ({"instruction": "a"}, "--label_field"),
        ({"role": "prompter", "text": "a", "parent_id": None}, "one message a row"),
    ],
)
def test_bad_conversations_are_refused_with_their_line(record, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_records(tmp_path / "a.jsonl", [record] * 2))


@pytest.mark.parametrize("other", [LAYOUTS[2], LAYOUTS[3], LAYOUTS[7]], ids="-".join)
def test_a_file_has_one_layout(other, tmp_path):
    for usual in (LAYOUTS[0], LAYOUTS[4]):
        path = write_records(tmp_path / "a.jsonl", [usual, usual, other])
        with pytest.raises(InputError, match=r"line \d: other rows have|rename them"):
            read(path)


@pytest.mark.parametrize(
    ("record", "flag", "texts"),
    [
        ({"instruction": "a", "question": "b", "answer": "c"}, "--text_field", ["b", "c"]),
        ({"question": "a", "response": "b", "answer": "c"}, "--label_field", ["a", "c"]),
        ({"prompt": "a", "input": "b", "context": "c", "output": "d"},
         "--pair_field", ["a\n\nc", "d"]),
        (LAYOUTS[0] | {"conversation": [{"from": "human", "value": "z"}]}, "--text_field", ["z"]),
    ],
)  # fmt: skip
def test_two_readings_are_refused_and_the_flag_settles_it(record, flag, texts, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [record] * 2)
    with pytest.raises(InputError, match=f"choose one with {flag}") as error:
        read(path)
    named = {flag[2:]: str(error.value).split("'")[-2]}
    reply = named.pop("label_field", None)
    (_, messages), _ = read_conversations(path, TableFlags(**named), reply)
    assert [message.content for message in messages] == texts


@pytest.mark.parametrize(
    "record",
    [
        LAYOUTS[0] | {"prompt": "Add.", "prompt_id": "7"},  # UltraChat
        LAYOUTS[2] | {"instruction": "Add.", "response": "3"},  # Magpie
        LAYOUTS[3] | {"prompt": "### Instruction: Add.", "text": "### Instruction: Add."},
        LAYOUTS[7] | {"question": None, "answer": "", "tools": "a hammer", "loss": 2.31},
    ],
    ids="-".join,
)
def test_columns_that_only_repeat_or_describe_the_conversation_need_no_flag(record, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [record] * 2)
    assert read(path) == [ASKED] * 2 and read(path)[0][1].scored


@pytest.mark.parametrize(
    ("column", "cells"),
    [("label", [True, False, "flase"]), ("weight", [1, 0, 0.5]), ("tools", [[{}], [{}], "f("])],
)
def test_one_odd_cell_is_an_error_and_does_not_switch_its_column_off(column, cells, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [LAYOUTS[7] | {column: cell} for cell in cells])
    with pytest.raises(InputError, match=f"line 3: .*{column}.*rename"):
        read(path)
    path.write_text(path.read_text().replace(column, "note"))
    assert read(path) == [ASKED] * 3


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ (f(n - 1) ~ f(n - 1)) if n }}{% endmacro %}{{ f(60) }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 'a' | center(10 ** 11) }}",
        "{{ messages[0].role.ljust(10 ** 6) }}",
        "{% set x=namespace(s='a') %}{% for i in range(99) %}{% set x.s = x.s ~ x.s %}{% endfor %}",
    ],
)  # fmt: skip
@pytest.mark.slow
def test_a_template_is_stopped_at_its_limits(tokenizer, template, monkeypatch):
    monkeypatch.setattr(templates, "MAX_SECONDS", 0.3)
    before = resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGPROF)
    with pytest.raises(InputError, match="passes a limit"):
        encoded(chat_of(tokenizer, template), TWO_TURNS)
    assert (resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGPROF)) == before


def test_a_long_message_passes_no_limit_and_only_its_start_is_tokenized(tokenizer):
    chat, messages = (
        chat_of(tokenizer, chatml()),
        [TWO_TURNS[0], Message("assistant", "fox " * 10**5)],
    )
    ((ids, _),), _ = chat.examples(messages, 64)
    assert 64 < len(ids) < 2000 and ids[:64].tolist() == encoded(chat, messages)[0][:64].tolist()


def test_a_reply_to_a_blank_prompt_is_not_learned(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\n ,a\nb,c\n")
    assert read(tmp_path / "a.csv") == [[], [Message("user", "b"), Message("assistant", "c")]]


def test_with_faults_a_bad_row_is_noted_and_the_rest_are_read(tmp_path):
    path, faults = write_records(tmp_path / "a.jsonl", [{"messages": "hello"}, LAYOUTS[0]]), {}
    found = list(read_conversations(path, TableFlags(), faults=faults))
    assert found == [(f"{path}, line 2", ASKED)] and "expected a list" in faults.pop(1)


def test_wrapped_rows_with_a_sender_are_no_conversation(tmp_path):
    rows = [{"from": "Ada", "input": "a", "output": "b"}] * 2
    assert len(read(write_records(tmp_path / "a.json", [{"data": rows}]))) == 2
