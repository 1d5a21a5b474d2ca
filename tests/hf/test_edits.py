"""An edited model.py, against released weights and transformers' classes."""

import json
import shutil
import sys
import tarfile
from dataclasses import replace

import pytest
import torch
import transformers
from helpers import ROOT, launch, losses, random_model, refusal, run_main
from released import DECODERS, in_transformers, save_decoder, save_encoder
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import finetune
import model as model_py
import predict
import train_mup
from lmsprint.errors import InputError
from lmsprint.hf import exports, loading
from lmsprint.hf.added import added_names
from lmsprint.tasks.heads import TaskHead, with_head
from lmsprint.training import folder as folder_module

# Each is appended to model.py. The gate starts by changing nothing.
GATE = """
class Block(Block):
    def __init__(self, config, *more):
        super().__init__(config, *more)
        self.gate = torch.nn.Parameter(torch.full((config.model_dim,), 0.25))
        self.by_token = Linear(config.model_dim, config.vocab_size, role="embedding")
        self.share = torch.nn.Parameter(torch.tensor(0.0))
        self.register_buffer("four", torch.tensor(4.0), persistent=False)

    def forward(self, x, *more):
        x = x * self.gate * self.four + self.share * self.by_token.weight[5]
        return super().forward(x, *more)
"""
SINE = """
class MLP(MLP):
    def forward(self, x, *more):
        return super().forward(x.sin(), *more)
"""
IDS = torch.arange(4, 40)


@pytest.fixture
def edit(monkeypatch):
    def apply(code):
        for name in ("Block", "MLP"):
            monkeypatch.setattr(model_py, name, getattr(model_py, name))
        exec(code, vars(model_py))
        source = folder_module.source_files() | {"model.py": (ROOT / "model.py").read_text() + code}
        monkeypatch.setattr(folder_module, "source_files", lambda: source)

    return apply


@pytest.mark.parametrize("name", DECODERS)
def test_each_family_is_native_until_its_code_changes(name, tokenizer, tmp_path, edit):
    model, _ = loading.load_model(str(save_decoder(tmp_path, name, tokenizer)))
    assert exports.native_family(model) == DECODERS[name][0]
    edit(SINE)
    assert exports.native_family(model) is None


@pytest.mark.parametrize("task", [None, ("classify", "cls"), ("classify", "mean"), ("qa", "mean")])
def test_so_is_modernbert_under_each_head(modernbert, task, edit, capsys):
    model, _ = loading.load_model(str(modernbert))
    if task:
        with_head(model, TaskHead(task[0], 64, ("a", "b", "c"), task[1]))
    state = torch.get_rng_state()
    exports.prepare(model)
    assert capsys.readouterr().err == "" and torch.equal(state, torch.get_rng_state())
    edit(SINE)
    exports.prepare(model)
    assert "no longer transformers' modernbert: it computes other" in capsys.readouterr().err


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForSequenceClassification"])
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_so_is_each_bert(family, head, tokenizer, tmp_path, edit):
    save_encoder(tmp_path, family, tokenizer, head)
    model, _ = loading.load_model(str(tmp_path))
    assert exports.native_family(model) == family
    edit(SINE)
    assert exports.native_family(model) is None


@pytest.mark.parametrize("name", ["gpt", "llama3", "gemma", "falcon-40b"])
def test_rounding_in_a_deep_model_is_no_edit(name, tokenizer, tmp_path):
    model, _ = loading.load_model(str(save_decoder(tmp_path, name, tokenizer)))
    model.config = replace(model.config, num_layers=80)
    assert exports.native_family(model) == DECODERS[name][0]


def test_without_transformers_a_gpt_carries_its_source(shard_folder, tmp_path, monkeypatch, capsys):
    flags = "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 1
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert run_main(train_mup, *flags, "--output_dir", tmp_path) == 0
    assert "not installed, so model.py cannot be compared with its gpt2" in capsys.readouterr().err
    assert type(in_transformers(tmp_path / "model")).__name__ == "LmsprintForCausalLM"


def test_no_setting_counts_as_an_edit():
    parts = dict(norm_gain=True, norm_bias=True, mlp="swiglu", learned_positions=8, tie_head=False)
    for more in (
        dict(bias=True, neighbours=1, head_projection=True, head_bias=True),
        dict(causal=True, encoder_layers=2, num_experts=2),
        dict(causal=True, encoder_layers=2, copy_tokens=True, previous_token=True),
    ):
        assert added_names(random_model(**parts, **more)) == []


@pytest.mark.parametrize(
    ("script", "code"), [(train_mup, GATE), (finetune, GATE), (finetune, SINE)], ids=range(3)
)
@pytest.mark.slow
def test_an_edited_decoder_exports_with_its_source(script, code, edit, shard_folder, tmp_path):
    edit(code)
    flags = "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 2, "--output_dir"
    more = ["--model_name", "llama2"] if script is finetune else []
    run_main(script, *more, *flags, tmp_path, "--exit_steps", 1)
    run_main(script, *more, *flags, tmp_path)
    theirs, (ours, _) = in_transformers(tmp_path / "model"), loading.load_model(str(tmp_path))
    assert type(theirs).__name__ == "LmsprintForCausalLM"
    assert_close(theirs(IDS[None]).logits[0], exports.document_logits(ours, IDS))
    out = theirs(IDS[None], labels=IDS[None])
    assert_close(out.loss, torch.nn.functional.cross_entropy(out.logits[0, :-1], IDS[1:]))
    if code is GATE:
        assert 0 < (ours.blocks[0].gate - 0.25).abs().max() < 0.05


@pytest.mark.parametrize("base", ["llama", "modernbert", "finished_run"])
def test_added_parameters_keep_their_initial_values_and_are_named(base, request, edit, capsys):
    folder = str(request.getfixturevalue(base))
    expected = exports.document_logits(loading.load_model(folder)[0], IDS)
    edit(GATE)
    capsys.readouterr()
    assert_close(exports.document_logits(loading.load_model(folder)[0], IDS), expected)
    warning = "lacks blocks.N.by_token.weight, blocks.N.gate, blocks.N.share, which model.py adds"
    assert warning in capsys.readouterr().err
    run_main(predict, "--model", folder, "--text", "The [MASK]")
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize("how", [[], ["--lora_rank", 2]], ids=["all weights", "lora"])
@pytest.mark.slow
def test_a_streamed_decoder_starts_as_released(how, llama, chat_file, tmp_path, edit, capsys):
    flags = "--task", "instruction", "--preset", "smoke", "--train_data", chat_file, *how
    flags += "--base_model", llama, "--num_steps", 1
    run_main(finetune, *flags, "--output_dir", tmp_path / "plain", "--export", "false")
    edit(GATE)
    run_main(finetune, *flags, "--output_dir", tmp_path / "gated")
    assert "blocks.N.gate, blocks.N.share, which model.py adds" in capsys.readouterr().err
    assert losses(tmp_path / "gated")[0] == pytest.approx(losses(tmp_path / "plain")[0])
    assert loading.load_model(str(tmp_path / "gated"))[0].blocks[0].share != 0


@pytest.mark.parametrize("base", ["modernbert", "finished_run"])
def test_a_file_that_lacks_a_released_weight_is_still_damaged(
    base, request, tmp_path, edit, capsys
):
    home = request.getfixturevalue(base)
    folder = shutil.copytree(home / "model" if base == "finished_run" else home, tmp_path / "model")
    weights = load_file(file := folder / "model.safetensors")
    edit(GATE)
    for lost in (
        name for name in weights if not name.startswith(("head", "decoder", "model.head"))
    ):
        save_file({name: weights[name] for name in weights if name != lost}, file)
        with pytest.raises(InputError, match=r"is damaged.*it lacks"):
            loading.load_model(str(folder))
    file.write_bytes(file.read_bytes()[:-8])
    assert "is damaged" in refusal(capsys, predict, "--model", folder, "--text", "[MASK]")


def test_an_export_of_0_1_with_its_source(tmp_path, capsys):
    """That release's `exports.write` made it, of the stored mlm run."""
    with tarfile.open(ROOT / "tests/hf/export-0.1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    exports.copy(tmp_path / "model", copy := tmp_path / "copy")
    assert len(list(copy.iterdir())) == len(list(tmp_path.glob("model/*"))) == 10
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(copy, trust_remote_code=True)
    ours = exports.document_logits(loading.load_model(str(copy))[0], IDS)
    assert_close(ours, theirs(IDS[None]).logits[0])
    capsys.readouterr()
    run_main(predict, "--model", copy, "--text", "The red [MASK]")
    out, err = capsys.readouterr()
    assert json.loads(out)["masks"] and "warning" not in err
    for file in ("model.py", "layers.py", "architecture.py", "ops.py"):
        (copy / file).write_text((code := (copy / file).read_text()) + "EDITED = True\n")
        with pytest.raises(InputError, match="may compute something else"):
            loading.load_model(str(copy))
        (copy / file).write_text(code)


def test_a_run_compares_its_model_with_the_family_once(llama, tmp_path, monkeypatch):
    (model, tokenizer), compared = loading.load_model(str(llama)), []
    monkeypatch.setattr("lmsprint.hf.probe.objection", lambda *args: compared.append(args))
    exports.prepare(model)
    exports.write(tmp_path, model, tokenizer, {"parameters": 1, "tokens": 1}, {})
    assert exports.native_family(model) == "llama" and len(compared) == 1


def edited_copy(folder, imports, activation):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    (folder / "my_helper.py").write_text("def act(x):\n    return x.sin()\n")
    with (folder / "model.py").open("a") as file:
        file.write(f"\n{imports}\n" + SINE.replace("x.sin()", activation))
    return folder / "train_mlm.py"


@pytest.mark.parametrize(
    "line",
    [
        "from my_helper import act",
        "import math, ops",
        "def f():\n    import my_helper as mine",
        "from lmsprint.errors import say",
        "from optim import roles_of",
    ],
)
def test_an_import_that_an_export_cannot_carry_is_refused(line, tmp_path, monkeypatch):
    edited_copy(tmp_path, line, "x")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(model_py, "__file__", str(tmp_path / "model.py"))
    with pytest.raises(InputError, match=f"model.py has `{line.splitlines()[-1].strip()}`"):
        exports.prepare(random_model())


@pytest.mark.slow
def test_an_export_is_checked_where_the_checkout_is_out_of_sight(smoke, tmp_path):
    def train(name, *edit, status):
        flags = *smoke, "--num_steps", 1, "--output_dir", tmp_path / name
        env = {"LMSPRINT_CHECK_IN_PROCESS": ""}
        return launch(
            edited_copy(tmp_path, *edit), *flags, env=env, cwd=tmp_path, status=status
        ).stderr

    assert "Move that code into ops.py" in train(
        "a", "from my_helper import act", "act(x)", status=2
    )
    assert not (tmp_path / "a/metrics.jsonl").exists()
    hidden = train("b", "import importlib", "importlib.import_module('my_helper').act(x)", status=1)
    assert "loads only beside this checkout" in hidden and "my_helper" in hidden
    imports = "import ops\nimport ops as o  # again\n"
    imports += "def act(x):\n    from ops import relu2\n    return relu2(x)"
    said = train("c", imports, "act(x) + ops.relu2(x) + o.relu2(x)", status=0)
    assert "checked through transformers, away from the checkout" in said
