"""How predict.py reads a file. Tuned models' answers are tested with their tasks."""

import pytest
from helpers import predicted, random_model, refusal, write_records
from released import save_decoder

import predict
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError
from lmsprint.tasks.denoisers import with_control_tokens
from lmsprint.tasks.heads import TaskHead, with_head
from lmsprint.text.chat import chatml

TEXTS = ["A fox, at last", "The mill", "Well, no"]


@pytest.fixture
def run(tmp_path, tokenizer):
    def run(name, content, head):
        (tmp_path / name).write_text(content)
        own = with_control_tokens(tokenizer, 2, False) if head.kind == "seq2seq" else tokenizer
        model = random_model(vocab_size=own.padded_size, encoder_layers=int(own is not tokenizer))
        if model.encoder:
            model.task = head
        else:
            with_head(model, head)
        return list(predict.predictions(model, own, predict.Predict(input=str(tmp_path / name))))

    return run


@pytest.mark.parametrize(
    ("name", "header", "layout", "field"),
    [
        ("a.txt", "", "{0}\t{1}\n", "1"),
        ("a.txt", "", "{2}\t{0}\n", "2"),
        ("a.txt", "", '{2},"{0}"\n', "2"),
        ("a.tsv", "", "{0}\t{1}\n", "1"),
        ("a.txt", "", "{0}|{1}\n", "text"),
        ("a.txt", "Rezension;Urteil\n", "{0};{1}\n", "Rezension"),
        ("a.txt", "", "__label__{1} {0}\n", "text"),
        ("a.txt", "", "{0}\n", "text"),
        ("a.txt", "", "{0}\n", "1"),
    ],
)
def test_a_file_is_read_as_in_training_and_prose_stays_whole(run, name, header, layout, field):
    rows = "".join(map(layout.format, TEXTS, "abc", (1, 0, 2)))
    found = run(name, header + rows, TaskHead("classify", 32, tuple("abc"), fields=(field,)))
    assert [(p["line"], p["input"]) for p in found] == list(enumerate(TEXTS, 1 + bool(header)))


@pytest.mark.parametrize("kind", ["classify", "qa"])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("a.jsonl", '{"question": "a", "text": "b"}', '{"question": "a", "text": "b'),
        ("a.jsonl", '{"question": "a", "text": "b"}', '{"question": "a", "text": ["b"]}'),
        ("a.jsonl", '{"question": "a", "text": "b"}', "7"),
        ("a.csv", "a,b", "a,b,c"),
    ],
)
def test_a_bad_row_gets_an_error_in_its_place(run, capsys, kind, name, good, bad):
    top = "question,text\n" if name == "a.csv" else "\n"
    head = TaskHead(kind, 32, ("x", "y"), fields=("text",), doc_stride=4)
    first, second, third = run(name, f"{top}{good}\n{bad}\n{good}\n", head)
    assert [p["line"] for p in (first, second, third)] == [2, 3, 4]
    assert first["score"] == pytest.approx(third["score"])
    assert f"{name}, line 3: " in second["error"] and second["error"] in capsys.readouterr().err
    with pytest.raises(InputError, match=f"{name}, (line 2|record 1): "):
        run(name, f"{top}{bad}\n", head)


def test_a_prompt_that_the_model_refuses_spares_the_others(tmp_path, tokenizer, capsys):
    flags = "--model", save_decoder(tmp_path / "gpt", "gpt", tokenizer), "--max_new_tokens", 2
    texts = ["The fox" + " fox" * 200 * (i in (3, 17)) for i in range(20)]
    path = write_records(tmp_path / "a.jsonl", texts)
    found = predicted(capsys, *flags, "--input", path)
    (alone,) = predicted(capsys, *flags, "--text", "The fox")
    assert [p.get("text") for p in found] == [alone["text"] if len(t) < 9 else None for t in texts]
    assert "a.jsonl, line 18: a prompt has" in found[17]["error"]
    assert "positions" in refusal(capsys, predict, *flags, "--text", texts[3])


def test_an_instruction_is_joined_to_its_input_as_in_training(run, monkeypatch):
    monkeypatch.setattr(predict, "rewrite", lambda m, c, texts, f: ({"text": t} for t in texts))
    head = TaskHead("seq2seq", 32, fields=("instruction", "input"))
    found = run("a.csv", "input,instruction,output\nfox,Name it,x\n,Greet,y\n", head)
    assert [p["text"] for p in found] == ["Name it\n\nfox", "Greet"]
    for name, content in [("a.csv", "instruction\nGreet\n"), ("a.txt", "Greet\n")]:
        assert [p["text"] for p in run(name, content, head)] == ["Greet"]


def test_a_bad_conversation_spares_the_others(tmp_path, tokenizer):
    own = DecoderTokenizer.for_new_model(tokenizer).changed(template=chatml(end="eos_token"))
    roles = "user", "referee", "assistant", "user"
    records = [{"messages": [{"role": role, "content": "The fox"}]} for role in roles]
    flags = predict.Predict(
        input=str(write_records(tmp_path / "a.jsonl", records)), max_new_tokens=2
    )
    model = random_model(vocab_size=own.padded_size, causal=True)
    first, unknown, no_prompt, last = predict.predictions(model, own, flags)
    assert (first["text"], first["line"], last["line"]) == (last["text"], 1, 4)
    assert "line 2: " in unknown["error"] and "line 3: there is no prompt" in no_prompt["error"]


def test_answers_name_their_file_when_there_are_several(finished_run, tmp_path, capsys):
    (folder := tmp_path / "inputs").mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(f"{name} [MASK]\n")
    found = predicted(capsys, "--model", finished_run, "--input", folder / "*.txt")
    assert [(p["file"], p["line"], p["input"][0]) for p in found] == [
        (str(folder / f"{name}.txt"), 1, name) for name in "ab"
    ]
    assert "file" not in predicted(capsys, "--model", finished_run, "--input", folder / "a.txt")[0]


def test_an_absurd_max_new_tokens_is_refused(llama, capsys):
    flags = "--model", llama, "--text", "The fox", "--max_new_tokens"
    for number in ("1e12", 10**12):
        assert "--max_new_tokens" in refusal(capsys, predict, *flags, number)
    assert predicted(capsys, *flags, 2)
