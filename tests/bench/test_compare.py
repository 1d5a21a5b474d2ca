import json
import math
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, documents, refusal, run_main, write_tsv
from scipy import stats
from store import current_commands

import bench
from lmsprint.bench import commands, compare, verdict

COMMAND = "python train.py"
IDENTITY = "-c", "user.name=Ada", "-c", "user.email=ada@example.org"


def git(*words):
    return subprocess.check_output(["git", *IDENTITY, *words], text=True)


def commit():
    git("add", "-A")
    git("commit", "-qm", "Change")


def edit(old, new, name="train.py"):
    text = Path(name).read_text()
    assert text.count(old) == 1
    Path(name).write_text(text.replace(old, new))


@pytest.fixture
def empty_repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    Path(".gitignore").write_text("runs/\n*.json*\n__pycache__/\n")


@pytest.fixture
def repo(empty_repo, monkeypatch):
    monkeypatch.setattr(compare, "draw", lambda *_: None)  # which takes longer than the runs
    shutil.copy(ROOT / "tests/bench/modelled_recipe.py", "train.py")
    commit()


@pytest.fixture
def checkout(empty_repo):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, ".")
    shutil.copytree(ROOT / "lmsprint", "lmsprint")
    commit()


def report(*words):
    Path("launched.jsonl").unlink(missing_ok=True)
    assert run_main(bench, *words, "--json", "out.json") == 0
    return json.loads(Path("out.json").read_text())


def launched():
    path = Path("launched.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def sides(figures):
    return [row for row in figures["rows"] if "side" in row]


# ------------------------------ The stopping rule


def simulated(gain, trials, shared=0.0):
    """The share of each verdict. A run's loss has a deviation of 1, of whose variance the sides
    share `shared` through their seed."""
    rng, found = np.random.default_rng(0), []
    flags = compare.Compare(sides=("",))
    for _ in range(trials):
        by_seed, a, b = rng.normal(size=(3, flags.seeds))
        a, b = (shared**0.5 * by_seed + (1 - shared) ** 0.5 * x for x in (a, b))
        for count in range(verdict.FIRST_LOOK, flags.seeds + 1):
            interval = verdict.paired_gain((a - b + gain)[:count].tolist(), flags.seeds)
            side = SimpleNamespace(flags=flags, figures=a[:count].tolist())
            word = compare.judge(side, interval, 1.0, 1.0, count == flags.seeds).split()[0]
            if word != "undecided":
                break
        found.append(word)
    return {word: found.count(word) / trials for word in ("better", "worse", "no", "undecided")}


@pytest.mark.slow
def test_equal_sides_get_a_winner_at_most_once_in_a_hundred():
    shares = simulated(0, 4000)
    assert shares["better"] + shares["worse"] <= 0.01 and shares["no"] > 0.7


@pytest.mark.parametrize("shared", [0.0, 0.5], ids=["of a run", "of a pair's difference"])
def test_a_gain_of_two_deviations_is_found_four_times_in_five(shared):
    assert simulated(2, 300, shared)["better"] >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("steps", [10, 1000])
def test_equal_sides_get_no_winner_on_a_machine_whose_speed_wanders(steps, repo, monkeypatch):
    """The whole loop. A step's time jumps by 10% from run to run, and drifts by 5% a run."""

    def train(side, folder, index, count, validations=0):
        folder.mkdir(parents=True, exist_ok=True)
        drift[0] += rng.normal(0, 0.05)
        seconds = count * math.exp(drift[0] + rng.normal(0, 0.1))
        loss = 9 - 0.7 * math.log(count) + 0.02 * by_seed[index] + rng.normal(0, 0.001)
        run = dict(val_loss=loss, steps=count, train_seconds=seconds, hardware="cpu", source={})
        return run | {"folder": str(folder)}

    monkeypatch.setattr(compare.Side, "train", train)
    monkeypatch.setattr(compare.reports, "write_report", lambda *_: None)
    monkeypatch.setattr(compare, "say", lambda _: None)
    rng, winners, trials = np.random.default_rng(0), 0, 500
    flags = compare.Compare(sides=(f"{COMMAND} --num_steps {steps}",))
    for _ in range(trials):
        drift, by_seed = [0.0], rng.normal(size=flags.seeds)
        a, b = (compare.read_side(flags, flags.sides[0]) for _ in "AB")
        winners += compare.judge_pairs(a, b, Path("runs"))[0].startswith(("better", "worse"))
    assert winners <= 0.01 * trials


@pytest.mark.parametrize("stalled", ["rehearsal_A", "rehearsal_B"])
@pytest.mark.slow
def test_a_stall_in_a_rehearsal_costs_neither_the_length_nor_the_verdict(
    stalled, repo, monkeypatch
):
    monkeypatch.setenv("STALLED", stalled)
    edit("GAIN = 0.0", "GAIN = 0.3")
    figures = report("compare", f"{COMMAND} --minutes 0.1", "--seeds", 5)
    assert figures["verdict"].startswith("better")
    assert [side["seconds"] for side in sides(figures)] == pytest.approx([6, 6], rel=0.1)


def test_the_intervals_are_scipys():
    a, b = [4.70, 4.72, 4.69], [4.60, 4.66, 4.63, 4.59]
    welch = stats.ttest_ind(b, a, equal_var=False).confidence_interval(0.99)
    assert verdict.unpaired_gain(a, b)[1:] == pytest.approx(tuple(welch))
    for budget, level in [(3, 0.99), (12, 0.999)]:
        paired = stats.ttest_1samp(a, 0).confidence_interval(level)
        assert verdict.paired_gain(a, budget)[1:] == pytest.approx(tuple(paired))
    assert verdict.unpaired_gain([1, 1], [2, 2]) == (1, 1, 1)


# ------------------------------ The loop, on a modelled recipe


def test_an_edit_is_judged_against_the_last_commit_which_stays_untouched(repo, capsys):
    edit("GAIN = 0.0", "GAIN = 0.3")
    Path("helper.py").write_text("NEW = 1\n")
    Path(".gitignore").touch()  # which `git diff` would note in the index
    before = Path(".git/index").read_bytes(), Path("train.py").read_bytes()
    figures = report("compare", COMMAND)
    assert before == (Path(".git/index").read_bytes(), Path("train.py").read_bytes())
    assert figures["verdict"] == "better at equal time"
    assert figures["99% interval"][0] < 0.3 < figures["99% interval"][1]
    shown = capsys.readouterr().out
    assert "+GAIN = 0.3" in shown and "+NEW = 1" in shown
    commit()
    assert report("compare", COMMAND, "--against", "HEAD~")["verdict"].startswith("better")
    assert report("compare", COMMAND)["verdict"].startswith("no gain")
    rows = report("ledger")["rows"]
    assert [row["verdict"][:2] for row in rows] == ["be", "be", "no"]
    assert [row["diff"] for row in rows] == ["train.py helper.py +2 -1", rows[1]["diff"], None]
    assert rows[0]["revision"] == git("rev-parse", "--short", "HEAD~").strip()
    assert "+GAIN = 0.3" in rows[0]["details"]["diff"]


def test_a_gain_that_costs_more_time_than_it_is_worth_wins_only_at_equal_steps(repo):
    edit("GAIN = 0.0\nCOST = 1.0", "GAIN = 0.1\nCOST = 1.5")  # the time is worth 0.28
    figures = report("compare", COMMAND)
    assert figures["verdict"] == "worse at equal time"
    assert [side["steps"] for side in sides(figures)] == pytest.approx([400, 400 / 1.5], rel=0.05)
    assert report("compare", COMMAND, "--equal", "steps")["verdict"] == "better at equal steps"


@pytest.mark.parametrize("lengths", [(100, 400), (400, 100)])
@pytest.mark.parametrize("equal", ["time", "steps"])
def test_training_longer_is_no_gain(repo, lengths, equal):
    both = (f"{COMMAND} --num_steps {steps}" for steps in lengths)
    assert report("compare", *both, "--equal", equal, "--seeds", 5)["verdict"][:2] in ("no", "un")


@pytest.mark.parametrize("slowness", [0.5, 2])
@pytest.mark.slow
def test_a_kept_baseline_gives_no_winner_when_the_machines_speed_changes(
    repo, slowness, monkeypatch
):
    words = "compare", f"{COMMAND} --minutes 0.1", "--seeds", 6, "--smallest_gain", 1e-9
    edit("GAIN = 0.0", "GAIN = 0.00001")
    steps = sides(report(*words))[0]["steps"]
    assert steps == pytest.approx(600, rel=0.1)
    monkeypatch.setenv("MACHINE_SLOWNESS", str(slowness))
    figures = report(*words)
    assert figures["verdict"].startswith("undecided")
    assert sides(figures)[1]["steps"] == pytest.approx(steps, rel=0.05)
    assert max(run["steps"] for run in launched() if not run["gain"]) == math.ceil(steps / 4)


@pytest.mark.slow
def test_the_baseline_is_kept_until_its_code_or_command_changes(repo):
    def baseline_runs(command=COMMAND):
        assert report("compare", command, "--seeds", 3)["verdict"].startswith("better")
        return [run["steps"] for run in launched() if run["gain"] < 1]

    edit("GAIN = 0.0", "GAIN = 2.0")
    assert baseline_runs() == [30, 400, 400, 400]
    edit("GAIN = 2.0", "GAIN = 0.0")
    Path("notes.md").write_text("No code.\n")
    commit()
    edit("GAIN = 0.0", "GAIN = 3.0")
    assert baseline_runs() == [30, 100]  # a rehearsal, and one timing
    assert baseline_runs(f"{COMMAND} --lr 1.1").count(400) == 3
    edit("GAIN = 3.0", "GAIN = 0.5")
    commit()
    edit("GAIN = 0.5", "GAIN = 3.0")
    assert baseline_runs().count(400) == 3


def test_a_figure_that_is_a_time_never_comes_from_a_kept_run(repo, monkeypatch, capsys):
    words = "compare", COMMAND, "--figure", "train_seconds", "--seeds", 3
    assert "add --equal steps" in refusal(capsys, bench, *words)
    for slowness in "12":
        monkeypatch.setenv("MACHINE_SLOWNESS", slowness)
        assert report(*words, "--equal", "steps")["verdict"].startswith("no gain")


def test_each_sides_own_bench_gives_its_roofline(repo):
    Path("bench.py").write_text("""import sys
path = sys.argv[sys.argv.index("--json") + 1]
open(path, "w").write('{"roofline_ms": 20}')""")
    commit()
    edit("20", "25", "bench.py")
    rows = sides(report("compare", COMMAND, "--equal", "steps", "--roofline"))
    assert [row["ms a step on an H100, estimated"] for row in rows] == [20, 25]


def test_the_same_folder_adds_seeds_which_start_at_each_commands_own(repo):
    words = "compare", COMMAND, f"{COMMAND} --seed 60", "--output_dir", "runs/x"
    words += "--smallest_gain", 1e-9
    report(*words, "--seeds", 3)
    assert sides(report(*words, "--seeds", 4))[1]["seeds"] == 4
    assert [run["seed"] for run in launched() if run["steps"] > 30] == [3, 63]


def test_flags_that_differ_a_leak_and_a_divergence_are_reported(repo):
    figures = report("compare", f"{COMMAND} --lr 2", f"{COMMAND} --leak blocks.0")
    assert figures["verdict"] == "better at equal time; but B LEAKS (blocks.0)"
    assert {"flag": "--lr", "A": "2.0", "B": "1.0"} in figures["rows"]
    assert [side["runs"] for side in sides(figures)] == ["--lr 2", "--leak blocks.0"]
    assert report("compare", COMMAND, f"{COMMAND} --lr 100")["verdict"].startswith("worse: B div")
    with pytest.raises(compare.Diverged):
        report("compare", f"{COMMAND} --lr 100")


def test_what_cannot_be_compared_is_refused_before_any_full_run(repo, capsys):
    edit('"usual"', '"easier"')
    for words, message in [
        ([COMMAND], "the code that makes the validation examples"),
        ([COMMAND, f"{COMMAND} --row_length 9"], "differ in --row_length"),
        ([COMMAND, f"{COMMAND} --absent"], "--absent"),
        ([COMMAND, COMMAND, "--figure", "accuracy"], "they have val_loss"),
        ([COMMAND, "--against", "absent"], "knows no commit absent"),
        ([f"{COMMAND} --output_dir x"], "take --output_dir out"),
        ([f"{COMMAND} --exit_steps 3"], "stops early"),
        (["python absent.py"], "does not exist"),
        (["absent"], "neither a command nor"),
    ]:
        assert message in refusal(capsys, bench, "compare", *words)
    assert {run["steps"] for run in launched()} == {30}
    shutil.copy("train.py", "new.py")
    assert "commit the baseline first" in refusal(capsys, bench, "compare", "python new.py")
    commit()
    assert report("compare", "python new.py")["verdict"].startswith("no gain")
    shutil.rmtree(".git")
    assert "give two commands" in refusal(capsys, bench, "compare", COMMAND)
    assert report("compare", COMMAND, f"{COMMAND} --lr 2")["verdict"].startswith("worse")


def test_an_edit_in_the_middle_of_a_comparison_is_refused(repo, capsys, monkeypatch):
    def add(pairs, usual=compare.Pairs.add):
        usual(pairs)
        Path("train.py").write_text(Path("train.py").read_text() + "#")

    monkeypatch.setattr(compare.Pairs, "add", add)
    assert "Edit nothing" in refusal(capsys, bench, "compare", COMMAND)


def test_a_revision_without_digests_is_matched_by_its_flags_and_named(repo, capsys):
    edit('"validation_digest"', '"unknown"')
    commit()
    edit('"unknown"', '"validation_digest"')
    assert "; A predates the checks" in report("compare", COMMAND)["verdict"]
    words = COMMAND, f"{COMMAND} --row_length 9", "--against", "HEAD"
    assert "differ in --row_length" in refusal(capsys, bench, "compare", *words)


def test_a_length_is_replaced_in_whatever_spelling_it_has(tmp_path):
    (config := tmp_path / "a.json").write_text('{"num_train_epochs": 2}')
    command = commands.read_command(f"{ROOT}/train_ul2.py {config} --preset smoke --max_steps 9")
    words = command.with_flags(epochs=None, minutes=None, num_steps=5)[2:]
    given = current_commands()["train_ul2"].parse(words)
    assert given == {"preset": "smoke", "epochs": None, "num_steps": 5}
    ours = {*compare.LENGTHS, "seed", "output_dir", "export", "valid_loss_every", "exit_steps"}
    for recipe in current_commands().values():
        assert {k: v for k, v in recipe.all_aliases.items() if v in ours}.items() <= (
            commands.ALIASES.items()
        )


# ------------------------------ Finished runs


def finished(name, losses, seconds=10, **identity):
    for seed, loss in enumerate(losses):
        (folder := Path(name, str(seed))).mkdir(parents=True)
        result = {"val_loss": loss, "far_context": loss - 4, "train_seconds": seconds}
        (folder / "run.json").write_text(json.dumps({"identity": identity | {"--seed": seed}}))
        (folder / "result.json").write_text(json.dumps(result | {"validation_digest": "x"}))
    return name


@pytest.mark.parametrize(
    ("losses", "seconds", "more", "expected"),
    [
        ([4.60, 4.61, 4.59], 10, [], "better at equal time"),
        ([4.60, 4.61, 4.59], 5, [], "better at equal time"),
        ([4.60, 4.61, 4.59], 11, [], "undecided: B trained 1.10 times as long"),
        ([3.60, 3.61, 3.59], 11, [], "better at equal time"),
        ([3.60, 3.61, 3.59], 40, [], "undecided: B trained 4.00 times as long"),
        ([4.60, 4.61, 4.59], 11, ["--equal", "steps"], "better at equal steps"),
        ([4.80, 4.81, 4.79], 10, [], "worse at equal time"),
        ([4.80, 4.81, 4.79], 5, [], "undecided: A trained 2.00 times as long"),
        ([4.80, 4.81, 4.79], 10, ["--figure", "far_context"], "better at equal time"),
        ([3.70, 3.80], 10, [], "undecided at equal time"),
        ([4.70, 4.72, 4.69], 10, ["--smallest_gain", 0.1], "no gain over 0.1 at equal time"),
    ],
)
def test_finished_runs_are_judged(empty_repo, losses, seconds, more, expected):
    a, b = finished("a", [4.70, 4.72, 4.69]), finished("b", losses, seconds)
    assert report("compare", a, f"{b}/*", *more)["verdict"] == expected


def test_finished_runs_that_do_not_compare_are_refused(empty_repo, capsys):
    a, b = finished("a", [4.7, 4.8]), finished("b", [4.6, 4.5], **{"the training data": "other"})
    assert "differ in the training data" in refusal(capsys, bench, "compare", a, b)
    assert "two or more" in refusal(capsys, bench, "compare", a, "a/0")
    assert "need a second side" in refusal(capsys, bench, "compare", a)


# ------------------------------ Sweeps


def test_a_sweep_finds_the_best_names_an_edge_and_goes_on(repo, capsys):
    words = "sweep", COMMAND, "--num_steps", 50, "--lr", 4, 2, 100
    figures = report(*words)
    assert figures["best_command"] == f"{COMMAND} --num_steps 50 --lr 2"
    assert "--lr is at the edge" in figures["verdict"]
    assert [row["diverged"] for row in figures["rows"][:3]] == [False, False, True]
    figures = report(*words, 1, 0.5)
    assert len(launched()) == 2 and figures["verdict"] == "best: --num_steps 50 --lr 1"
    (picture,) = Path("runs").glob("*/sweep.png")
    assert picture.read_bytes().startswith(b"\x89PNG")
    edit("GAIN = 0.0", "GAIN = 1.0")
    assert report(*words)["val_loss"] < figures["val_loss"] and len(launched()) == 2
    assert [row["verdict"][:5] for row in report("ledger")["rows"]] == 3 * ["best:"]
    words = "sweep", COMMAND, "--row_length", 8, 9
    assert "differ in --row_length" in refusal(capsys, bench, *words)
    assert "usage" in refusal(capsys, bench, "sweep", COMMAND)


# ------------------------------ The real recipes


def command_of(script, shard_folder, more=""):
    return f"python {script}.py --preset smoke --train_data {shard_folder} {more}"


@pytest.mark.slow
def test_a_real_recipe_is_swept_compared_and_drawn(empty_repo, shard_folder):
    command = command_of(ROOT / "train_mlm", shard_folder, "--num_steps 12")
    best = report("sweep", command, "--lr_embed", 0.02, 1e-6)["best_command"]
    assert best == f"{command} --lr_embed 0.02"
    words = f"{command} --lr_embed 1e-6", best, "--seeds", 2, "--output_dir", "runs/x"
    a, b = sides(report("compare", *words))
    results = [json.loads(x.read_text()) for x in Path("runs/x").glob("B_*/*/result.json")]
    assert b["loss"] == pytest.approx(np.mean([x["val_loss"] for x in results])) != a["loss"]
    assert Path("runs/x/compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "easier"), [("train_mup", "--row_length 32"), ("train_ul2", "--denoisers R:1:0.05")]
)
def test_an_easier_validation_is_refused(empty_repo, shard_folder, script, easier, capsys):
    command = command_of(ROOT / script, shard_folder)
    message = refusal(capsys, bench, "compare", command, f"{command} {easier}")
    assert "score different things" in message and easier.split()[0] in message


@pytest.mark.slow
def test_a_gpt_that_sees_the_next_token_is_refused(checkout, shard_folder, capsys):
    edit("\nclass Block(", LOOKS_AHEAD + "\n\nclass Block(", "model.py")
    assert "--allow_leaks" in refusal(
        capsys, bench, "compare", command_of("train_mup", shard_folder)
    )
    assert not Path("runs/baselines").exists()


LOOKS_AHEAD = """
def with_next_token(self, x, *more, usual=MLP.forward, **named):
    return usual(self, x + x.roll(-1, 0), *more, **named)


MLP.forward = with_next_token
"""


@pytest.mark.slow
def test_blimp_scores_each_side_by_its_own_code(checkout, shard_folder):
    """Either side's weights are refused by the other side's code."""
    Path("ops.py").write_text(Path("ops.py").read_text() + "\nrelu2 = torch.tanh\n")
    texts = [text for text in documents(90) if len(text) < 90][:20]
    rows = [("x", good, bad) for good, bad in zip(texts[::2], texts[1::2], strict=True)]
    table = write_tsv(Path("blimp.tsv"), rows, ("UID", "sentence_good", "sentence_bad"))
    words = "--figure", "blimp", "--blimp", table, "--seeds", 2, "--equal", "steps"
    a, _ = sides(report("compare", command_of("train_mlm", shard_folder), *words))
    for folder, figure in a["details"].items():  # this process has the unedited code
        assert report("score", folder, "--blimp", table)["blimp"] == figure
