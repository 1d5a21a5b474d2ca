"""This covers its validation, Trainer's flags, saved datasets and the seq2seq task too."""

import dataclasses
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import torch
import torch.nn.attention.flex_attention as flex
import transformers
from helpers import (
    ROUNDING,
    compile_afresh_with,
    documents,
    exported_weights,
    launch,
    loss_of,
    losses,
    predicted,
    refusal,
    result_of,
    reviews,
    run_main,
    write_tsv,
)
from torch._dynamo.utils import counters
from torch.testing import assert_close

import finetune
import train_mlm
import train_ul2
from data import to_device
from lmsprint.tasks.denoisers import Control, with_control_tokens
from lmsprint.tasks.generation import as_text
from lmsprint.tasks.metrics import rouge_l
from lmsprint.text.corpus import load_corpus
from lmsprint.text.flags import DataFlags
from lmsprint.tokenizer import Tokenizer
from model import Transformer
from ops import Backend
from optim import rate_factor

EXPERTS = "--num_experts", 3, "--aux_loss", "--kv_heads", 1


@pytest.fixture(scope="module")
def small(shard_folder):
    return ["--preset", "smoke", "--train_data", shard_folder, "--batch_size", 320]


@pytest.fixture(scope="module")
def trained(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ul2") / "run"
    flags = (
        "--num_steps", 80, "--valid_loss_every", 80, "--denoisers", "R:2:0.2", "S:0.3",
        "--mode_prefixes",
    )  # fmt: skip
    run_main(train_ul2, *small, *EXPERTS, *flags, "--output_dir", folder)
    return folder


@pytest.mark.slow
def test_it_learns_under_every_denoiser_with_all_experts(trained):
    for name in "RS":
        (_, before), (_, after) = losses(trained, f"val_loss/{name}")
        assert after < before / 2 and after == result_of(trained)[f"val_loss/{name}"]
    assert 0 < result_of(trained)["expert_load_min"] < 1 / 3 < result_of(trained)["expert_load_max"]


@pytest.mark.slow
def test_three_ranks_equal_one(small, tmp_path):
    flags = (
        *small, *EXPERTS, "--num_steps", 4, "--aux_loss_weight", 0.1, "--eval_sample", 2,
        "--lr", 0.003,
    )  # fmt: skip
    run_main(train_ul2, *flags, "--output_dir", tmp_path / "1")
    launch(
        "train_ul2.py", *flags, "--output_dir", tmp_path / "3", "--grad_accum_per_device", 2,
        ranks=3,
    )  # fmt: skip
    for name in ("train_loss", "val_loss", "expert_load_min"):
        assert_close(
            losses(tmp_path / "3", name), losses(tmp_path / "1", name), atol=ROUNDING, rtol=0
        )


@pytest.mark.slow
def test_a_resume_is_exact_with_dropout_and_checkpointing(small, tmp_path):
    flags = *small, *EXPERTS, "--num_steps", 6, "--dropout", 0.1, "--sampled_logits", 64
    run_main(train_ul2, *flags, "--output_dir", tmp_path / "a")
    for stop in (["--exit_steps", 3], []):
        run_main(
            train_ul2, *flags, "--output_dir", tmp_path / "b", "--gradient_checkpointing", *stop
        )
    assert_close(exported_weights(tmp_path / "a"), exported_weights(tmp_path / "b"), atol=0, rtol=0)


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(small, tmp_path, monkeypatch):
    compile_afresh_with("aot_eager", monkeypatch)
    run_main(train_ul2, *small, *EXPERTS, "--num_layers", 1, "--compile", "--output_dir", tmp_path)
    # In training and in validation, each stack's RoPE, embedding and block; and training's loss.
    assert counters["stats"]["unique_graphs"] == 2 * 6 + 1 and not counters["graph_break"]


@pytest.mark.parametrize(("layers", "recompute"), [(3, False), (1, True)])
@pytest.mark.slow
def test_a_full_width_gpu_step_traces_whole(shard_folder, monkeypatch, layers, recompute):
    """On the meta device, where reading a value, or a tensor left on the CPU, is an error."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    flags, config = train_ul2.configure(
        ["--preset", "gpu", "--num_experts", "4", "--aux_loss", "--kv_heads", "2"]
    )
    objective = train_ul2.Objective(
        flags, load_corpus(DataFlags(train_data=(str(shard_folder),)), None)
    )
    with torch.device("meta"):
        model = Transformer(
            dataclasses.replace(config, vocab_size=50944, num_layers=layers, encoder_layers=layers)
        )
    graphs = []

    def backend(graph, inputs):
        graphs.append("".join(module.code for module in graph.modules() if hasattr(module, "code")))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs) if recompute else graph

    compiler = cache(partial(torch.compile, backend=backend, fullgraph=True, dynamic=False))
    model.backend = Backend(torch.bfloat16, "flex", "", ("loss", "experts"), recompute, compiler)
    batch = objective.shape(64).batches(objective.rows(range(64)))[0]
    loss_of(model, to_device(batch, torch.device("meta")), objective.options(0), 0.001).backward()
    # Layers that are alike share a graph. A decoder's block attends twice.
    blocks = [code for code in graphs if "higher_order.flex_attention(" in code]
    counts = {(x.count("higher_order.flex_attention("), x.count("_grouped_mm(")) for x in blocks}
    assert counts == {(1, 2), (2, 2)}
    assert all(param.grad is not None for param in model.parameters())


@pytest.mark.slow
def test_rot5s_command_on_a_saved_dataset(tokenizer, shard_folder, tmp_path, capsys):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "validation"]}')
    for split, count in [("train", 60), ("validation", 6)]:
        ids = [[1, *tokenizer.encode(text).tolist(), 2] for text in documents(count)]
        table = pa.table(
            {
                "input_ids": [[*row, 9] for row in ids],
                "attention_mask": [[1] * len(row) + [0] for row in ids],
            }
        )
        (tmp_path / split).mkdir()
        (tmp_path / split / "state.json").write_text('{"_data_files": [{"filename": "d.arrow"}]}')
        with pa.ipc.new_stream(tmp_path / split / "d.arrow", table.schema) as writer:
            writer.write(table)
    stream = load_corpus(
        DataFlags(train_data=(f"{tmp_path}/train",), valid_data=(f"{tmp_path}/validation",)),
        None,
        tokenizer,
    ).valid
    assert stream.read(0, 10**6).tolist() == [t for row in ids for t in row]

    words = f"""--preset base --compile false --precision fp32 --tokenizer_name {shard_folder}
        --dataset_path {tmp_path} --d_model 32 --d_ff 48 --d_kv 8 --num_layers 1 --num_heads 4
        --kv_heads 2 --num_experts 2 --topk_experts 2 --aux_loss True --eval_sample 3
        --output_dir {tmp_path}/run --final_output_dir {tmp_path}/final --num_train_epochs 1
        --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 5e-4
        --weight_decay 0.01 --warmup_ratio 0.01 --evaluation_strategy steps --eval_steps 1
        --save_steps 1 --save_total_limit 1 --load_best_model_at_end --logging_steps 9
        --max_steps -1 --warmup_steps 0""".split()
    assert "its splits are train, validation" in refusal(capsys, train_ul2, *words)
    words += ["--eval_name", "validation"]
    for _ in range(2):
        assert run_main(train_ul2, *words) == 0
    result, err = result_of(tmp_path / "run"), capsys.readouterr().err
    assert "--logging_steps has no effect" in err and "AdamW only, micro-batches of 2 x 512" in err
    assert result["epochs"] == 1 and result["val_loss"] == min(
        x for _, x in losses(tmp_path / "run", "val_loss")
    )
    (tmp_path / "model.py").write_text("mine")
    mine = "--final_output_dir", tmp_path, "--overwrite_output_dir"
    assert "would replace" in refusal(capsys, train_ul2, *words, *mine)
    assert "would replace" in refusal(capsys, train_ul2, *words, "--output_dir", tmp_path / "other")

    run_main(
        train_ul2, "--model_path", tmp_path / "final", "--dataset_path", tmp_path,
        "--eval_name", "validation", "--preset", "base", "--compile", "false",
        "--precision", "fp32", "--batch_size", 1024, "--eval_sample", 3, "--max_steps", 0,
        "--output_dir", tmp_path / "next",
    )  # fmt: skip
    assert result_of(tmp_path / "next")["val_loss"] == pytest.approx(result["val_loss"], abs=1e-5)


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant_with_warmup"])
def test_schedules_equal_trainers(kind):
    flags, _ = train_ul2.configure(
        ["--learning_rate", "1", "--warmup_steps", "4", "--lr_scheduler_type", kind]
    )
    theirs = transformers.get_scheduler(
        kind, torch.optim.SGD([torch.zeros(1)], 1), 4, 20
    ).lr_lambdas[0]
    # Our warm-up is one step ahead, so that no step has a rate of 0.
    expected = [theirs(step + (step < 4)) for step in range(20)]
    assert [rate_factor(flags, step, 20) for step in range(20)] == pytest.approx(expected)


def test_the_export_generates_what_predict_does(trained, tmp_path, capsys):
    texts = ["The red fox crosses the", "The old [MASK] hides the deep [MASK]"]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    went_on, filled = predicted(
        capsys, "--model", trained, "--input", tmp_path / "in.txt", "--max_new_tokens", 9
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        trained / "model", trust_remote_code=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        trained / "model", trust_remote_code=True
    )
    spelled = ["[S2S]" + texts[0], "[NLU]The old [MASK-0] hides the deep [MASK-1]"]
    inputs = tokenizer(spelled, padding=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=9)
    assert tokenizer.decode(written[0], skip_special_tokens=True) == went_on["text"] != ""
    assert tokenizer.decode(written[1]).startswith(f"[START][MASK-0]{filled['spans'][0]}")
    assert (
        filled["text"] == "The old{} hides the deep{}".format(*filled["spans"])
        and filled["spans"][0]
    )
    assert len(model.generate(**inputs, max_new_tokens=3, num_beams=2)) == 2


def test_seq2seq_learns_to_read_its_source(trained, tmp_path, capsys):
    rows = [(text, f"The {text.split()[-1]}.") for text, _ in reviews(300)]
    train, dev = (
        write_tsv(tmp_path / f"{i}.tsv", part, ("Input", "Output"))
        for i, part in enumerate([rows[20:], rows[:20]])
    )
    flags = "--task", "seq2seq", "--preset", "smoke", "--train_data", train, "--valid_data", dev
    run_main(
        finetune, *flags, "--base_model", trained, "--output_dir", tmp_path / "a",
        "--num_steps", 60, "--lr", 0.01, "--max_target_length", 8,
    )  # fmt: skip
    result = result_of(tmp_path / "a")
    written = [p["text"] for p in predicted(capsys, "--model", tmp_path / "a", "--input", dev)]
    assert (
        result["exact"]
        == sum(w == row[1] for w, row in zip(written, rows, strict=False)) / 20
        > 0.9
    )
    assert result["exact"] <= result["rouge_l"] <= 1
    words = *flags, "--base_model", trained, "--pair_field", "context"
    assert finetune.configure(list(map(str, words))).pair_field == "context"
    assert "needs an encoder," in refusal(
        capsys, finetune, "--base_model", trained, "--train_data", train
    )
    assert "is an encoder-decoder" in refusal(capsys, train_mlm, "--base_model", trained)


def test_a_span_keeps_its_space_under_sentencepiece():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁sea": 1}, "▁a"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    control = Control(with_control_tokens(Tokenizer(inner, "made up"), 1, False))
    ids = np.array([control.sentinels[0], 1, 1])
    assert (as_text(ids, control.tokenizer), as_text(ids, control.tokenizer, True)) == (
        "sea sea",
        " sea sea",
    )


def test_rouge_l_on_lins_example():
    truth = "police killed the gunman"
    assert [
        rouge_l(said, truth) for said in ("Police kill the gunman.", "the gunman kill police", "")
    ] == [0.75, 0.5, 0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--sentinel_tokens", 2], "raise --sentinel_tokens"),
        (["--num_heads", 4, "--kv_heads", 3], "does not divide"),
        (["--topk_experts", 2], "more than --num_experts"),
        (["--encoder_layers", 0], "needs an encoder-decoder"),
        (["--fp16"], "use --bf16"),
        (["--per_device_train_batch_size", 2], "conflict"),
    ],
)
def test_impossible_settings_get_one_message(small, tmp_path, capsys, flags, expected):
    assert expected in refusal(capsys, train_ul2, *small, *flags, "--output_dir", tmp_path / "a")
    assert not (tmp_path / "a").exists()
