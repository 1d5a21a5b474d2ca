import re
import shlex

import pytest
from helpers import ROOT, documents, run_main, write_jsonl

import finetune
import finetune_decoder
import hf
import predict
import prepare
import train_mlm
import train_mup
import train_ul2
from architecture import ModelConfig
from megatron_flags import SizeFlags, architecture

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "records/README.md"]


def commands(page, script):
    text = page.read_text().replace("\\\n", " ")
    found = re.findall(rf"^(?:python|torchrun \S+) {script} (.*)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def pretended_config(name):
    if re.search("weights|llama|gpt2|smol", name.lower()):
        return architecture(SizeFlags("llama2", 8, 64, 8), None, 4096)
    return ModelConfig(encoder_layers="ul2" in name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_training_commands_parse(page, monkeypatch):
    monkeypatch.setattr(hf, "load_config", pretended_config)
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setattr(hf, "growth", lambda *_: {})
    monkeypatch.setattr(hf, "load_task", lambda name: None)
    for target in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text()):
        assert (page.parent / target).exists(), target
    for script in (train_mlm, train_ul2, train_mup, finetune):
        for words in commands(page, f"{script.__name__}.py"):
            decoder = script is finetune and finetune.is_for_a_decoder(words)
            if not {"check", "sweep", "fit"} & set(words[:1]):
                (finetune_decoder if decoder else script).configure(words)


def test_the_commands_for_your_own_data_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_texts").mkdir()
    write_jsonl(tmp_path / "my_texts/a.jsonl", documents(100))
    for words in commands(ROOT / "docs/data.md", "prepare.py"):
        run_main(prepare, *words)
    for words in commands(ROOT / "docs/data.md", "train_mlm.py"):
        assert run_main(train_mlm, *words, "--preset", "smoke") == 0
    run_main(predict, *commands(ROOT / "docs/runs.md", "predict.py")[0])
    assert (
        '"masks": [[' in capsys.readouterr().out and len(list(tmp_path.glob("runs/*/model"))) == 2
    )
