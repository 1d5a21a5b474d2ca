"""How predict.py reads a file. Tuned models' answers are tested with their tasks."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import predicted, random_model, refusal, write_records
from released import in_transformers, save_decoder

import predict
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.devices import has_fast_bf16
from lmsprint.errors import InputError
from lmsprint.hf.loading import load_model
from lmsprint.tasks import generation
from lmsprint.tasks.denoisers import with_control_tokens
from lmsprint.tasks.frozen import freeze
from lmsprint.tasks.heads import TaskHead, document_logits, with_head
from lmsprint.text.chat import chatml

TEXTS = ["A fox, at last", "The mill", "Well, no"]
CPU = torch.device("cpu")
needs_bf16 = pytest.mark.skipif(not has_fast_bf16(CPU), reason="this CPU has no bf16")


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


@pytest.mark.parametrize(("name", "shared"), [("gpt", 0), ("gpt", 7), ("mistral", 7)])
def test_greedy_batches_give_transformers_tokens(name, shared, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "AT_ONCE", 4)
    folder = save_decoder(tmp_path / name, name, tokenizer)
    model, theirs = freeze(load_model(str(folder))[0]), in_transformers(folder)
    draw, vocab = np.random.default_rng(0), model.config.vocab_size
    prompts = [draw.integers(4, tokenizer.size, size) for size in (9, 1, 120, 30, 9, 2, 70)]
    prompts = [np.append(prompts[2][: min(shared, len(ids))], ids[shared:]) for ids in prompts]
    assert name == "gpt" or model.config.local_window < 120

    def alone(ids, stops):
        ids = torch.from_numpy(ids)[None]
        options = dict(max_new_tokens=20, do_sample=False, eos_token_id=stops, pad_token_id=0)
        return theirs.generate(ids, attention_mask=ids > 0, **options)[0, len(ids.T) :].tolist()

    stops = [alone(prompts[i], [vocab])[at] for i, at in ((0, 0), (2, 11), (3, 5))]
    expected = [alone(ids, stops) for ids in prompts]
    assert len(set(map(len, expected))) > 2
    written = generation.continue_ids(model, prompts, 20, stops, generation.Sampling(), vocab)
    assert [ids.tolist() for ids in written] == expected


def test_a_sample_follows_its_seed_and_not_its_neighbours(llama, tmp_path, capsys, monkeypatch):
    def sampled(texts, seed=1):
        flags = "--temperature", 5, "--top_p", 0.9, "--max_new_tokens", 9, "--seed", seed
        path = write_records(tmp_path / "a.jsonl", texts)
        return [p["text"] for p in predicted(capsys, "--model", llama, "--input", path, *flags)]

    together = sampled([*TEXTS, TEXTS[1]])
    assert len(set(together)) == 4  # a repeated prompt gets a new sample
    assert sampled(TEXTS[1:2]) == together[1:2] != sampled(TEXTS[1:2], seed=2)
    monkeypatch.setattr(predict, "AT_ONCE", 1)
    assert sampled([*TEXTS, TEXTS[1]]) == together


def test_a_file_is_answered_while_it_is_read_with_its_faults_in_order(monkeypatch):
    def read(path, faults):
        for line in range(1, 100):
            reached.append(line)
            if line % 4:
                yield line, line
            else:
                faults[line] = "unreadable"

    monkeypatch.setattr(predict, "AT_ONCE", 3)
    reached = []
    found = predict._of_files(["a"], read, lambda rows: ({"text": row} for row in rows))
    first = [p.get("text") or p["error"] for p in itertools.islice(found, 9)]
    assert first == [1, 2, 3, "unreadable", 5, 6, 7, "unreadable", 9] and max(reached) == 11


@pytest.mark.parametrize("settings", [{}, {"causal": True}, {"num_experts": 3}])
def test_a_frozen_model_computes_the_same_and_lets_an_edit_read_its_weights(settings):
    model, tokens = random_model(**settings), torch.arange(40)
    expected, matrix = document_logits(model, tokens), model.blocks[0].attention.key.weight
    with torch.inference_mode():
        found = document_logits(freeze(model), tokens)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        frozen = model.blocks[0].attention.key.weight
        assert torch.equal(2 * frozen.T, 2 * matrix.T) and frozen.shape == matrix.shape
        assert torch.equal(frozen.to(torch.float64), matrix.double())


@needs_bf16
def test_only_a_wide_model_takes_bf16_unasked(llama, capsys, monkeypatch):
    def taken(*flags):
        predict.main(["--model", str(llama), "--text", "The fox", "--max_new_tokens", "3", *flags])
        return capsys.readouterr().err.partition("computing in ")[2][:4]

    assert (taken(), taken("--precision", "bf16")) == ("fp32", "bf16")
    monkeypatch.setattr(predict, "BF16_WIDTH", 1)
    assert (taken(), taken("--precision", "fp32")) == ("bf16", "fp32")
    assert predict.choose_dtype("auto", random_model().config, CPU) == torch.bfloat16


@needs_bf16
def test_bf16_keeps_the_odds_of_logits_far_from_zero(tokenizer, tmp_path):
    theirs = in_transformers(folder := save_decoder(tmp_path / "gpt", "gpt", tokenizer))
    tokens = torch.arange(4, 40)
    with torch.no_grad():  # one channel lowers every logit by 400, as GPT-2's do by 100
        norm = theirs.transformer.ln_f
        norm.weight[0], norm.bias[0], theirs.lm_head.weight[:, 0] = 0, -400, 1
        theirs.save_pretrained(tmp_path / "low")
        for file in folder.glob("tokenizer*"):
            (tmp_path / "low" / file.name).write_bytes(file.read_bytes())
        model = freeze(load_model(str(tmp_path / "low"), dtype=torch.bfloat16)[0])
        found, expected = document_logits(model, tokens), theirs(tokens[None]).logits[0]
    odds = [logits.log_softmax(dim=1) for logits in (found, expected)]
    assert F.kl_div(*odds, log_target=True, reduction="batchmean") < 0.01
