import json

import pytest
import transformers
from helpers import (
    ROUNDING,
    compile_afresh_with,
    exported_weights,
    launch,
    losses,
    predicted,
    refusal,
    result_of,
    reviews,
    run_main,
    write_squad,
    write_tsv,
)
from safetensors.torch import load_file
from store import STORED
from torch._dynamo.utils import counters
from torch.testing import assert_close

import finetune
import predict


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for name, count in [("train", 300), ("dev", 40), ("tiny", 1)]:
        write_tsv(folder / f"{name}.tsv", reviews(count, seed=count))
        write_squad(folder / f"{name}.json", count, seed=count)
    return folder


@pytest.fixture(params=["ours", "modernbert"])
def base(request, finished_run, modernbert):
    return finished_run if request.param == "ours" else modernbert


def words(base, files, out, task="classify"):
    kind = "tsv" if task == "classify" else "json"
    data = "--train_data", files / f"train.{kind}", "--valid_data", files / f"dev.{kind}"
    return ["--preset", "smoke", "--task", task, "--base_model", base, "--output_dir", out, *data]


def test_a_classifier_learns_and_its_export_predicts_the_same(base, files, tmp_path, capsys):
    run_main(finetune, *words(base, files, tmp_path / "a"), "--num_steps", 40, "--lr", 0.01)
    result, rows = result_of(tmp_path / "a"), reviews(40, seed=40)
    ours = predicted(capsys, "--model", tmp_path / "a", "--input", files / "dev.tsv")
    assert [p["input"] for p in ours] == [text for text, _ in rows]
    assert (
        result["accuracy"]
        == sum(p["label"] == row[1] for p, row in zip(ours, rows, strict=True)) / 40
        > 0.9
    )

    texts = ["the [SEP] fox " * 99, *(text for text, _ in rows)]
    ours = predicted(capsys, "--model", tmp_path / "a", "--text", texts[0]) + ours
    native = "modernbert" in str(base)
    theirs = transformers.pipeline(
        "text-classification", str(tmp_path / "a/model"), trust_remote_code=not native
    )
    for own, other in zip(ours, theirs(texts, truncation=True, batch_size=8), strict=True):
        assert (own["label"], own["score"]) == (
            other["label"],
            pytest.approx(other["score"], abs=1e-4),
        )
    assert ours[0]["truncated"]

    run_main(
        finetune, "--base_model", tmp_path / "a", "--valid_data", files / "dev.tsv",
        "--num_steps", 0, "--label_names", *["wild", "calm", "wet"], "--precision", "fp32",
        "--output_dir", tmp_path / "b",
    )  # fmt: skip
    assert result_of(tmp_path / "b")["val_loss"] == pytest.approx(result["val_loss"], abs=1e-5)


def test_question_answering_learns_and_its_export_predicts_the_same(base, files, tmp_path, capsys):
    run_main(
        finetune, *words(base, files, tmp_path, "qa"), "--num_steps", 50, "--lr", 0.01,
        "--max_length", 32,
    )  # fmt: skip
    result = result_of(tmp_path)
    paragraphs = json.loads((files / "dev.json").read_text())["data"][0]["paragraphs"]
    ours = predicted(capsys, "--model", tmp_path, "--input", files / "dev.json")
    truths = ["deep river" if "deep" in p["context"] else "" for p in paragraphs]
    assert (
        result["exact"]
        == sum(p["answer"] == t for p, t in zip(ours, truths, strict=True)) / 40
        > 0.9
    )

    asked = "The fox?", "The old mill hides deep river watches."
    flags = "--model", tmp_path, "--question", asked[0], "--context", asked[1]
    (own,) = predicted(capsys, *flags)
    loading = {
        "pretrained_model_name_or_path": tmp_path / "model",
        "trust_remote_code": "modernbert" not in str(base),
    }
    encoded = transformers.AutoTokenizer.from_pretrained(**loading)(
        [asked, (asked[0], asked[1] * 2)], padding=True, return_tensors="pt"
    )
    out = transformers.AutoModelForQuestionAnswering.from_pretrained(**loading)(**encoded)
    starts, ends = (x[0, encoded.attention_mask[0] > 0].softmax(0) for x in out[:2])
    span = (
        encoded.token_to_chars(0, starts.argmax()).start,
        encoded.token_to_chars(0, ends.argmax()).end,
    )
    assert (
        own["answer"] == asked[1][slice(*span)].strip() == asked[1][own["start"] : own["end"]] != ""
    )
    assert own["score"] == pytest.approx((starts.max() * ends.max()).item(), abs=1e-4)
    assert predicted(capsys, *flags, "--no_answer_threshold", -1000)[0]["answer"] == ""
    assert "--pair" in refusal(capsys, predict, "--model", tmp_path, "--text", "Who?")


def test_without_unanswerable_questions_it_always_answers(finished_run, tmp_path, capsys):
    flags = (
        "--preset", "smoke", "--task", "qa", "--base_model", finished_run,
        "--output_dir", tmp_path / "a",
    )  # fmt: skip
    run_main(
        finetune, *flags, "--train_data", write_squad(tmp_path / "v1.json", 30, impossible=False)
    )
    assert "no_answer_threshold" not in result_of(tmp_path / "a")
    assert predicted(capsys, "--model", tmp_path / "a", "--text", "Who?", "--pair", "old mill")[0][
        "answer"
    ]


def test_kberts_recipe_on_pairs_with_two_named_sets(finished_run, tmp_path, capsys):
    rows, header = [("The fox", text, len(label)) for text, label in reviews(200)], ("Q", "A", "y")
    paths = [write_tsv(tmp_path / f"{i}.tsv", rows[i::3], header) for i in range(3)]
    run_main(
        finetune, "--preset", "base", "--train.base_model", finished_run, "--train.num_steps", 2,
        "--train.input_bin", paths[0], "--train.input_valid_bin", f"m={paths[1]}", f"mm={paths[2]}",
        "--model.num_labels", 2, "--model.label_smoothing", 0.1, "--model.class_weights", 1, 2,
        "--text_field", "q", "--pair_field", "a", "--compile", "false",
        "--output_dir", tmp_path / "a",
    )  # fmt: skip
    result = result_of(tmp_path / "a")
    assert (
        "Muon" in capsys.readouterr().err and result["accuracy"] == result["sets"]["m"]["accuracy"]
    )
    assert [s["examples"] for s in result["sets"].values()] == [67, 66] and losses(
        tmp_path / "a", "mm/f1"
    )
    first = predicted(capsys, "--model", tmp_path / "a", "--input", paths[1])[0]
    assert (first["input"], first["pair"], list(first["scores"])) == (*rows[1][:2], ["3", "4"])
    theirs = transformers.pipeline(
        "text-classification", str(tmp_path / "a/model"), trust_remote_code=True
    )
    assert theirs({"text": first["input"], "text_pair": first["pair"]})["score"] == pytest.approx(
        first["score"], abs=1e-4
    )
    assert "takes pairs" in refusal(capsys, predict, "--model", tmp_path / "a", "--text", "one")


def test_the_best_weights_are_exported_even_across_a_resume(
    finished_run, files, tmp_path, monkeypatch
):
    def run(name, *more):
        flags = "--valid_loss_every", 2, "--head_dropout", 0.5, "--metric", "f1"
        run_main(finetune, *words(finished_run, files, tmp_path / name), *flags, *more)

    evaluate, f1s = finetune.evaluate, {0: 1.0, 2: 0.1, 4: 0.9, 6: 0.2, 8: 0.3, 10: 0.4}

    def with_set_f1(run, *others):
        return {k: v | {"f1": f1s[run.progress.step]} for k, v in evaluate(run, *others).items()}

    monkeypatch.setattr(finetune, "evaluate", with_set_f1)
    run("alone", "--save_every", 4, "--keep_checkpoints", 3)
    run("resumed", "--exit_steps", 7)
    run("resumed")
    result, weights = result_of(tmp_path / "resumed"), exported_weights(tmp_path / "resumed")
    assert (result["best_step"], result["f1"], result["resumed_from"]) == (4, 0.9, 7)
    assert result["val_loss"] == dict(losses(tmp_path / "alone", "val_loss"))[4]
    assert losses(tmp_path / "resumed") == losses(tmp_path / "alone")
    at_four = load_file(tmp_path / "alone/checkpoints/step_000004.safetensors")
    assert_close(
        weights, {name: at_four[name.removeprefix("model.")] for name in weights}, atol=0, rtol=0
    )


@pytest.mark.parametrize("task", ["classify", "qa"])
@pytest.mark.slow
def test_three_ranks_equal_one(modernbert, files, tmp_path, task):
    """Two rows a step, and a validation set of one example: some ranks have nothing."""
    kind = "tsv" if task == "classify" else "json"
    more = files / f"tiny.{kind}", "--batch_size", 256, "--max_grad_norm", 0.1, "--num_steps", 6
    more += ("--class_weights", "wet=3") if task == "classify" else ()
    run_main(
        finetune,
        *words(modernbert, files, tmp_path / "1", task),
        *more,
        "--grad_accum_per_device",
        2,
    )
    launch("finetune.py", *words(modernbert, files, tmp_path / "3", task), *more, ranks=3)
    for name in ("train_loss", "val_loss", "tiny/val_loss"):
        assert_close(
            losses(tmp_path / "3", name), losses(tmp_path / "1", name), atol=ROUNDING, rtol=0
        )


@pytest.mark.parametrize("task", ["classify", "qa"])
@pytest.mark.slow
def test_a_compiled_run_has_no_graph_break(modernbert, files, tmp_path, monkeypatch, task):
    compile_afresh_with("eager", monkeypatch)
    run_main(
        finetune, *words(modernbert, files, tmp_path, task), "--compile", "--head_dropout", 0.1
    )
    # Two RoPE bases, the embedding, the group of the first three blocks, and the last block.
    assert counters["stats"]["unique_graphs"] == 5 and not counters["graph_break"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--num_layers", 2], "comes from --base_model"),
        (["--doc_stride", 9], "is for --task qa"),
        (["--metric", "exact"], "no --metric exact"),
        (["--max_length", 300, "--row_length", 128], "does not fit"),
        (["--batch_size", 32], "counts tokens"),
        (["--head_dropout", 1], "less than 1"),
        (["--label_field", "stars"], "no column 'stars'"),
        (["--base_model", "none"], "give a --base_model"),
        (["--train_data", "absent.csv"], "no data files"),
        (["--task", "qa"], "no question among"),
    ],
)
def test_bad_flags_get_one_message(finished_run, files, tmp_path, capsys, flags, expected):
    assert expected in refusal(
        capsys, finetune, *words(finished_run, files, tmp_path / "a"), *flags
    )
    assert not (tmp_path / "a").exists()


def test_a_long_target_leaves_the_source_its_room():
    sizes = finetune.lengths(finetune.PRESETS["cpu"], {"task": "seq2seq", "max_answer_length": 512})
    assert (sizes["max_length"], sizes["row_length"], sizes["batch_size"]) == (384, 896, 896)


def test_sizes_and_length_follow_what_was_given(finished_run):
    flags = "--preset gpu --train_data x --max_epochs 2 --max_length 768 --batch_size 32768"
    made = finetune.configure([*flags.split(), "--base_model", str(finished_run)])
    assert (made.epochs, made.max_epochs, made.row_length) == (3, 2, 1024)


def test_tokens_count_the_examples_and_not_the_rows_tails(tmp_path, modernbert, tokenizer):
    rows = reviews(30)
    data = "--train_data", write_tsv(tmp_path / "a.tsv", rows)
    data += "--valid_data", write_tsv(tmp_path / "b.tsv", reviews(5, seed=1))
    words = "--preset", "smoke", "--base_model", modernbert, "--epochs", 2, "--export", "false"
    run_main(finetune, *data, *words, "--output_dir", tmp_path / "run")
    expected = 2 * sum(len(tokenizer.encode(text)) + 2 for text, _ in rows)
    assert result_of(tmp_path / "run")["tokens"] == expected


@pytest.mark.parametrize(
    ("rows", "more", "batch", "factor"),
    [
        (30_000, [], 16_384, 2),  # MNLI's
        (6000, [], 8192, 2**0.5),
        (1900, [], 4096, 1),  # SST-2's
        (30_000, ["--lr", "3e-5"], 4096, 1),
        (30_000, ["--batch_size", "2048"], 2048, 1),
        (30_000, ["--batch_size", "2048", "--max_batch_size", "8192"], 8192, 2),
    ],
)
def test_the_gpu_presets_batch_grows_with_the_data(modernbert, rows, more, batch, factor):
    given = ["--preset", "gpu", "--base_model", str(modernbert), "--train_data", "a", *more]
    flags = finetune.configure(given)
    sized = finetune.with_larger_batch(flags, rows)
    assert sized.batch_size == batch
    for role in ("hidden", "embedding", "head", "scalar"):
        assert sized.lr_of(role) == pytest.approx(factor * flags.lr_of(role))


def test_a_run_of_0_2_keeps_its_batch_and_rates():
    stored = STORED / "0.2"
    words = "--preset", "gpu", "--base_model", stored / "mlm", "--output_dir", stored / "classify"
    flags = finetune.configure([*map(str, words), "--train_data", "a"])
    assert finetune.with_larger_batch(flags, 10**6) == flags and flags.max_batch_size is None
    assert (flags.batch_size, flags.num_steps, flags.epochs) == (384, 4, None)
