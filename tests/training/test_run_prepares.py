"""What a run settles about its export before it trains."""

import json
import shutil

import pytest
from helpers import refusal, run_main

import finetune
import model
import train_mup
from lmsprint.errors import InputError


@pytest.mark.parametrize("script", [train_mup, finetune])
def test_the_export_is_settled_first(script, llama, shard_folder, tmp_path, capsys, monkeypatch):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    flags = (
        "--preset",
        "smoke",
        "--train_data",
        shard_folder,
        "--base_model",
        base,
        "--num_steps",
        1,
    )
    flags += ("--task", "gpt") if script is finetune else ()
    assert "holds the --base_model" in refusal(capsys, script, *flags, "--final_output_dir", base)
    run_main(script, *flags, "--output_dir", tmp_path / "a")
    assert json.loads((tmp_path / "a/model/generation_config.json").read_text())["do_sample"]

    forward = model.MLP.forward
    monkeypatch.setattr(model.MLP, "forward", lambda self, x, *more: forward(self, x.sin(), *more))
    with pytest.raises(InputError, match="holds another run"):  # so it has not trained
        run_main(script, *flags, "--output_dir", tmp_path / "a", "--seed", 1)
    assert "no longer transformers' llama" in capsys.readouterr().err
