import importlib
import json
import re
import shlex

import pytest
from helpers import (
    ROOT,
    chats,
    documents,
    kbert_config,
    reviews,
    run_main,
    write_jsonl,
    write_records,
    write_squad,
    write_tsv,
)
from store import current_commands

import finetune
import finetune_decoder
import predict
import prepare
import train_mlm
import train_mup
import train_ul2
from lmsprint.decoders.settings import SizeFlags, architecture
from lmsprint.help import comments
from lmsprint.hf import loading
from lmsprint.training import finetune_start

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "records/README.md"]


def page_name(page):
    return str(page.relative_to(ROOT))


def commands(page, script):
    text = page.read_text().replace("\\\n", " ")
    found = re.findall(rf"^(?:python|torchrun \S+) {script} (.*)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def pretended_config(name):
    if re.search("weights|llama|gpt2|smol", name.lower()):
        return architecture(SizeFlags("llama2", 8, 64, 8), None, 4096)
    return kbert_config(encoder_layers="ul2" in name)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_training_commands_parse(page, monkeypatch):
    monkeypatch.setattr(loading, "load_config", pretended_config)
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setattr(finetune_start, "growth", lambda *_: {})
    monkeypatch.setattr(loading, "load_task", lambda name: None)
    for script in (train_mlm, train_ul2, train_mup, finetune):
        for words in commands(page, f"{script.__name__}.py"):
            decoder = script is finetune and finetune.is_for_a_decoder(words)
            if not {"check", "sweep", "fit"} & set(words[:1]):
                (finetune_decoder if decoder else script).configure(words)


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """All that the manual's commands name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_texts").mkdir()
    write_jsonl(tmp_path / "my_texts/a.jsonl", documents(100))
    for seed, name in enumerate(["reviews", "train", "dev", "new"]):
        rows = "".join(f"{text},{label}\n" for text, label in reviews(20, seed))
        (tmp_path / f"{name}.csv").write_text("text,label\n" + rows)
    for seed, name in enumerate(["train.json", "dev.json"]):
        write_squad(tmp_path / name, 10, seed)
    write_tsv(tmp_path / "similar.tsv", [(text, i / 7) for i, (text, _) in enumerate(reviews(20))])
    write_tsv(tmp_path / "topics.tsv", [(text, f"{label}|news") for text, label in reviews(20)])
    (tmp_path / "train.conll").write_text("".join(f"Ada B-PER\nwon O\n{i} O\n\n" for i in range(9)))
    write_records(tmp_path / "chats.jsonl", chats(30))
    write_records(tmp_path / "pairs.jsonl", [{"source": a, "target": b} for a, b in reviews(20)])


@pytest.mark.parametrize(
    "pages",
    [
        "../README runs",
        "data pretraining",
        "finetuning",
        "decoders scaling",
        "ul2",
        pytest.param("mup gpt-speedrun", marks=pytest.mark.slow),
    ],
)
def test_the_commands_run_at_smoke_size(pages, users_files, modernbert, llama, capsys):
    """Small models stand in for released ones. Commands that take minutes at any size (the default
    corpus, a whole sweep and its fit) are left to the tests of their own."""
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages.split())
    text = re.sub(r"answerdotai/ModernBERT-base|google-bert/\S+", str(modernbert), text)
    text = re.sub(r"HuggingFaceTB/SmolLM2-135M|openai-community/gpt2| llama/", f" {llama}", text)
    lines = re.findall(r"^(?:python|torchrun \S+) (\w+)\.py (.*)$", text.replace("\\\n", " "), re.M)
    ran = 0
    for name, line in lines:
        script, words = importlib.import_module(name), shlex.split(line, comments=True)
        if script not in (prepare, predict):
            if "--train_data" not in words or words[0] == "sweep":
                continue
            if "speedrun" in words:  # its sizes are small already
                words += ["--compile", "false", "--num_steps", 2]
            else:
                words += ["--preset", "smoke", *([] if "--epochs" in words else ["--num_steps", 2])]
        assert not run_main(script, *words), line
        assert json.loads(capsys.readouterr().out.splitlines()[0]), line
        ran += 1
    assert ran >= 3


def test_every_flag_has_its_help():
    groups = [
        group for command in current_commands().values() for group in command.classes.values()
    ]
    assert [name for group in groups for name, said in comments(group).items() if not said] == []
