import glob
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from helpers import launch, random_model, refusal, run_main
from released import DECODERS, save_decoder, save_encoder
from safetensors.torch import load_file, save_file
from stand_in_hub import TOKEN
from stand_in_hub import hub_here as hub_here
from torch.testing import assert_close

import finetune
import predict
import train_mlm
from lmsprint.errors import RunError
from lmsprint.hf import exports, families, loading
from lmsprint.hf.model_card import model_card
from lmsprint.tasks.heads import TaskHead, with_head
from model import unpadded_batch

RESULT = {"parameters": 1, "tokens": 1, "val_loss": 1.0}
ELSEWHERE = """
import sys, torch, transformers
from safetensors.torch import save_file
sys.modules |= dict.fromkeys(["triton", "lmsprint", "model", "ops"])  # so importing them fails
model = transformers.AutoModelForMaskedLM.from_pretrained("export", trust_remote_code=True)
tokenizer = transformers.AutoTokenizer.from_pretrained("export", trust_remote_code=True)
save_file({"logits": model(**tokenizer("The red fox crosses.", return_tensors="pt")).logits}, "out")
"""


def own_logits(model, ids):
    batch = unpadded_batch(torch.as_tensor(ids), torch.tensor([len(ids)]))
    return model.logits(model(batch))


@pytest.fixture
def exported(tmp_path, tokenizer):
    model = random_model(
        vocab_size=512, layer_pattern="LG", local_window=16, neighbours=1, head_bias=True
    )
    exports.write(tmp_path / "export", model, tokenizer, RESULT, {})
    return tmp_path / "export", model


@pytest.mark.slow
def test_an_export_loads_outside_the_checkout_and_without_triton(exported, tokenizer):
    folder, model = exported
    subprocess.run([sys.executable, "-I", "-c", ELSEWHERE], cwd=folder.parent, check=True)
    expected = own_logits(model, tokenizer.frame(tokenizer.encode("The red fox crosses.")))
    assert_close(load_file(folder.parent / "out")["logits"][0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_on_either_side_changes_nothing(exported, dtype):
    folder, model = exported
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(
        folder, trust_remote_code=True, dtype=dtype
    )
    ids = torch.randint(
        3, (3, 300), generator=torch.Generator().manual_seed(0)
    )  # real tokens share the pad's id
    mask = torch.stack([torch.arange(300) < 2, torch.arange(300) >= 298, torch.arange(300) >= 0])
    out = loaded(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))
    out.loss.backward()
    assert out.logits.isfinite().all() and all(p.grad.isfinite().all() for p in loaded.parameters())
    for row in range(3):
        error = out.logits[row, mask[row]] - own_logits(model, ids[row, mask[row]])
        assert error.abs().mean() < (1e-5 if dtype == torch.float32 else 0.05)


def test_transformers_can_save_it_again_and_embed_with_it(exported, tmp_path):
    folder, model = exported
    transformers.AutoModelForMaskedLM.from_pretrained(
        folder, trust_remote_code=True
    ).save_pretrained(tmp_path / "again")
    encoder = transformers.AutoModel.from_pretrained(tmp_path / "again", trust_remote_code=True)
    ids = torch.arange(9)
    assert_close(model.logits(encoder(ids[None]).last_hidden_state[0]), own_logits(model, ids))


def test_the_check_notices_a_wrong_export(exported, tokenizer):
    folder, model = exported
    model.head_bias.data += 0.1
    with pytest.raises(RunError, match="is off by"):
        exports.check(folder, model, tokenizer)


def test_predict_agrees_with_the_fill_mask_pipeline(finished_run, capsys):
    run_main(predict, "--model", finished_run, "--text", "The red [MASK] hides.", "--top_k", 3)
    ours = json.loads(capsys.readouterr().out)
    fill = transformers.pipeline("fill-mask", str(finished_run / "model"), trust_remote_code=True)
    theirs = [c for c in fill("The red [MASK] hides.", top_k=9) if c["token"] > 3][:3]  # ordinary
    assert [c["id"] for c in ours["masks"][0]] == [c["token"] for c in theirs]
    assert [c["score"] for c in ours["masks"][0]] == pytest.approx(
        [c["score"] for c in theirs], rel=1e-4
    )
    assert ours["text"] == theirs[0]["sequence"]


def test_predict_answers_a_file_in_order(finished_run, tmp_path, capsys):
    lines = ["[MASK] fox [MASK]", "no mask, but a [SEP]", "", "The [MASK]"]
    (tmp_path / "in.txt").write_text("\n".join(lines))
    run_main(predict, "--model", finished_run / "model", "--input", tmp_path / "in.txt")
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(a["input"], len(a["masks"])) for a in answers] == list(
        zip(lines, [2, 0, 0, 1], strict=True)
    )
    assert "no [MASK]" in refusal(capsys, predict, "--model", finished_run, "--text", "plain")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.json", '{"model_type": "t5"}', "a t5 model, which transformers' Trainer can"),
        (
            "config.json",
            '{"model_type": "lmsprint", "lmsprint_format_version": 99}',
            "newer lmsprint",
        ),
        ("config.json", "{", "is damaged"),
        ("model.safetensors", "cut short", "is damaged"),
    ],
)
def test_unusable_models_are_refused(finished_run, tmp_path, capsys, name, content, expected):
    folder = shutil.copytree(finished_run / "model", tmp_path / "model")
    (folder / name).write_text(content)
    assert expected in refusal(capsys, predict, "--model", folder, "--text", "[MASK]")
    assert "pickle" in refusal(
        capsys, predict, "--model", "logs/state_step001000.pt", "--text", "[MASK]"
    )


@pytest.mark.slow
def test_uploading_to_the_hub_and_using_it_from_there(tmp_path, smoke, hub_server):
    flags = (
        *smoke, "--num_steps", 1, "--output_dir", tmp_path / "run",
        "--hf_model_name", "owner/encoder",
    )  # fmt: skip
    denied = launch("train_mlm.py", *flags, env=hub_server.env | {"HF_TOKEN": "hf_wrong"}, status=2)
    assert "hf auth login" in denied.stderr and not (tmp_path / "run").exists()
    kept = {"owner/encoder/notes.txt": b"mine"}
    hub_server.files |= kept
    launch("train_mlm.py", *flags, env=hub_server.env)
    files = kept | {
        f"owner/encoder/{path.name}": path.read_bytes()
        for path in (tmp_path / "run/model").iterdir()
    }
    assert hub_server.files == files
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))
    filled = launch(
        "predict.py", "--model", "owner/encoder", "--text", "The [MASK]", env=hub_server.env
    )
    assert len(json.loads(filled.stdout)["masks"]) == 1


@pytest.fixture
def uploading(hub_here, smoke, tmp_path):
    """The flags of a short run, in a folder of the given name, that uploads to me/model."""
    flags = *smoke[:4], "--num_steps", 2, "--hf_model_name", "me/model"
    return lambda name, *more: (*flags, "--output_dir", tmp_path / name, *more)


def on_hub(folder):
    return {f"me/model/{path.name}": path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("is_base", [True, False])
def test_another_models_repository_is_replaced_only_on_request(
    is_base, uploading, hub_here, finished_run, tmp_path, capsys
):
    old = {f"me/model/{name}": b"{}" for name in ("chat_template.jinja", "special_tokens_map.json")}
    hub_here.files |= (old := old | on_hub(finished_run / "model"))
    flags = uploading("run", *["--base_model", "me/model"] * is_base)
    assert "--overwrite_hf_model" in refusal(capsys, train_mlm, *flags)
    assert hub_here.files == old and not (tmp_path / "run/metrics.jsonl").exists()
    run_main(train_mlm, *flags, "--overwrite_hf_model")
    assert hub_here.files == on_hub(tmp_path / "run/model")


@pytest.mark.slow
def test_a_run_may_replace_its_own_upload_and_no_other_run_may(
    uploading, hub_here, tmp_path, capsys
):
    run_main(train_mlm, *uploading("run", "--exit_steps", 1))
    for more in (["--export_checkpoint"], [], []):  # it exports early, finishes, and is repeated
        run_main(train_mlm, *uploading("run", *more))
        assert hub_here.files == on_hub(tmp_path / "run/model")
    assert "did not upload" in refusal(capsys, train_mlm, *uploading("other", "--seed", 1))


def test_a_model_that_arrives_during_training_is_spared(uploading, hub_here, monkeypatch):
    theirs = {"me/model/model.safetensors": b"another run's"}
    monkeypatch.setattr(exports, "check", lambda *_: hub_here.files.update(theirs))
    with pytest.raises(RunError, match="has changed while this run trained"):
        run_main(train_mlm, *uploading("run"))
    assert hub_here.files == theirs


def test_a_new_qwen2_needs_a_tokenizer_that_transformers_keeps(shard_folder, tmp_path, capsys):
    flags = "--task", "gpt", "--preset", "smoke", "--num_steps", 1, "--output_dir", tmp_path / "run"
    flags += "--train_data", shard_folder.with_name("text.jsonl")
    said = refusal(capsys, finetune, *flags, "--model_name", "qwen2", "--tokenizer", shard_folder)
    assert "--model_name llama" in said
    bpe = json.loads((shard_folder / "tokenizer.json").read_text())["model"]
    theirs = transformers.Qwen2Tokenizer(bpe["vocab"], [*map(tuple, bpe["merges"])])
    theirs.save_pretrained(tmp_path / "qwen")
    for name, own in [("llama", shard_folder), ("qwen2", tmp_path / "qwen")]:
        run_main(
            finetune, *flags, "--model_name", name, "--tokenizer", own, "--overwrite_output_dir"
        )
        text, trained = "The 12 red foxes' (mill).", loading.load_model(str(tmp_path / "run"))[1]
        exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
        assert exported.encode(text) == trained.prompt(text).tolist()


def test_escape_codes_in_labels_and_files_reach_the_terminal_as_text(tokenizer, tmp_path, capsys):
    code = "\x1b[2J\x9b\x07"
    head = TaskHead("classify", 32, (f"a{code}", "b"), fields=("text",))
    exports.write(tmp_path, with_head(random_model(vocab_size=512), head), tokenizer, RESULT, {})
    (path := tmp_path / f"in{code}.jsonl").write_text(json.dumps({"text": code}) + "\n[1, 2\n")
    run_main(predict, "--model", tmp_path, "--input", glob.escape(str(path)))
    out, err = capsys.readouterr()
    assert f"a{code}" in json.loads(out.splitlines()[0])["scores"] and "line 2" in err
    err += refusal(capsys, predict, "--model", tmp_path / code, "--text", "a")
    assert (out + err).replace("\n", "").isprintable()


def test_a_failing_transformers_costs_no_run_and_hides_no_mismatch(
    exported, tokenizer, monkeypatch, capsys
):
    folder, model = exported
    load = transformers.AutoModelForMaskedLM.from_pretrained

    def as_in_4_51(folder, trust_remote_code):  # it has no `dtype`
        return load(folder, trust_remote_code=trust_remote_code)

    monkeypatch.setattr(transformers.AutoModelForMaskedLM, "from_pretrained", as_in_4_51)
    exports.check(folder, model, tokenizer)
    assert "checked through transformers" in capsys.readouterr().err
    monkeypatch.setattr(transformers.AutoModelForMaskedLM, "from_pretrained", None)
    exports.check(folder, model, tokenizer)
    said = capsys.readouterr().err
    assert "transformers cannot run" in said and "checked through lmsprint" in said
    model.head_bias.data += 0.1
    with pytest.raises(RunError, match="is off by"):
        exports.check(folder, model, tokenizer)


@pytest.fixture
def opinionated(llama, tmp_path, tokenizer):
    base = shutil.copytree(llama, tmp_path / "base")
    settings = dict(do_sample=True, temperature=0.6, suppress_tokens=[50, tokenizer.size])
    transformers.GenerationConfig(**settings, eos_token_id=2).save_pretrained(base)
    (base / "tokenizer_config.json").write_text('{"model_max_length": 777}')
    return base


def test_an_export_keeps_its_bases_settings(opinionated, tmp_path):
    model, tokenizer = loading.load_model(str(opinionated))
    kept = exports.prepare(model, str(opinionated))
    exports.write(tmp_path / "out", model, tokenizer, RESULT, {}, kept=kept)
    ours = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (ours.do_sample, ours.temperature, ours.suppress_tokens) == (True, 0.6, [50])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 777
    model.config = replace(model.config, context_length=9999)
    longer = exports.prepare(model, str(opinionated))["tokenizer_config.json"]
    assert longer == {"model_max_length": 9999}


@pytest.mark.parametrize("name", ["gpt", "qwen2", "bert", "roberta"])
def test_every_setting_that_the_run_left_alone_is_kept(name, tokenizer, tmp_path):
    if name in DECODERS:
        settings = dict(resid_pdrop=0.0, attention_dropout=0.3, pad_token_id=0, my_note="kept")
        save_decoder(tmp_path, name, tokenizer, **settings)
        (tmp_path / "tokenizer_config.json").write_text('{"padding_side": "left"}')
    else:
        settings = dict(hidden_dropout_prob=0.0, classifier_dropout=0.3, initializer_range=0.05)
        save_encoder(tmp_path, name, tokenizer, "ForTokenClassification", num_labels=5, **settings)
    model, own = loading.load_model(str(tmp_path))
    if model.task:
        with_head(model, TaskHead("qa", 32))
    exports.write(
        tmp_path / "out", model, own, RESULT, {}, kept=exports.prepare(model, str(tmp_path))
    )
    base, ours = (transformers.AutoConfig.from_pretrained(x) for x in (tmp_path, tmp_path / "out"))
    changed = {key for key, value in base.to_dict().items() if ours.to_dict().get(key) != value}
    head = {"architectures", "id2label", "label2id"} if model.task else {"n_inner"}
    assert changed <= {"_name_or_path", *head} and ours.num_labels == 2
    side = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").padding_side
    assert side == ("right" if model.task else "left")


def test_weights_with_nan_are_an_error_and_never_an_answer(exported, tokenizer, llama, capsys):
    folder, model = exported
    decoder, own = loading.load_model(str(llama))
    exports.write(other := folder.with_name("llama"), decoder, own, RESULT, {})
    for path, value in [(folder, float("nan")), (other, float("inf"))]:
        weights = load_file(path / "model.safetensors")
        weights[min(weights)].view(-1)[0] = value
        save_file(weights, path / "model.safetensors")
        assert "NaN or infinite" in refusal(capsys, predict, "--model", path, "--text", "[MASK]")
    with_head(model, TaskHead("regress", 32, ("y",), fields=("text",)))
    model.head.weight.data.fill_(3e38)
    model.head_bias.data.fill_(3e38)
    exports.write(folder, model, tokenizer, RESULT, {})
    assert "error" in refusal(capsys, predict, "--model", folder, "--text", "The fox")


def scored(accuracy, **more):
    return {"accuracy": accuracy, "trivial": {"accuracy": accuracy / 2}, **more}


@pytest.mark.parametrize(
    ("result", "rows", "line"),
    [
        ({"accuracy": 0.9}, "validation data |", "0.9000 |\n"),
        (scored(0.9), "validation data |", "0.9000 | 0.4500 |"),
        (scored(0.9, unseen={"accuracy": 0.8}), "validation data, without", "0.8000 | 0.4500 |"),
        (scored(0.9, unseen=scored(0.8), test=scored(0.7)), "test data |", "0.7000 | 0.3500 |"),
        (
            scored(0.9, test=scored(0.7, unseen=scored(0.6))),
            "test data, without",
            "0.6000 | 0.3000",
        ),
        (scored(0.9, unseen={"examples": 0}), "validation data is also in its training", None),
    ],
)
def test_the_card_shows_the_least_flattered_score(result, rows, line, tokenizer):
    model = with_head(random_model(), TaskHead("classify", 32, ("a", "b")))
    card = model_card(model, tokenizer, RESULT | result, None)
    assert f"its {rows}" in card
    assert f"| Accuracy | {line}" in card if line else "Accuracy" not in card


def test_a_model_of_no_family_needs_none_of_their_tables(tmp_path, tokenizer, monkeypatch):
    assert all(family.fixed["norm_gain"] for family in families.FAMILIES.values())
    monkeypatch.delattr("lmsprint.hf.families")
    monkeypatch.setitem(sys.modules, "lmsprint.hf.families", None)  # so importing it fails
    model = random_model(vocab_size=512)
    exports.prepare(model)
    exports.write(tmp_path / "export", model, tokenizer, RESULT, {})
    assert_close(loading.load_model(str(tmp_path / "export"))[0].state_dict(), model.state_dict())
