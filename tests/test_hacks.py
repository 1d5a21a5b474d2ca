"""The diffs of docs/hacking.md, each in a copy of the root files."""

import json
import re
import shutil

import pytest
import torch
import transformers
from helpers import ROOT, exported_weights, launch, losses, random_model, run_main
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import model
import train_mlm
import train_mup
import train_ul2
from lmsprint.tasks.initial_values import initialised
from optim import roles_of

DIFFS = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.S)
RUNS = """
import importlib, json, sys
for script, *words in json.loads(sys.argv[1]):
    assert importlib.import_module(script).main(words) == 0
"""


def hacked(folder, diff):
    """The lines of each hunk must stand exactly once in the file."""
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    heading, *hunks = re.split(r"(?m)^@@.*\n", diff)
    path = folder / heading.split("b/")[1].strip()
    for hunk in hunks:
        old, new = (
            "".join(line[1:] for line in hunk.splitlines(True) if line[0] != left_out)
            for left_out in "+-"
        )
        assert path.read_text().count(old) == 1, old
        path.write_text(path.read_text().replace(old, new))
    (folder / "runs.py").write_text(RUNS)
    return folder / "runs.py"


@pytest.mark.parametrize(("number", "hack"), [(0, "layer"), (1, "loss"), (2, "optimizer")])
def test_a_hack_trains_resumes_exports_and_loads(
    number, hack, tmp_path, smoke, shard_folder, finished_run
):
    script, mlm = hacked(tmp_path, DIFFS[number]), ["train_mlm", *smoke, "--valid_loss_every", 5]
    runs = [
        [*mlm, "--output_dir", "whole", "--export", "false"],
        [*mlm, "--output_dir", "resumed", "--exit_steps", 4],
        [*mlm, "--output_dir", "resumed"],
        ["train_mup", "--preset", "smoke", "--train_data", shard_folder, "--output_dir", "gpt"],
        ["train_mlm", *smoke[:4], "--base_model", finished_run, "--num_steps", 1],
    ]
    runs = [list(map(str, words)) for words in runs[: 5 if hack == "layer" else 3]]
    said = launch(script, json.dumps(runs), cwd=tmp_path).stderr

    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert losses(resumed) == losses(whole) != losses(finished_run)
    saved = load_file(whole / "checkpoints/step_000010.safetensors")
    weights = {key.removeprefix("model."): x for key, x in exported_weights(resumed).items()}
    assert_close(weights, {name: saved[name] for name in weights}, atol=0, rtol=0)
    load = transformers.AutoModelForMaskedLM.from_pretrained
    loaded = load(resumed / "model", trust_remote_code=True)
    assert_close(loaded.model.state_dict(), weights, atol=0, rtol=0)
    assert loaded(torch.arange(9)[None]).logits.isfinite().all()

    if hack == "layer":
        assert "blocks.3.attention.value_embedding.weight/mean" in saved  # AdamW's
        assert said.index("no longer transformers' gpt2") < said.index("into gpt")
        assert re.search(r"warning: .*blocks\.N\.attention\.value_embedding\.weight", said)
        load = transformers.AutoModelForCausalLM.from_pretrained
        gpt = load(tmp_path / "gpt/model", trust_remote_code=True)
        assert gpt.generate(torch.arange(3)[None], min_new_tokens=2, max_new_tokens=2).numel() == 5
    if hack == "loss":
        assert losses(whole, "val_loss")[0] == losses(finished_run, "val_loss")[0]
        assert losses(whole)[0][1] > losses(finished_run)[0][1] + 1e-3
    if hack == "optimizer":
        assert saved["blocks.0.mlp.up.weight/row_square"].shape == (64,)


@pytest.mark.parametrize("script", [train_mlm, train_ul2, train_mup])
def test_a_term_added_to_the_loss_stays_out_of_the_score(
    script, shard_folder, tmp_path, monkeypatch
):
    flags = "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 1, "--export", "false"
    run_main(script, *flags, "--output_dir", tmp_path / "plain")
    for name in ("loss", "cross_entropy"):
        loss = getattr(model.Transformer, name)
        monkeypatch.setattr(model.Transformer, name, lambda *args, loss=loss: loss(*args) + 999)
    run_main(script, *flags, "--output_dir", tmp_path / "more")
    assert losses(tmp_path / "more", "val_loss") == losses(tmp_path / "plain", "val_loss")
    assert losses(tmp_path / "more")[0][1] > losses(tmp_path / "plain")[0][1] + 1


@pytest.mark.parametrize("init", ["uniform", "t5", "gpt2"])
def test_plain_modules_get_a_role_and_keep_their_values(init, monkeypatch):
    build = model.Block.__init__

    def with_more(block, *arguments):
        build(block, *arguments)
        block.gate, block.table = nn.Linear(32, 2), nn.Embedding(5, 32)
        block.bare = nn.Parameter(torch.zeros(2, 3))
        nn.init.zeros_(block.gate.weight)

    monkeypatch.setattr(model.Block, "__init__", with_more)
    built = initialised(random_model(num_layers=1, init=init, use_mup=True).config)
    names, (block,) = ["gate.weight", "gate.bias", "table.weight", "bare"], built.blocks
    roles = [roles_of(built)[f"blocks.0.{name}"] for name in names]
    assert roles == ["hidden", "scalar", "embedding", "scalar"] and not block.gate.weight.any()
    assert block.gate(torch.ones(32, dtype=torch.bfloat16)).dtype == torch.bfloat16
