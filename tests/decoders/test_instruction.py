"""Conversations from their files to a run's sets."""

import json
import shutil
from datetime import date

import numpy as np
import pytest
import tokenizers
from helpers import ROOT, chats, result_of, run_main, write_indexed, write_records

import finetune
import finetune_decoder
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.decoders import instruction
from lmsprint.decoders.sources import DecoderDataFlags
from lmsprint.errors import InputError
from lmsprint.text.chat import CHATML_MARKS, Chat, Message, chatml

LATE_SYSTEM = (
    "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
    "{{ m.content + eos_token }}{% endfor %}"
)


def task_of(tokenizer, template, **flags):
    own = DecoderTokenizer.for_new_model(tokenizer).changed(template=template)
    return instruction.Instruction(DecoderDataFlags(**flags), own, 128, 0)


def test_a_second_start_tokenizes_nothing(tokenizer, tmp_path, monkeypatch, capsys):
    empty = [{"role": "user", "content": "a"}, {"role": "assistant", "content": ""}]
    records = [{"messages": empty + record["messages"][-2:]} for record in chats(30)]
    data = (str(write_records(tmp_path / "a.jsonl", records)),)
    first = task_of(tokenizer, None, train_data=data)
    with monkeypatch.context() as patch:
        patch.setattr(instruction, "read_conversations", None)
        second = task_of(tokenizer, None, train_data=data)
    assert second.digests == first.digests
    assert second.counts == {"dropped": 0, "truncated": 0, "empty_replies": 30}
    assert capsys.readouterr().err.count("30 replies are empty") == 2
    assert (second.train.rows(range(3)).tokens == first.train.rows(range(3)).tokens).all()
    write_records(tmp_path / "a.jsonl", records[::-1])
    assert task_of(tokenizer, None, train_data=data).digests != first.digests


@pytest.mark.parametrize("split", [None, "1,1"])
def test_the_examples_of_one_conversation_stay_on_one_side(tokenizer, tmp_path, split):
    records = [
        {"system": "Rule.", "history": [[f"{i}:", "a"]], "prompt": "b", "output": "c"}
        for i in range(40)
    ]
    data = (str(write_records(tmp_path / "a.jsonl", records)),)
    task = task_of(tokenizer, LATE_SYSTEM, train_data=data, split=split)
    assert task.counts["split"] == 40
    for name in ("train", "valid"):
        texts = [tokenizer.decode(c.ids) for c in task.sets[name][0][1]]
        numbers = [text.removeprefix("Rule.").partition(":")[0] for text in texts]
        assert texts and numbers[::2] == numbers[1::2] and all("Rule." in text for text in texts)


@pytest.mark.parametrize("split", [None, "3,1"])
def test_what_is_held_out_depends_on_neither_the_template_nor_what_fits(tokenizer, tmp_path, split):
    records = [{"prompt": f"{i}:{' mill' * 90 * (i % 2)}", "output": "a"} for i in range(80)]
    data = (str(write_records(tmp_path / "a.jsonl", records)),)

    plain = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"

    def held_out(start):
        task = task_of(tokenizer, start + plain, train_data=data, split=split)
        texts = [tokenizer.decode(ids) for ids, _ in task.sets["valid"][0][1]]
        return {int(text.partition(":")[0].split()[-1]) for text in texts}, task.counts["dropped"]

    (all_fit, none), (short, half) = held_out(""), held_out("red " * 45)
    assert (none, half) == (0, 40) and short == {i for i in all_fit if i % 2 == 0} != all_fit


def test_a_run_resumes_on_another_day(llama, chat_file, tmp_path, monkeypatch):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + chatml())
    words = (
        "--task", "instruction", "--preset", "smoke", "--base_model", base, "--num_steps", 2,
        "--train_data", chat_file, "--export", "false", "--output_dir", tmp_path / "run",
    )  # fmt: skip
    run_main(finetune, *words, "--exit_steps", 1)
    later = type("Later", (date,), {"today": staticmethod(lambda: date(2099, 1, 2))})
    monkeypatch.setattr(instruction, "date", later)
    run_main(finetune, *words)
    assert result_of(tmp_path / "run")["resumed_from"] == 1
    again = finetune_decoder.configure([*map(str, words), "--overwrite_output_dir"])
    assert finetune_decoder.read_task(*again)[0].show_example().startswith("02 Jan 2099")


def sentencepiece_like(legacy):
    """Llama's two kinds of tokenizer.json. SentencePiece starts every text with a space."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *"questionawr", "▁q", "▁a"]
    ids = {piece: i for i, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("▁", "q"), ("▁", "a")]))
    if legacy:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        inner.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    inner.add_special_tokens(pieces[:3])
    return DecoderTokenizer(inner, "llama", {})


@pytest.mark.parametrize("legacy", [True, False])
def test_no_new_tokens_adds_the_list_and_prompts_tokenize_as_preprocessing_did(legacy, tmp_path):
    import transformers

    base = sentencepiece_like(legacy)
    start, end = base.size, base.size + 1  # Llama's 32000 and 32001
    asked, answer = (
        [start, *base.encode(text).tolist(), end, *base.encode("\n").tolist()]
        for text in ("question\nsea quota", "answer\nno")
    )
    assert asked[1] == base.inner.token_to_id("▁q") and asked[-2] == base.inner.token_to_id("▁")
    write_indexed(tmp_path / "a-text", [asked + answer] * 4)
    write_indexed(tmp_path / "a-role", [np.repeat([1, 2], [len(asked), len(answer)])] * 4)
    flags = dict(
        train_data=(str(tmp_path / "a"),), tokenizer_type="sentencepiecetokenizer",
        vocab_extra_ids_list=",".join(CHATML_MARKS),
    )  # fmt: skip
    task = instruction.Instruction(DecoderDataFlags(**flags, no_new_tokens=True), base, 64, 0)
    assert task.tokenizer.size == end + 1 and task.tokenizer.generation_eos == end
    prompt = asked + answer[:-5]
    assert Chat(task.tokenizer).prompt([Message("user", "sea quota")]).tolist() == prompt
    task.tokenizer.save(tmp_path)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": "sea quota"}], add_generation_prompt=True
    )
    assert theirs["input_ids"] == prompt
    with pytest.raises(InputError, match=f"id {start}, and these flags make that {start + 5}"):
        instruction.Instruction(DecoderDataFlags(**flags), base, 64, 0)


def test_going_on_from_an_earlier_release_holds_out_what_it_did():
    run = ROOT / "tests/stored/0.2/decoder"
    words = "--task", "instruction", "--base_model", run, "--train_data", run.parent / "chats.jsonl"
    task, _ = finetune_decoder.read_task(*finetune_decoder.configure(list(map(str, words))))
    was = json.loads((run / "run.json").read_text())["identity"]["the validation data"]
    assert json.dumps(task.digests["validation data"]) == json.dumps(was)
