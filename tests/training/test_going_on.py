"""A run after another, and a run whose data or precision changes."""

import json
import shutil

import pytest
from helpers import documents, losses, refusal, result_of, run_main, write_jsonl, write_shard
from stand_in_hub import hub_here as hub_here
from store import STORED

import data
import finetune
import finetune_decoder
import optim
import train_mlm
import train_mup
import train_ul2
from lmsprint.errors import InputError, RunError
from lmsprint.text.corpus import HUB_CORPORA, HubShards, load_corpus
from lmsprint.text.earlier import first_shard
from lmsprint.text.flags import DataFlags
from lmsprint.training import pretraining
from lmsprint.training.going_on import require_same_validation


@pytest.fixture
def steps_read(monkeypatch):
    """The rows of each step that is planned."""
    plans = []
    for module in (pretraining, finetune_decoder):
        monkeypatch.setattr(
            module, "plan_steps", lambda *a: plans.append(data.plan_steps(*a)) or plans[-1]
        )
    return plans


@pytest.mark.parametrize("script", [train_mlm, train_ul2, train_mup, finetune])
@pytest.mark.slow
def test_a_run_on_a_base_reads_on_where_that_stopped(
    script, llama, shard_folder, tmp_path, steps_read, capsys
):
    flags = "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 2, "--batch_size", 256
    flags += ("--row_length", 64, *["--task", "gpt"] * (script is finetune))
    first = ["--base_model", llama] * (script is finetune)
    run_main(script, *flags, *first, "--output_dir", tmp_path / "a")
    run_main(script, *flags, "--base_model", tmp_path / "a", "--output_dir", tmp_path / "b")
    assert "going on where" in capsys.readouterr().err
    last = *flags, "--base_model", tmp_path / "b/model", "--export", "false"
    run_main(script, *last, "--output_dir", tmp_path / "c")
    assert [row for plan in steps_read for rows in plan for row in rows] == list(range(24))
    assert result_of(tmp_path / "c")["epochs"] == result_of(tmp_path / "a")["epochs"]
    if script is train_mlm:
        moved = shutil.copytree(tmp_path / "b/model", tmp_path / "elsewhere/model")
        run_main(script, *last, "--output_dir", tmp_path / "f", "--exit_steps", 1)
        run_main(script, *last, "--output_dir", tmp_path / "f", "--base_model", moved)
        assert losses(tmp_path / "f") == losses(tmp_path / "c")
        run_main(script, *last, "--output_dir", tmp_path / "d", "--first_row", 0)
        run_main(script, *last, "--output_dir", tmp_path / "e", "--seed", 1)
        assert steps_read[-2][0].start == steps_read[-1][0].start == 0
        assert "with --seed 0, this run goes on" in capsys.readouterr().err


def test_going_on_from_the_default_corpus_takes_new_shards(
    hub_here, shard_folder, tmp_path, monkeypatch
):
    source = HubShards("owner/set", "train_{}.bin", range(1, 6), "val.bin", str(shard_folder))
    monkeypatch.setitem(HUB_CORPORA, "fineweb-edu", source)
    for i, name in enumerate(["val", *(f"train_{i}" for i in source.indices)]):
        shard = write_shard(tmp_path / "x", [1, *[50 + i] * 1198, 2])
        hub_here.files[f"datasets/owner/set/{name}.bin"] = shard.read_bytes()

    def fetched(name, steps, *more):
        hub_here.downloads.clear()
        flags = "--preset", "smoke", "--default_data", "fineweb-edu", "--num_steps", steps
        assert run_main(train_mlm, *flags, "--output_dir", tmp_path / name, *more) == 0
        return [name[-5] for name in hub_here.downloads if "train" in name]

    assert fetched("a", 1) == ["1"]
    assert fetched("b", 2, "--base_model", tmp_path / "a", "--exit_steps", 1) == ["2", "3"]
    moved = shutil.move(tmp_path / "a/model", tmp_path / "moved")
    assert fetched("b", 2, "--base_model", moved) == []
    assert fetched("c", 1, "--base_model", tmp_path / "b", "--export", "false") == ["4"]


def test_the_shards_that_a_run_of_0_2_took_follow_from_its_length(tmp_path):
    was = {"--num_steps": 4000, "--batch_size": 2**18, "--epochs": None}  # 1.05e9 tokens
    run = {"identity": was | {"the published corpus": "owner/set"}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    flags = pretraining.PretrainFlags(base_model=str(tmp_path / "model"))
    assert [first_shard(flags, repo, 99) for repo in ("owner/set", "owner/other")] == [11, 0]


def test_after_a_file_has_left_nothing_that_was_learned_validates(shard_folder, tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    files = [write_jsonl(folder / f"{i}.jsonl", documents(60, i)) for i in range(3)]
    flags = "--preset", "smoke", "--num_steps", 1, "--train_data", folder
    run_main(train_mlm, *flags, "--tokenizer", shard_folder, "--output_dir", tmp_path / "a")
    data_flags = DataFlags(train_data=(str(folder),), tokenizer=str(shard_folder))
    require_same_validation(tmp_path / "a", load_corpus(data_flags, None).valid)
    left = files[-1].rename(tmp_path / "left.jsonl")
    with pytest.raises(InputError, match="has changed since it ran"):
        require_same_validation(tmp_path / "a", load_corpus(data_flags, None).valid)
    flags += "--base_model", tmp_path / "a", "--export", "false", "--output_dir"
    for same_place in (folder, files[0], folder / "*.jsonl"):
        words = *flags, tmp_path / "b", "--train_data", same_place
        assert "give --valid_data" in refusal(capsys, train_mlm, *words)
    new = write_jsonl(tmp_path / "new.jsonl", documents(60, 9))
    assert run_main(train_mlm, *flags, tmp_path / "b", "--valid_data", new) == 0
    assert run_main(train_mlm, *flags, tmp_path / "c", "--train_data", new) == 0
    left.rename(files[-1])
    assert run_main(train_mlm, *flags, tmp_path / "d") == 0


def test_a_run_of_0_1_keeps_its_slower_ramps(tmp_path):
    folder = shutil.copytree(STORED / "0.1/mlm", tmp_path / "run")
    words = ["--output_dir", str(folder)]
    assert train_mlm.configure(words)[0].ramp_fraction == 1
    assert train_mlm.configure([*words, "--overwrite_output_dir"])[0].ramp_fraction == 0.8


def begun_with(folder, release, **settings):
    """A half-finished run's folder, as that release wrote it under a preset of these settings."""
    manifest = json.loads((STORED / release / "mlm/run.json").read_text())
    manifest["identity"] |= {f"--{name}": value for name, value in settings.items()}
    (folder / "run.json").write_text(json.dumps(manifest | {"finished": False}))
    return ["--preset", "gpu", "--output_dir", str(folder)]


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_run_of_an_earlier_release_keeps_the_preset_that_it_began_with(release, tmp_path):
    words = begun_with(tmp_path, release, num_layers=20, lr_embed=0.006, num_steps=2000)
    flags, config = train_mlm.configure(words)
    assert (config.num_layers, flags.lr_embed, flags.num_steps) == (20, 0.006, 2000)
    assert flags.sampled_logits == flags.sampled_logits_end == flags.full_softmax_fraction == 0
    assert not config.copy_tokens


@pytest.mark.parametrize("name", ["ul2", "mup", "decoder"])
def test_every_recipe_lets_an_earlier_releases_run_outrank_its_preset(name, tmp_path, monkeypatch):
    script = {"ul2": train_ul2, "mup": train_mup, "decoder": finetune_decoder}[name]
    shutil.copy(STORED / "0.2" / name / "run.json", tmp_path)
    began = json.loads((tmp_path / "run.json").read_text())["identity"]["--adam_beta1"]
    monkeypatch.setitem(script.PRESETS["smoke"], "adam_beta1", 0.123)
    words = ["--preset", "smoke", "--train_data", "a", "--output_dir", str(tmp_path)]
    assert script.configure(words)[0].adam_beta1 == began
    assert script.configure([*words, "--overwrite_output_dir"])[0].adam_beta1 == 0.123


def test_an_edited_preset_is_refused_as_another_run(smoke, tmp_path, monkeypatch, capsys):
    flags = *smoke, "--output_dir", tmp_path
    run_main(train_mlm, *flags, "--exit_steps", 1)
    monkeypatch.setitem(train_mlm.PRESETS["smoke"], "lr_hidden", 0.01)
    assert "--lr_hidden was 0.02, and is now 0.01" in refusal(capsys, train_mlm, *flags)


def test_a_replaced_shard_stops_the_run_saved(
    smoke, shard_folder, finished_run, tmp_path, monkeypatch
):
    shards, step = shutil.copytree(shard_folder, tmp_path / "shards"), optim.Optimizer.step
    flags = *smoke, "--train_data", shards, "--output_dir", tmp_path / "run"

    def then_replace(self, number, weight):
        step(self, number, weight)
        for path in shards.glob("*.bin") if number == 3 else ():
            content = path.read_bytes()
            path.write_bytes(content[:1024] + bytes(len(content) - 1024))

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"changed .* saved at step 5"),
    ):
        patch.setattr(optim.Optimizer, "step", then_replace)
        run_main(train_mlm, *flags)
    shutil.copytree(shard_folder, shards, dirs_exist_ok=True)
    run_main(train_mlm, *flags)
    assert result_of(tmp_path / "run")["resumed_from"] == 5
    assert losses(tmp_path / "run") == losses(finished_run)


def test_a_change_of_precision_is_reported(smoke, tmp_path, capsys):
    flags = *smoke, "--output_dir", tmp_path
    run_main(train_mlm, *flags, "--exit_steps", 1)
    run_main(train_mlm, *flags, "--exit_steps", 2)
    assert "has trained in" not in capsys.readouterr().err
    run_main(train_mlm, *flags, "--exit_steps", 3, "--precision", "bf16")
    assert "has trained in fp32, and goes on in bf16" in capsys.readouterr().err
