"""An export is recognised by what its code computes."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, launch, random_model, refusal, run_main

import bench
import finetune
import model as model_py
import ops
import predict
import train_mlm
import train_mup
import train_ul2
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError
from lmsprint.hf import exports, loading
from lmsprint.hf.source import as_exported
from lmsprint.tasks.heads import TaskHead, with_head

REFUSED = "computes something else"
ASK = "--text", "The red [MASK]"


def export(folder, tokenizer, task=None, dtype=torch.float32, **settings):
    model = with_head(random_model(vocab_size=512, **settings), task)
    if model.config.is_decoder:
        tokenizer = DecoderTokenizer.for_new_model(tokenizer)
    exports.write(folder, model, tokenizer, {"parameters": 1, "tokens": 1}, {}, dtype=dtype)
    return str(folder)


def scale_output(monkeypatch, owner, name, factor, where=lambda self: True):
    method = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda self, *args: method(self, *args) * (factor if where(self) else 1)
    )


def slight_edit(monkeypatch):
    scale_output(monkeypatch, model_py.MLP, "activate", 1.01)


def shorter_window(monkeypatch, kind, most):
    window = model_py.ModelConfig.window

    def shorter(config, own, *more):
        return min(window(config, own, *more), most if own == kind else 2**30)

    monkeypatch.setattr(model_py.ModelConfig, "window", shorter)


EDITS = {
    "the MLP, by 0.1%": lambda patch: scale_output(patch, model_py.MLP, "activate", 1.001),
    "the logits": lambda patch: scale_output(patch, model_py.Transformer, "logits", 1.0001),
    "local layers": lambda patch: scale_output(
        patch, model_py.Attention, "forward", 1.001, lambda layer: layer.kind == "L"
    ),
    "a local window, by one": lambda patch: shorter_window(patch, "L", 64),
    "a global window, far away": lambda patch: shorter_window(patch, "G", 1000),
    "a failure": lambda patch: patch.setattr(model_py.MLP, "activate", None),
}


@pytest.mark.parametrize("edit", EDITS)
def test_slight_and_distant_edits_are_refused(edit, tmp_path, tokenizer, monkeypatch):
    folder = export(tmp_path, tokenizer, layer_pattern="LGL", global_window=1024)
    loading.load_model(folder)
    EDITS[edit](monkeypatch)
    with pytest.raises(InputError, match=REFUSED):
        loading.load_model(folder)


KINDS = {
    "masked LM": {},
    "classifier": dict(task=TaskHead("classify", 64, ("a", "b"), "cls")),
    "regression": dict(task=TaskHead("regress", 64, ("y",))),
    "qa": dict(task=TaskHead("qa", 64)),
    "bf16 decoder": dict(causal=True, dtype=torch.bfloat16),
    "few positions": dict(causal=True, learned_positions=8),
    "experts": dict(num_experts=4),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_rounding_passes_and_an_edit_does_not(kind, tmp_path, tokenizer, monkeypatch, capsys):
    folder = export(tmp_path, tokenizer, **KINDS[kind])
    loading.load_model(folder, dtype=torch.bfloat16)
    linear = F.linear

    def rounded_once(*operands):
        return linear(*(x if x is None else x.double() for x in operands)).float()

    monkeypatch.setattr(F, "linear", rounded_once)
    loading.load_model(folder)
    assert "warning" not in capsys.readouterr().err
    slight_edit(monkeypatch)
    with pytest.raises(InputError, match=REFUSED):
        loading.load_model(folder, dtype=torch.bfloat16)


@pytest.mark.slow
def test_a_cpu_without_vector_instructions_passes(finished_run):
    plain = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    done = launch("predict.py", "--model", finished_run, *ASK, env=plain, fresh=True)
    assert "warning" not in done.stderr


def test_every_command_refuses(finished_run, smoke, chat_file, tmp_path, monkeypatch, capsys):
    flags = *smoke[:4], "--num_steps", 1
    run_main(train_ul2, *flags, "--output_dir", ul2 := tmp_path / "ul2")
    run_main(train_mup, *flags, "--qk_norm", "true", "--output_dir", gpt := tmp_path / "gpt")
    slight_edit(monkeypatch)
    monkeypatch.chdir(tmp_path)
    topics = "--preset", "smoke", "--train_data", ROOT / "tests/stored/0.2/topics.tsv"
    chats = "--preset", "smoke", "--train_data", chat_file
    for script, *words in [
        (predict, "--model", finished_run, *ASK),
        (train_mlm, *flags, "--base_model", finished_run),
        (train_ul2, *flags, "--base_model", ul2),
        (train_mup, *flags, "--base_model", gpt),
        (finetune, "--task", "classify", *topics, "--base_model", finished_run),
        (finetune, "--task", "instruction", *chats, "--base_model", gpt),
        (bench, "score", finished_run),
    ]:
        assert REFUSED in refusal(capsys, script, *words), words


@pytest.mark.slow
def test_both_ways_to_go_on_work(tmp_path, smoke, capsys):
    (edited := tmp_path / "an edited copy").mkdir()
    for path in ROOT.glob("*.py"):
        code = path.read_text().replace("return relu2(x)", "return relu2(x) * 3")
        (edited / path.name).write_text(code)
    launch(edited / "train_mlm.py", *smoke, "--output_dir", run := edited / "run")
    message = refusal(capsys, predict, "--model", run, *ASK)

    command = re.search(r"`python (.*?)`", message)[1].replace("DIR", str(tmp_path / "again"))
    subprocess.run(f"{sys.executable} {command}", shell=True, check=True, cwd=ROOT)
    followed = launch(tmp_path / "again/predict.py", "--model", run, *ASK)
    fill = transformers.pipeline("fill-mask", str(run / "model"), trust_remote_code=True)
    best = json.loads(followed.stdout)["masks"][0][0]
    scores = {own["token"]: own["score"] for own in fill(ASK[1], top_k=9)}
    assert best["score"] == pytest.approx(scores[best["id"]], rel=1e-4)
    assert "warning" not in followed.stderr
    code = (tmp_path / "again/model.py").read_text()
    assert as_exported(code) == code  # so that copy's exports work too

    config = json.loads((path := run / "model/config.json").read_text())
    path.write_text(
        json.dumps(config | json.loads("{" + re.search(r'set (".*) in', message)[1] + "}"))
    )
    run_main(predict, "--model", run, *ASK)


def test_an_edited_activation_in_ops_py_refuses_an_earlier_run(finished_run, tmp_path):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    with (tmp_path / "ops.py").open("a") as file:
        file.write("\n\ndef relu2(x):\n    return torch.nn.functional.silu(x)\n")
    done = launch(tmp_path / "predict.py", "--model", finished_run, *ASK, status=2)
    assert REFUSED in done.stderr and not done.stdout


def test_a_comment_or_a_rename_is_no_reason_to_warn(finished_run, tmp_path, capsys):
    folder = shutil.copytree(finished_run / "model", tmp_path / "model")
    code = (folder / "model.py").read_text()
    (folder / "model.py").write_text("# Mine.\n" + code.replace("attended", "mixed"))
    run_main(predict, "--model", folder, *ASK)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("change", [None, "one row", "bf16", "a setting"])
def test_a_probe_lasts_only_while_transformers_changes_nothing(
    change, finished_run, tmp_path, monkeypatch, capsys
):
    load = transformers.AutoModelForMaskedLM.from_pretrained
    settings = {"rope_base": 50.0} if change == "a setting" else {}
    theirs = load(finished_run / "model", trust_remote_code=True, **settings)
    theirs.model.embedding.weight.data[-200] += change == "one row"
    theirs.to(torch.bfloat16 if change == "bf16" else torch.float32).save_pretrained(tmp_path)
    shutil.copy(finished_run / "model/tokenizer.json", tmp_path)
    capsys.readouterr()
    run_main(predict, "--model", tmp_path, *ASK)
    assert "warning" not in capsys.readouterr().err
    if change is None:
        slight_edit(monkeypatch)
        assert REFUSED in refusal(capsys, predict, "--model", tmp_path, *ASK)


def test_added_parameters_that_change_the_outputs_may_only_be_trained(
    finished_run, monkeypatch, capsys
):
    class MLP(model_py.MLP):
        def __init__(self, config):
            super().__init__(config)
            self.gain = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, *args):
            return self.gain * super().forward(*args)

    monkeypatch.setattr(model_py, "MLP", MLP)
    assert REFUSED in refusal(capsys, predict, "--model", finished_run, *ASK)
    loading.load_model(str(finished_run), needs_head=False)
    said = capsys.readouterr().err
    assert "lacks blocks.N.mlp.gain" in said and "warning: with the added parameters" in said


def test_a_model_that_fails_on_the_probe_is_still_exported(
    tmp_path, tokenizer, monkeypatch, capsys
):
    tables = ops.rope_tables
    monkeypatch.setattr(ops, "rope_tables", lambda at, *a, **k: tables(at[:512], *a, **k))
    loading.load_model(export(tmp_path, tokenizer))
    assert "gets no probe" in capsys.readouterr().err


@pytest.mark.parametrize("run", ["mlm", "cpu", "speedrun", "ul2", "classify", "tag"])
def test_an_export_of_0_2_is_compared_with_its_source(run, tmp_path, monkeypatch):
    """The archive has the source that 0.2 put in its exports."""
    folder = Path(shutil.copytree(ROOT / f"tests/stored/0.2/{run}/model", tmp_path / "model"))
    with tarfile.open(ROOT / "tests/hf/source-0.2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    loading.load_model(str(folder))
    with monkeypatch.context() as patch, pytest.raises(InputError, match=REFUSED):
        scale_output(patch, model_py.Attention, "forward", 1.5)
        loading.load_model(str(folder))
    with (folder / "model.py").open("a") as file:
        file.write("raise SystemExit('code that no release had must never run')\n")
    with pytest.raises(InputError, match="it has another model"):
        loading.load_model(str(folder))
