import json
import math
import shlex
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    chats,
    exported_weights,
    losses,
    predicted,
    refusal,
    result_of,
    run_main,
    write_indexed,
    write_records,
)
from released import in_transformers, save_decoder

import finetune
import finetune_decoder
from lmsprint.decoder_tokenizer import load_decoder_tokenizer
from lmsprint.decoders.sharded_adamw import AdamFlags


@pytest.fixture(scope="module")
def tune(llama, chat_file):
    return [
        "--task", "instruction", "--preset", "smoke", "--base_model", llama,
        "--train_data", chat_file,
    ]  # fmt: skip


def auto_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("how", [[], ["--lora_rank", 8]], ids=["all weights", "lora"])
@pytest.mark.slow
def test_it_learns_to_reply_and_to_stop_here_and_in_a_pipeline(tune, tmp_path, capsys, how, llama):
    import transformers

    run_main(finetune, *tune, *how, "--num_steps", 150, "--lr", 0.01, "--output_dir", tmp_path)
    assert result_of(tmp_path)["accuracy"] > 0.9
    (reply,) = predicted(capsys, "--model", tmp_path, "--text", "hides deep")
    assert reply == {"input": "hides deep", "text": "river", "stopped": True}
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "model"))
    (written,) = pipeline([{"role": "user", "content": "hides deep"}], do_sample=False)
    assert written["generated_text"][-1] == {"role": "assistant", "content": "river"}
    asked = write_records(tmp_path / "asked.jsonl", chats(20, seed=1))
    replies = [reply["text"] for reply in predicted(capsys, "--model", tmp_path, "--input", asked)]
    assert (
        sum(a == b["messages"][-1]["content"] for a, b in zip(replies, chats(20, 1), strict=True))
        > 14
    )

    before, after = in_transformers(llama).state_dict(), exported_weights(tmp_path)
    table, old = after["model.embed_tokens.weight"], before["model.embed_tokens.weight"]
    assert len(table) == len(old) + 2 and not torch.allclose(table[-1], table[-2])
    assert torch.equal(table[3:-2], old[3:]) == bool(how)
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.linalg.matrix_rank(after[name] - before[name], atol=1e-4) == (8 if how else 32)


def test_the_five_metrics_are_those_of_each_conversation_alone(tune, tmp_path):
    valid = chats(12, seed=2)
    flags = (
        "--valid_data",
        write_records(tmp_path / "valid.jsonl", valid),
        "--scalar_loss_mask",
        0.5,
    )
    run_main(
        finetune, *tune, *flags, "--num_steps", 30, "--lr", 0.01, "--output_dir", tmp_path / "run"
    )
    model = in_transformers(tmp_path / "run/model")
    tokenizer = auto_tokenizer(tmp_path / "run/model")
    marks, scored = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"]), []
    for messages in (record["messages"] for record in valid):
        for turn in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)[
                "input_ids"
            ]
            ids = tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"][:-1]
            odds = model(torch.tensor([ids])).logits[0].log_softmax(dim=1)
            for i in range(len(prompt), len(ids)):
                plain = not set(ids[i - 2 : i + 1]) & set(marks)
                scored.append([-odds[i - 1, ids[i]].item(), odds[i - 1].argmax() == ids[i], plain])
    loss, hit, plain = np.array(scored, float).T
    expected = dict(
        val_loss=loss.mean(), perplexity=math.exp(loss.mean()), accuracy=hit.mean(),
        instruct_accuracy=hit[plain > 0].mean(), count_loss_mask=len(loss) / 12,
        count_instruct_mask=plain.sum() / 12,
    )  # fmt: skip
    result = result_of(tmp_path / "run")
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < expected["instruct_accuracy"] != expected["accuracy"] < 1


@pytest.mark.parametrize("others", [0.0, 0.25])
def test_steps_equal_transformers_with_torchs_adamw(tune, tmp_path, others):
    """Each step is the whole file, whose replies differ in length, in micro-batches of one row."""
    records = [
        {"input": "red " * i, "output": "fox " * (1 + 13 * (i % 4)) + "."} for i in range(1, 9)
    ]
    data = write_records(tmp_path / "a.jsonl", records)
    flags = *tune, "--train_data", data, "--valid_data", data, "--scalar_loss_mask", others
    run_main(finetune, *flags, "--num_steps", 1, "--lr", 1e-12, "--output_dir", tmp_path / "start")
    model = in_transformers(tmp_path / "start/model")
    tokenizer = auto_tokenizer(tmp_path / "start/model")
    table = model.get_input_embeddings().weight
    torch.testing.assert_close(table[-2:], torch.stack([table[:-2].mean(dim=0), table[2]]))
    settled = finetune_decoder.configure(list(map(str, flags)))
    batch = 128 * finetune_decoder.read_task(*settled)[0].train.rows_per_epoch
    steps = (
        "--num_steps", 3, "--batch_size", batch, "--grad_accum_per_device", 99, "--clip_grad", 0.5,
    )  # fmt: skip
    run_main(
        finetune, *flags, *steps, "--lr", 0.01, "--lr_decay_style", "constant",
        "--save", tmp_path / "run",
    )  # fmt: skip

    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in [(1, 0.0), (2, 0.1)]
    ]
    optimizer, expected = torch.optim.AdamW(groups, 0.01, (0.9, 0.95), 1e-5), []
    for _ in range(3):
        sums, tokens = torch.zeros(2), 0
        for record in records:
            turns = [
                dict(role="user", content=record["input"]),
                dict(role="assistant", content=record["output"]),
            ]
            given = len(
                tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
            )
            ids = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"][:-1])
            each = torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            weights = torch.where(torch.arange(1, len(ids)) < given, others, 1.0)
            sums, tokens = sums + torch.stack([each @ weights, weights.sum()]), tokens + len(each)
        (loss := sums[0] / sums[1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert [loss for _, loss in losses(tmp_path / "run")] == pytest.approx(expected, abs=2e-5)
    torch.testing.assert_close(
        in_transformers(tmp_path / "run/model").state_dict(), model.state_dict(), atol=1e-4, rtol=0
    )
    assert result_of(tmp_path / "run")["tokens"] == 3 * tokens


def test_cut_and_dropped_conversations_are_counted_and_shown(tune, tmp_path, capsys):
    long = "mill " * 100
    records = [
        {"input": "red", "output": long},
        {"input": long, "output": "a"},
        {"input": "a", "output": " "},
    ]
    data = write_records(tmp_path / "a.jsonl", records + [{"input": "a", "output": "b"}] * 30)
    flags = *tune, "--train_data", data, "--row_length", 32, "--output_dir", tmp_path / "run"
    run_main(finetune, *flags, "--valid_data", data, "--show_example")
    shown = capsys.readouterr().out
    assert shown.startswith(
        "[CLS]<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n⟦mill mill"
    )
    assert shown.count("<|im_end|>") == 1 and not (tmp_path / "run").exists()  # it did not end
    run_main(
        finetune, *tune, "--train_data", data, "--row_length", 96, "--num_steps", 1,
        "--save", tmp_path / "run",
    )  # fmt: skip
    assert result_of(tmp_path / "run")["row_counts"] == {"dropped": 2, "truncated": 1}
    nothing = write_records(tmp_path / "b.jsonl", records[1:])
    assert "holds no reply" in refusal(capsys, finetune, *flags, "--train_data", nothing)


@pytest.mark.parametrize("how", [[], ["--lora_rank", 4]], ids=["all weights", "lora"])
@pytest.mark.slow
def test_resuming_is_exact_with_dropout_and_passes_over_a_damaged_checkpoint(
    tune, tmp_path, capsys, how
):
    flags = (
        *tune, *how, "--hidden_dropout", 0.1, "--attention_dropout", 0.1, "--lima_dropout",
        "--num_steps", 6,
    )  # fmt: skip
    run_main(finetune, *flags, "--output_dir", tmp_path / "a")
    flags = (
        *flags, "--output_dir", tmp_path / "b", "--save_interval", 2,
        "--recompute_granularity", "full",
    )  # fmt: skip
    run_main(finetune, *flags, "--exit_steps", 4)
    (file,) = (tmp_path / "b/checkpoints/step_000004.sharded").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert "--learning_rate was" in refusal(capsys, finetune, *flags, "--lr", 0.5)
    run_main(finetune, *flags)
    assert (
        "is damaged" in capsys.readouterr().err and result_of(tmp_path / "b")["resumed_from"] == 2
    )
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    torch.testing.assert_close(
        exported_weights(tmp_path / "a"), exported_weights(tmp_path / "b"), atol=0, rtol=0
    )
    assert len(list(tmp_path.glob("b/checkpoints/*"))) == 2


@pytest.mark.slow
def test_megatron_llms_documented_command_runs(tokenizer, tmp_path, capsys, monkeypatch):
    """Its files hold the ids that its SentencePiece tokenizer gives: five tokens, then the list."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    save_decoder(tmp_path / "weights", "llama", tokenizer, max_position_embeddings=128)
    start, end, texts, roles = tokenizer.size + 5, tokenizer.size + 6, [], []
    for record in chats(100):
        turns = [
            (["system", "user", "assistant"].index(message["role"]), message["content"])
            for message in record["messages"]
        ]
        parts = [
            [
                start,
                *tokenizer.encode(f"{['system', 'question', 'answer'][role]}\n{text}"),
                end,
                *tokenizer.encode("\n"),
            ]
            for role, text in turns
        ]
        texts.append(np.concatenate(parts))
        roles.append(np.repeat([role for role, _ in turns], list(map(len, parts))))
    write_indexed(tmp_path / "orca-text", texts), write_indexed(tmp_path / "orca-role", roles)
    page = (ROOT / "docs/originals.md").read_text().split("\n## Megatron-LLM")[1]
    page = page.replace("\\\n", " ")
    words = shlex.split(next(line for line in page.splitlines() if line.startswith("torchrun")))[3:]
    small = "--tensor_model_parallel_size 1 --train_iters 4 --lr_warmup_iters 2 --eval_interval 2"
    assert run_main(finetune, *words, *small.split()) == 0
    said = capsys.readouterr().err
    assert "--sequence_parallel has no effect" in said and "validation data: 3 conv" in said

    run = tmp_path / "weights/finetuned"
    exported = auto_tokenizer(run / "model")
    assert exported.convert_tokens_to_ids(["<CLS>", "<EOD>", "<|im_start|>"]) == [
        start - 5,
        start - 3,
        start,
    ]
    assert exported.apply_chat_template(chats(100)[0]["messages"])["input_ids"] == texts[0].tolist()
    assert end in json.loads((run / "model/generation_config.json").read_text())["eos_token_id"]
    board = EventAccumulator(str(tmp_path / "weights/tensorboard")).Reload()
    assert [e.value for e in board.Scalars("learning_rate")] == pytest.approx(
        [1e-5, 2e-5, 2e-5, 1.1e-5]
    )
    assert [e.step for e in board.Scalars("instruct_accuracy")] == [2, 4]
    assert (
        run_main(finetune, *words, *small.split()) == 0 and "is finished" in capsys.readouterr().err
    )


@pytest.mark.slow
def test_weights_and_biases_gets_every_step(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    run_main(
        finetune, *tune, "--wandb_logger", "--wandb_id", "mine", "--num_steps", 3,
        "--save", tmp_path / "run", "--wandb_name", "shown-name",
    )  # fmt: skip
    (file,) = tmp_path.glob("run/wandb/offline-run-*/run-mine.wandb")
    assert file.read_bytes().count(b"train_loss") >= 3 and b"count_loss_mask" in file.read_bytes()
    assert file.read_bytes().count(b"shown-name") > file.read_bytes().count(b'"shown-name"')


def test_a_blend_of_split_sources_keeps_its_shares_and_its_sets_apart(llama, tmp_path):
    first = write_indexed(tmp_path / "a", [[10 + i // 80] * 30 + [2] for i in range(100)])
    second = write_indexed(
        tmp_path / "b", [[20 + (i >= 8) + (i >= 9)] * 99 for i in range(10)], "<i4", 4
    )
    words = (
        "--preset", "smoke", "--load", llama, "--data_path", 3, first, 1, second,
        "--split", "8,1,1",
    )  # fmt: skip
    task, _ = finetune_decoder.read_task(*finetune_decoder.configure(list(map(str, words))))
    rows = task.train.rows(range(40)).tokens
    assert set(rows.flat) == {2, 10, 20} and (rows[:, 0] == 20).sum() == 10
    for name, ids in [("valid", {2, 11, 21}), ("test", {2, 11, 22})]:
        rows, _ = task.held_out(name, 10**6)
        assert set(rows.labels[rows.weights > 0]) == ids and rows.weights.sum() == 309 + 98
    run_main(finetune, *words, "--train_iters", 2, "--eod_mask_loss", "--save", tmp_path / "run")
    assert result_of(tmp_path / "run")["test"]["count_loss_mask"] == (300 + 98) / 4


def test_documents_that_are_reset_score_as_they_do_alone(tokenizer, tmp_path):
    base, rng = save_decoder(tmp_path / "gpt", "gpt", tokenizer), np.random.default_rng(0)
    documents = [[*rng.integers(4, 300, length), 2] for length in (4, 90, 8)]
    data = write_indexed(tmp_path / "a", documents)
    flags = "--reset_position_ids", "--reset_attention_mask", "--eod_mask_loss", "--eval_only"
    run_main(
        finetune, "--task", "gpt", "--preset", "smoke", "--load", base, "--valid_data_path", data,
        *flags, "--save", tmp_path / "run",
    )  # fmt: skip
    model = in_transformers(base)
    alone = [(len(d) - 1) * model(x := torch.tensor([d]), labels=x).loss.item() for d in documents]
    assert result_of(tmp_path / "run")["val_loss"] == pytest.approx(sum(alone) / 102, abs=1e-5)


@pytest.mark.slow
def test_a_model_stored_in_bf16_is_exported_so_only_if_it_trains_so(tokenizer, tune, tmp_path):
    base = save_decoder(tmp_path / "base", "llama", tokenizer, torch.bfloat16)
    for precision, dtype in [("bf16", torch.bfloat16), ("fp32", torch.float32)]:
        flags = "--base_model", base, "--lora_rank", 2, "--precision", precision, "--num_steps", 2
        run_main(finetune, *tune, *flags, "--output_dir", tmp_path / precision)
        assert {tensor.dtype for tensor in exported_weights(tmp_path / precision).values()} == {
            dtype
        }


def test_the_models_own_template_stays_and_no_new_tokens_adds_none(tune, llama, tmp_path, capsys):
    run_main(finetune, *tune, "--no_new_tokens", "--show_example")
    assert "[SEP]⟧" in capsys.readouterr().out
    base = shutil.copytree(llama, tmp_path / "base")
    template = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    (base / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "eos_token": "[SEP]"})
    )
    run_main(finetune, *tune, "--base_model", base, "--num_steps", 1, "--save", tmp_path / "run")
    before, after = (load_decoder_tokenizer(str(path)) for path in (base, tmp_path / "run"))
    assert (after.template, after.size, after.stops) == (template, before.size, [2])


@pytest.mark.parametrize(
    ("style", "rates"),
    [
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5, 0.2, 0.2]),
        ("inverse-square-root", [0.5, 1, 1, (2 / 3) ** 0.5, 0.5**0.5, 0.4**0.5, 0.2, 0.2]),
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_decay_styles(style, rates):
    flags = AdamFlags(1.0, min_lr=0.2, lr_decay_style=style, lr_decay_iters=6, warmup_steps=2)
    assert [flags.lr_at(step, 8) for step in range(8)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_name gemma", "is a llama, not a gemma"),
        ("--hidden_size 64", "model_dim is 32"),
        ("--fp16", "use --bf16"),
        ("--tensor_model_parallel_size 2", "does not divide the 1 rank"),
        ("--eod_mask_loss", "is for --task gpt"),
        ("--split 1,1 --valid_data a.jsonl", "conflict"),
        ("--split 0,1", "no training data"),
        ("--min_lr 1", "is above --learning_rate"),
        ("--lora_alpha 4", "needs --lora_rank"),
        ("--global_batch_size 4 --batch_size 512", "conflict"),
        ("--memory_gib 0.0001", "It would fit with"),
    ],
)
def test_bad_settings_get_one_message(tune, flags, message, capsys, tmp_path):
    assert message in refusal(
        capsys, finetune, *tune, *flags.split(), "--output_dir", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


def test_a_decoder_and_an_encoder_are_not_taken_for_each_other(tune, llama, modernbert, capsys):
    assert "is a decoder" in refusal(
        capsys, finetune, "--base_model", llama, "--train_data", "a.csv"
    )
    assert "needs a decoder" in refusal(capsys, finetune, *tune, "--base_model", modernbert)


def test_eval_only_beside_a_training_command_scores_the_tuned_model(tune, tmp_path):
    run_main(finetune, *tune, "--lr", 0.01, "--save", tmp_path)
    run_main(
        finetune, *tune, "--lr", 0.01, "--save", tmp_path, "--eval_only", "--overwrite_output_dir"
    )
    assert result_of(tmp_path / "evaluated")["val_loss"] == pytest.approx(
        result_of(tmp_path)["val_loss"]
    )
    assert result_of(tmp_path)["steps"] == 10

    # Its stop token is new, and Megatron's files still end their documents in the old one.
    data = write_indexed(tmp_path / "a", [[9, 9, 2]] * 40)
    words = (
        "--task", "gpt", "--load", tmp_path, "--valid_data", data, "--eval_only", "--eod_mask_loss",
    )  # fmt: skip
    task, _ = finetune_decoder.read_task(*finetune_decoder.configure(list(map(str, words))))
    assert task.held_out("valid", 999)[0].weights.sum() == 80 and "⟦" in task.show_example()


def test_a_blend_of_instructions_weighs_conversations_and_not_rows(tune, tmp_path):
    files = [
        write_records(
            tmp_path / f"{length}.jsonl",
            [{"input": f"{i}", "output": word * length} for i in range(10, 99)],
        )
        for word, length in [(" mill", 1), (" fox", 80)]
    ]
    words = *tune, "--train_data", 1, files[0], 1, files[1]
    task, _ = finetune_decoder.read_task(*finetune_decoder.configure(list(map(str, words))))
    tokens = task.train.rows(range(200)).tokens
    short, long = ((tokens == task.tokenizer.encode(word)[0]).sum() for word in (" mill", " fox"))
    assert short == pytest.approx(long / 80, rel=0.1)


def test_a_message_nested_too_deeply_is_refused_with_its_line(tune, tmp_path, capsys):
    deep = '{"messages": [{"role": "user", "content": "a", "x": ' + "[" * 900 + "]" * 900 + "}]}\n"
    data = write_records(tmp_path / "a.jsonl", chats(4))
    data.write_text(data.read_text() + deep)
    assert "a.jsonl, line 5" in refusal(capsys, finetune, *tune, "--train_data", data)


def test_a_template_that_links_out_of_its_folder_is_refused(tune, llama, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("not a template")
    (shutil.copytree(llama, tmp_path / "base") / "chat_template.jinja").symlink_to(
        tmp_path / "notes.txt"
    )
    assert "outside its folder" in refusal(
        capsys, finetune, *tune, "--base_model", tmp_path / "base"
    )
