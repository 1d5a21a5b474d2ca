import json
import math

import numpy as np
import pytest
import torch
from helpers import CPU, launch, refusal, reviews, run_main, write_records, write_tsv

import bench
import ops
import train_mlm
import train_mup
import train_ul2
from lmsprint.bench import gpu as bench_gpu
from lmsprint.bench import peers
from lmsprint.bench import race as bench_race
from lmsprint.bench import speed as bench_speed
from lmsprint.bench.measure import UNTIMED_STEPS, peak_bytes
from lmsprint.bench.ours import EncoderTuning, pretraining
from lmsprint.bench.peers import T5, Gpt2, ModernBert
from lmsprint.bench.race import SMALL_SPEEDRUN, gpt_scorer, ul2_scorer
from lmsprint.bench.score import masked_loss
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.hf import exports
from lmsprint.tasks import next_token
from lmsprint.tasks.denoisers import Validation
from lmsprint.tasks.validation import evaluate, validation_batches, validation_rows
from lmsprint.text.corpus import load_corpus
from lmsprint.text.flags import DataFlags
from lmsprint.training import checkpoint, warmup
from lmsprint.training.autotune import Timing

needs_triton = pytest.mark.skipif(not ops.HAS_TRITON, reason="Triton is not installed")


@pytest.fixture(scope="module")
def corpus(shard_folder):
    return load_corpus(DataFlags(train_data=(str(shard_folder),)), None)


def rows_of(tmp_path, *words, status=0):
    assert run_main(bench, *words, "--json", tmp_path / "out.json") == status
    return json.loads((tmp_path / "out.json").read_text())["rows"]


def test_the_one_scorer_agrees_with_each_sides_own_loss(corpus):
    valid = validation_rows(corpus, 10**6, 64, True)
    ours = pretraining(train_mlm, {"preset": "smoke"}, corpus, CPU)
    for _ in range(5):
        ours.step()
    assert masked_loss(ours.logits, valid, CPU) == pytest.approx(
        evaluate(ours.model, validation_batches(valid, 999, CPU), CPU), rel=1e-5
    )
    peer = peers.of_our_size(ours, False)
    whole = validation_rows(corpus, 10**6, 8, False)
    labels = (
        torch.from_numpy(whole.labels)
        .long()
        .masked_fill(torch.from_numpy(whole.weights == 0), -100)
    )
    expected = peer.model(
        input_ids=torch.from_numpy(whole.tokens).long(), labels=labels
    ).loss.item()
    assert masked_loss(peer.logits, whole, CPU) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("script", [train_mlm, train_ul2, train_mup])
def test_a_contestant_follows_edits_to_its_recipe(script, corpus, monkeypatch):
    def learns():
        before = ours.model.embedding.weight.clone()
        ours.step()
        return not torch.equal(before, ours.model.embedding.weight)

    def only_odd_steps(objective, optimizer, step, batches, original=script.train_step):
        if step % 2:
            original(objective, optimizer, step, batches)

    compiled = []
    monkeypatch.setattr(script, "compile_part", lambda part: compiled.append(part) or part)
    monkeypatch.setattr(script, "train_step", only_odd_steps)
    ours = pretraining(script, {"preset": "smoke", "compile": True}, corpus, CPU)
    assert [learns() for _ in range(4)] == [False, True, False, True]
    assert ours.model.cross_entropy in compiled


def test_scaling_times_the_recipes_own_loss(corpus, monkeypatch):
    def noted(model, batch, options, original=train_mlm.training_loss):
        sizes.append(len(batch.tokens))
        return original(model, batch, options)

    sizes = []
    monkeypatch.setattr(train_mlm, "training_loss", noted)
    flags = bench_speed.Speed(lengths=(32,), batch_sizes=(32,), model_dim=64, rounds=2)
    next(bench_speed.scaling(flags, corpus, CPU))
    assert sizes[-4:] == [64, 640, 64, 640]


def test_the_gpu_preset_takes_160_seconds_of_8_h100s_at_an_mfu_near_38_percent(tmp_path):
    flags, config = train_mlm.configure(["--preset", "gpu"])
    synthetic = bench_gpu.synthetic_corpus(tmp_path, 50_257)
    objective = train_mlm.Objective(flags, config, synthetic)
    with torch.device("meta"):
        model = train_mlm.Transformer(config)
    tokens = flags.num_steps * flags.batch_size
    assert tokens / sum(p.numel() for p in model.parameters()) == pytest.approx(10, rel=0.05)
    seconds = tokens * objective.flops_per_token(model) / (0.38 * 8 * 989e12)
    assert seconds == pytest.approx(160, rel=0.1)


HANG = """import sys, time, ctypes, bench
from lmsprint.bench import gpu
gpu.CHECKS, gpu.process_seconds = ("step",), lambda: 0
gpu.Stages.step = lambda _: {}
sys.exit(bench.main("gpu --preset smoke --minutes 0.1".split()))"""


@pytest.mark.parametrize("hang", ["time.sleep(99)", "ctypes.PyDLL(None).sleep(99)"])
@pytest.mark.slow
def test_a_hang_is_a_failure_even_if_it_holds_pythons_lock(hang, tmp_path):
    (tmp_path / "hang.py").write_text(HANG.format(hang))
    assert "in <lambda>" in launch(tmp_path / "hang.py", status=1).stderr


def test_a_comparison_with_no_time_to_start_is_listed_and_is_no_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(bench_gpu, "CHECKS", ("experts",))
    monkeypatch.setattr(bench_gpu, "COMPARISONS", {"peer": 10**6})
    rows = rows_of(tmp_path, "gpu", "--preset", "smoke", "--minutes", 600)
    assert rows[0]["passed"] and rows[1:] == [{"skipped for lack of --minutes": "peer"}]


def test_peak_memory_counts_what_is_held_at_once():
    class Known:
        def step(self):
            for size in (1000, 3000, 500):
                held = [torch.empty(size), torch.empty(size)]
                del held

        def held_bytes(self):
            return 7

    assert peak_bytes(Known(), CPU) == 7 + 2 * 4 * 3000


def test_our_held_memory_counts_masters_and_earlier_gradients_but_no_view(corpus):
    ours = pretraining(train_mlm, {"preset": "smoke", "learning_rate": 0.01}, corpus, CPU)
    ours.step()
    sizes = {bucket.role: bucket.weights.numel() for bucket in ours.optimizer.buckets}
    exact = 4 + 4 + 8  # weights, gradients and two moments
    assert ours.held_bytes() == exact * sum(sizes.values())
    ours.optimizer.hold_matrices_as(torch.bfloat16)
    rounded = 2 + 2 + 8 + 4 + 4 + 4  # with masters, their gradients, and earlier gradients
    assert ours.held_bytes() == exact * sizes.pop("scalar") + rounded * sum(sizes.values())


def test_tuning_keeps_gains_and_turns_back_from_losses():
    def trial(settings):
        tried.append(settings)
        return abs(math.log(settings["learning_rate"] / 2.25e-3)) + abs(
            settings["mask_prob"] - 0.45
        )

    tried, start = [], ModernBert.DEFAULTS
    best = bench_race.tune(start, trial, 10)
    assert best == start | {"learning_rate": 2.25e-3, "mask_prob": 0.45} and len(tried) == 10
    for knob in ("num_layers", "model_dim", "batch_size", "local_window"):
        assert len({settings[knob] for settings in tried}) > 1


@pytest.mark.parametrize(("first", "slope"), [(300, 0.5), (1000, 0.5), (4000, 0.5), (300, 0.25)])
def test_the_search_for_a_budget_ends_just_past_the_target(first, slope):
    def excess(steps):
        return slope * math.log(1000 / steps)

    assert 1000 <= min(s for s in bench_race.budgets(first, excess) if excess(s) <= 0) <= 1100


@pytest.mark.slow
def test_a_race_reports_each_rival_draws_and_resumes(tmp_path, shard_folder, monkeypatch):
    words = "race", "--train_data", shard_folder, "--output_dir", tmp_path, "--compile", "false"
    words += "--peer_tokens", 10_000, "--trial_tokens", 2000, "--trials", 2, "--valid_tokens", 2000
    rows = rows_of(tmp_path, *words)
    rivals = "transformers ModernBERT", "transformers ModernBERT with Muon", "KBERT's recipe"
    assert [row["rival"] for row in rows] == [name for name in rivals for _ in range(2)]
    assert [len(row["details"]["its trials"]) for row in rows] == 3 * [2, 0]
    for pair in (rows[:2], rows[2:4], rows[4:]):
        closer, other = sorted(pair, key=lambda row: row["times sooner"])
        assert closer["counts"] and not other["counts"]
    for row in rows:
        assert row["our loss"] <= row["loss"]
        assert row["times sooner"] == row["its seconds"] / row["our seconds"]
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(bench_race, "masked_loss", lambda *_, **__: pytest.fail("it trained again"))
    assert rows_of(tmp_path, *words) == rows


@pytest.mark.parametrize(("far", "steps"), [(None, 1000), (0.5, 1000), (2.0, 2000)])
def test_the_finishing_line_is_both_the_loss_and_the_far_context(
    tmp_path, shard_folder, monkeypatch, far, steps
):
    def train(settings, points):
        length = settings["num_steps"] / 1000
        return {"loss": 5 - 0.7 * math.log(length), "far_context": length, "seconds": length}

    flags = bench_race.Race(train_data=[str(shard_folder)], output_dir=str(tmp_path))
    track = bench_race.Racetrack(flags, CPU)
    monkeypatch.setattr(track, "train", train)
    assert steps <= 1000 * track.chase(5, 10**6, far)["far_context"] <= 1.1 * steps


def test_the_muon_rival_takes_torchs_own_step_without_its_rounding(corpus):
    settings = {"num_layers": 1, "model_dim": 32, "batch_size": 256, "lr_hidden": 0.01}
    exact, rounded = (ModernBert(settings, corpus, CPU) for _ in range(2))
    start = exact.model.model.layers[0].mlp.Wo.weight.detach().clone()
    gradient = torch.randn_like(start)
    for peer in (exact, rounded):
        peer.model.model.layers[0].mlp.Wo.weight.grad = gradient.clone()
    rounded.needs_fp32_muon = False
    changes = []
    for peer in (exact, rounded):
        peer.update()
        changes.append(peer.model.model.layers[0].mlp.Wo.weight.detach() - start)
    assert 0.002 < (changes[0] - changes[1]).norm() / changes[1].norm() < 0.2
    rate = 0.01 / 50  # at the first of 50 steps of warm-up
    assert torch.linalg.svdvals(changes[0])[0] == pytest.approx(rate, rel=0.3)


def test_nanot5s_optimizer_moves_each_tensor_by_a_share_of_its_own_size(corpus):
    settings = {"learning_rate": 0.02, "batch_size": 256, "num_steps": 20}
    peer = T5(bench_race.NANO_T5 | settings, corpus, CPU)
    before = [p.detach().clone() for p in peer.parameters]
    for param in peer.parameters:
        param.grad = torch.ones_like(param)
    peer.update()
    rate = 0.02 / 3  # at the first of three steps of warm-up
    for old, new in zip(before, peer.parameters, strict=True):
        assert ((old - new).norm() / old.norm()).item() == pytest.approx(rate, rel=0.03)


def test_muon_trains_t5s_matrices_but_not_its_tables(corpus):
    peer = T5(bench_race.MUON_T5 | {"batch_size": 256}, corpus, CPU)
    with_muon = set(peer.optimizers[1].param_groups[0]["params"])
    left = [name for name, p in peer.model.named_parameters() if p.ndim == 2 and p not in with_muon]
    assert [name.split(".")[-2] for name in left] == ["shared", *2 * ["relative_attention_bias"]]


@pytest.mark.slow
def test_the_long_track_keeps_its_baseline_and_scores_blimp_in_equal_time(
    tmp_path, shard_folder, monkeypatch, capsys
):
    def race(folder, *more):
        words = "race --track cpu-long --compile false --peer_tokens 2000 --valid_tokens 2000"
        places = "--train_data", shard_folder, "--cache_dir", tmp_path / "cache"
        return rows_of(tmp_path, *words.split(), *places, "--output_dir", tmp_path / folder, *more)

    def grammar(track, contestant, original=bench_race.Racetrack.grammar):
        scored.append(track.score(contestant))
        return original(track, contestant)

    monkeypatch.setattr(bench_race, "LONG_MUON", bench_race.MUON | {"num_layers": 1})
    monkeypatch.setattr(bench_race.Racetrack, "grammar", grammar)
    monkeypatch.setattr(bench_race, "interleaved", lambda *_: [[3.0], [2.0]])
    (first,), scored = race("a"), []
    assert not first["kept run"] and "kept run" not in capsys.readouterr().err
    assert first["details"]["its run"]["settings"]["num_steps"] == 15  # 10 of the usual model's
    assert first["our loss"] <= first["loss"]

    monkeypatch.setattr(bench_race, "source_files", lambda: {"model.py": "an edit"})
    pairs = [dict(UID="a", sentence_good=text, sentence_bad=text[::-1]) for text, _ in reviews(5)]
    again, theirs, ours = race("b", "--blimp", write_records(tmp_path / "blimp.jsonl", pairs))
    assert again["kept run"] and "kept run" in capsys.readouterr().err
    assert again["its seconds"] == theirs["seconds"] == first["its seconds"]
    assert scored == pytest.approx([first["loss"], ours["loss"]])  # so the weights were restored
    assert ours["pairs"] == 5
    assert ours["points ahead"] == pytest.approx(100 * (ours["blimp"] - theirs["blimp"]))

    monkeypatch.setattr(bench_race, "version", lambda name: "another release")
    assert not race("b")[0]["kept run"]


def test_our_run_in_equal_time_gets_the_steps_that_fill_the_baselines(tmp_path, shard_folder):
    flags = bench_race.Race(
        train_data=[str(shard_folder)], output_dir=str(tmp_path), track="cpu-long"
    )
    track = bench_race.Racetrack(flags, CPU)
    track.train = lambda settings, *_, **__: {"seconds": settings["num_steps"] / 40}
    assert bench_race.in_equal_time(track, 3000)["seconds"] == pytest.approx(3000, abs=0.1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--track cpu-long --recipe ul2", "drop --recipe"),
        ("--blimp blimp", "needs --track cpu-long"),
        ("--rivals t5", "KBERT's recipe"),
    ],
)
def test_a_race_refuses_flags_that_it_would_ignore(words, message, capsys):
    assert message in refusal(capsys, bench, "race", *words.split())


def test_a_race_trains_equal_settings_once_whatever_their_order(tmp_path, shard_folder):
    flags = bench_race.Race(train_data=[str(shard_folder)], output_dir=str(tmp_path))
    track = bench_race.Racetrack(flags, CPU)
    assert track.remembered([{"seed": 0, "num_steps": 9}], lambda: "first") == "first"
    assert track.remembered([{"num_steps": 9, "seed": 0}], lambda: "second") == "first"
    assert track.remembered([{"num_steps": 8, "seed": 0}], lambda: "third") == "third"


@pytest.mark.slow
def test_ul2_races_t5_under_one_scorer(tmp_path, corpus, shard_folder):
    ours = pretraining(
        train_ul2, {"preset": "cpu", "compile": False, "precision": "fp32"}, corpus, CPU
    )
    ours.step()
    own = Validation(corpus, ours.objective.mixture, 128, 4, ours.shape, CPU).score(
        ours.model, False
    )
    assert ul2_scorer(corpus, 512, CPU)(ours) == pytest.approx(own["val_loss"], rel=1e-5)
    words = "race --recipe ul2 --compile false --peer_tokens 12000 --trial_tokens 2000 --trials 2"
    more = "--rivals", "muon", "--train_data", shard_folder, "--output_dir", tmp_path
    rows = rows_of(tmp_path, *words.split(), *more)
    assert [row["rival"] for row in rows] == 2 * ["transformers T5 with Muon"]
    assert all(row["our loss"] <= row["loss"] for row in rows)


@pytest.mark.slow
def test_the_speedruns_gpt_races_gpt2_of_its_size_under_one_scorer(tmp_path, corpus, shard_folder):
    ours = pretraining(
        train_mup, SMALL_SPEEDRUN | {"compile": False, "precision": "fp32"}, corpus, CPU
    )
    for _ in range(3):
        ours.step()
    scorer, peer = gpt_scorer(corpus, 512, CPU), Gpt2({"num_steps": 2}, corpus, CPU)
    tokenizer = DecoderTokenizer.for_new_model(corpus.tokenizer)
    valid = next_token.validation_rows(corpus.valid, tokenizer, 512, ours.flags.row_length)
    own = evaluate(ours.model, validation_batches(valid, 512, CPU), CPU)
    assert scorer(ours) == pytest.approx(own, rel=1e-5)
    ids = torch.from_numpy(valid.tokens)
    assert scorer(peer) == pytest.approx(peer.model(ids, labels=ids).loss.item(), rel=3e-3)
    theirs, config = peer.model.config, ours.model.config
    assert (theirs.n_layer, theirs.n_embd) == (config.num_layers, config.model_dim)
    words = "race --recipe gpt --compile false --peer_tokens 8000 --trial_tokens 2000 --trials 2"
    more = "--seed", 3, "--train_data", shard_folder, "--output_dir", tmp_path
    rows = rows_of(tmp_path, *words.split(), *more)
    assert [row["settings"] for row in rows] == ["tuned", "known good"]
    for row in rows:
        assert row["rival"] == "transformers GPT-2" and row["our loss"] <= row["loss"]
        assert {row["details"][side]["settings"]["seed"] for side in ("its run", "our run")} == {3}


@pytest.mark.parametrize("kind", [Gpt2, T5, ModernBert])
def test_a_rival_that_had_no_trials_still_gets_its_fastest_path(
    kind, tmp_path, shard_folder, monkeypatch
):
    class Unbuilt(kind):
        def __init__(self, settings, *_):
            self.step = self.path = settings

    def times(paths, *_):
        slow = ([x["precision"] == "fp32", not x["compile"], "sdpa" in x.values()] for x in paths)
        return np.array([[sum(reasons)] for reasons in slow])

    flags = bench_race.Race(train_data=[str(shard_folder)], output_dir=str(tmp_path))
    track = bench_race.Racetrack(flags, CPU)
    track.precisions, track.baseline = ["fp32", "bf16"], Unbuilt
    monkeypatch.setattr(peers, "interleaved", times)
    path = {"precision": "bf16", "compile": True, "attention": "eager"}
    assert track.fastest(kind.DEFAULTS, True) == kind.DEFAULTS | path


def test_a_grouped_baseline_pads_little_and_shows_the_memory_of_its_longest_batch(
    tmp_path, modernbert, monkeypatch
):
    def noted(peer, ids, labels, original=peers.Padded.run_padded):
        seen.append((ids.shape[1], (ids >= 0).float().mean().item()))
        return original(peer, ids, labels)

    path = write_tsv(
        tmp_path / "t.tsv", [("fox " * (1 + i // 4) + str(i), i % 2) for i in range(99)]
    )
    words = "--base_model", str(modernbert), "--train_data", str(path), "--learning_rate", "1e-5"
    ours = EncoderTuning(words, CPU).start()
    peer, seen = peers.Padded(ours, 4), []
    monkeypatch.setattr(peers.Padded, "run_padded", noted)
    for _ in range(UNTIMED_STEPS + 5):
        peer.step()
    lengths, filled = np.array(seen).T
    assert filled.mean() > 0.9  # batches drawn at random would be a third padding
    assert lengths[UNTIMED_STEPS - 1] == lengths.max()
    assert lengths[UNTIMED_STEPS:].mean() == pytest.approx(ours.reader.lengths.mean(), rel=0.2)


@pytest.mark.slow
def test_speed_measures_training_and_data(tmp_path, shard_folder, chat_file, capsys, monkeypatch):
    monkeypatch.setattr("lmsprint.bench.speed.LABELLED_ROWS", [50])
    monkeypatch.setattr("lmsprint.bench.speed.SMALL_TEXT", 1000)
    monkeypatch.setitem(bench_speed.CONVERSATION_LENGTH, "cpu", 96)  # so that 8 fill several rows
    words = "--train_data", shard_folder.parent / "text.jsonl", "--tokenizer", shard_folder
    words += "--labelled_data", write_tsv(tmp_path / "t.tsv", reviews(99)), "--rounds", 1
    words += "--parts", *bench_speed.Speed.parts[:-3]
    sizes = "--lengths 32 256 --model_dim 64 --batch_sizes 256 256 --compile false"
    rows = rows_of(tmp_path, "speed", *words, *sizes.split(), "--instruction_data", chat_file)
    scaling, loader, small, large, writing, reading, *starts = (
        x for x in rows if "recipe" not in x
    )
    assert [(row["labelled rows"], row["start"]) for row in starts] == [
        (50, "first"),
        (50, "from the cache"),
    ]
    assert all(row["seconds"] > 0 and 0 <= row["MiB added"] < 300 for row in starts)
    stages = [row["at ten times the corpus"] for row in (writing, reading)]
    assert stages == ["prepare.py", "an epoch's reading"]
    assert 0 < small["tokens"] < large["tokens"] and large["the peer's MiB"] > 0

    steps = [row for row in rows if "recipe" in row]
    for own, other in zip(steps[::2], steps[1::2], strict=True):
        ratio = own["tokens/s"]["median"] / other["tokens/s"]["median"]
        assert own["times the peer"]["median"] == pytest.approx(ratio)
        assert own["of its memory"] == pytest.approx(own["peak MiB"] / other["peak MiB"])
    assert [row["recipe"] for row in steps[::4]] == ["mlm", "classify", "ul2", "gpt", "instruction"]
    for less, more in zip(steps[::4], steps[2::4], strict=True):
        assert (less["length"], less["batch"]) < (more["length"], more["batch"])
    assert (scaling["micro-batch"], loader["part"]) == ("64 and 640", "loader")
    assert "times the peer" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("part", ["classes", "tags", "generation"])
def test_speed_sets_predict_beside_a_peer_that_gives_the_same_answers(
    part, tmp_path, shard_folder, monkeypatch
):
    def with_a_drawn_head(model, head, original=bench_speed.with_head):
        torch.manual_seed(0)
        for param in original(model, head).parameters():  # or every text would get one answer
            param.data += 0.3 * torch.randn_like(param)
        return model

    monkeypatch.setattr(bench_speed, "with_head", with_a_drawn_head)
    monkeypatch.setattr(bench_speed, "has_fast_bf16", lambda device: False)
    words = "--model_dim 64 --rounds 1 --texts 64 --parts", part
    one, many = rows_of(tmp_path, "speed", "--train_data", shard_folder, *" ".join(words).split())
    assert (one["texts"], many["texts"]) == (1, 4 if part == "generation" else 64)
    assert many["answers as in fp32"] > 0.9
    assert 100 < many["peak MiB"] < 1000


def test_a_part_without_its_input_is_skipped(tmp_path, shard_folder):
    parts = ["prepare", "corpus", "classify", "instruction"]
    rows = rows_of(tmp_path, "speed", "--train_data", shard_folder, "--parts", *parts)
    assert [row["part"] for row in rows] == ["prepare.py", *parts[1:]]
    assert all(row["skipped"].startswith("it needs") for row in rows)


@needs_triton
@pytest.mark.slow
def test_the_gpu_command_rehearses_on_two_cpu_ranks(tmp_path):
    words = "gpu", "--preset", "smoke", "--json", tmp_path / "gpu.json"
    launch("bench.py", *words, ranks=2, cwd=tmp_path)
    assert not list(tmp_path.glob("runs/*"))
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert [row["passed"] for row in rows if "check" in row] == [True] * 19
    assert {next(iter(row)) for row in rows} == {"check", "ranks", "profile", "recipe"}
    assert [row["model"] for row in rows if "recipe" in row] == 5 * ["lmsprint", "transformers"]


@needs_triton
def test_the_gpu_command_reports_a_wrong_kernel_and_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        ops, "xxt_triton", lambda *args, **more: ops.xxt_plain(*args, **more).tril()
    )
    monkeypatch.setattr(bench_gpu, "CHECKS", ("kernels",))
    monkeypatch.setattr(bench_gpu, "COMPARISONS", {"instruction": 0})
    rows = rows_of(tmp_path, "gpu", "--preset", "smoke", "--minutes", 600, status=1)
    assert [row["check"] for row in rows if row.get("passed") is False] == [
        "the muon kernel, 32 columns",
        "the muon kernel, 64 columns",
    ]
    assert (rows[-1]["recipe"], rows[-1]["model"]) == ("instruction", "transformers")
    capsys.readouterr()
    assert "found no GPU" in refusal(capsys, bench, "gpu")


def failed_checks(tmp_path, monkeypatch, stage):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench_gpu, "CHECKS", (stage,))
    monkeypatch.setattr(bench_gpu, "COMPARISONS", {})
    rows = rows_of(tmp_path, "gpu", "--preset", "smoke", "--minutes", 600, status=1)
    return [row["check"] for row in rows if row.get("passed") is False]


def test_the_gpu_command_fails_on_a_wrong_grouped_matmul(tmp_path, monkeypatch):
    right = torch.nn.functional.grouped_mm
    monkeypatch.setattr(
        torch.nn.functional, "grouped_mm", lambda x, w, offs: right(x, w.flip(0), offs=offs)
    )
    assert failed_checks(tmp_path, monkeypatch, "experts") == ["the experts' grouped matmul"]


def test_the_gpu_command_fails_on_a_wrong_flash_attention(tmp_path, monkeypatch):
    def with_flash(stages, *arguments, build=bench_gpu.Stages.__init__):
        build(stages, *arguments)
        stages.flash_versions = [2]

    def blind_to_documents(q, k, v, *_, window_size):
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(0, 1)

    monkeypatch.setattr(bench_gpu.Stages, "__init__", with_flash)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", blind_to_documents)
    failed = failed_checks(tmp_path, monkeypatch, "attention")
    assert len(failed) == 6 and all(name.startswith("flash attention") for name in failed)


def test_the_gpu_command_fails_on_a_fault_that_warm_up_would_step_around(tmp_path, monkeypatch):
    def faulty(model, flags, world, dropout, races):
        races.append(Timing("the mlp kernel", fault="its results are off by 0.5"))
        return False

    monkeypatch.setattr(warmup, "choose_path", faulty)
    assert failed_checks(tmp_path, monkeypatch, "step") == ["the masked LM's warm-up"]


@pytest.mark.slow
def test_the_gpu_command_fails_on_a_resume_that_loses_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "load_optimizer_state", lambda *_: None)
    monkeypatch.setattr(train_mlm.Transformer, "load_state_dict", lambda *_, **__: None)
    monkeypatch.setattr(exports, "check", lambda *_: None)
    failed = failed_checks(tmp_path, monkeypatch, "real_run")
    assert failed == ["a run trains, saves, resumes and exports"]
