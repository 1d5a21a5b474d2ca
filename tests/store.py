"""Adds to tests/stored what every later release must still accept: flags, and for a new
RELEASE small files of each format. Nothing that is there is replaced.
Run it from the checkout: python tests/store.py"""

import json
import os
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers import (
    chats,
    documents,
    losses,
    reviews,
    run_main,
    write_jsonl,
    write_records,
    write_tsv,
)

import bench
import finetune
import finetune_decoder
import predict
import prepare
import train_mlm
import train_mup
import train_ul2
from lmsprint.flags import Command
from lmsprint.mup import check as mup_check
from lmsprint.mup import fit as mup_fit
from lmsprint.mup import sweep as mup_sweep

STORED = Path(__file__).parent / "stored"
RELEASE = "0.3"
SMALL = "--model_dim 8 --num_attention_heads 2 --intermediate_dim 8 --num_layers 2"
QUICK = "--train_data shards --batch_size 256 --compile false --precision fp32"
RUNS = {  # from within a release's folder
    "mlm": (train_mlm, f"--train_data shards {SMALL}"),
    "ul2": (train_ul2, f"--train_data shards {SMALL} --num_experts 2 --sentinel_tokens 12"),
    "mup": (train_mup, "--train_data shards --model_dim 8 --size_per_head 4"),
    "classify": (finetune, "--base_model mlm --train_data labelled --valid_loss_every 1"),
    "decoder": (
        finetune,
        "--model_name llama2 --data_type instruction --train_data chats.jsonl --tokenizer shards "
        f"{SMALL}",
    ),
    # Since release 0.2. These two must resume as they began, whatever becomes of their presets.
    "cpu": (train_mlm, f"--preset cpu {QUICK} {SMALL} --sampled_logits 64"),
    "speedrun": (train_mup, f"--preset speedrun {QUICK} --model_dim 8 --num_layers 2"),
    "regress": (finetune, "--task regress --base_model mlm --train_data scores.tsv"),
    "multilabel": (finetune, "--task multilabel --base_model mlm --train_data topics.tsv"),
    "tag": (finetune, "--task tag --base_model mlm --train_data names.conll"),
}


def words_of(name):
    words = RUNS[name][1].split()
    return *words, *([] if "--preset" in words else ["--preset", "smoke"]), "--num_steps", 4


def current_commands():
    commands = {
        s.__name__: s.COMMAND
        for s in (train_mlm, train_ul2, train_mup, finetune, finetune_decoder, predict, prepare)
    }
    classes = {"check": mup_check.Check, "sweep": mup_sweep.Sweep}
    classes |= {"fit": mup_fit.Fit, "bench": bench.Output}
    classes |= {f"bench {name}": flags for name, (_, flags) in bench.COMMANDS.items()}
    return commands | {name: Command("", {"": flags}) for name, flags in classes.items()}


def current_flags():
    return {name: {*c.known, *c.all_aliases} for name, c in current_commands().items()}


def pinned_flags():
    path = STORED / "flags.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {name: set(flags.split()) for name, flags in stored.items()}


def store_formats():
    """Each run is stored with its export of step 4, but its checkpoint of step 2."""
    text, table = write_jsonl(Path("a.jsonl"), documents(30)), write_tsv(Path("a.tsv"), reviews(40))
    write_records(Path("chats.jsonl"), chats(20))
    write_tsv(Path("scores.tsv"), [(review, i / 7) for i, (review, _) in enumerate(reviews(40))])
    write_tsv(Path("topics.tsv"), [(review, f"{label}|news") for review, label in reviews(40)])
    Path("names.conll").write_text("".join(f"Ada B-PER\nwon O\n{i} O\n\n" for i in range(40)))
    run_main(prepare, text, "--output_dir", "shards", "--train_bpe", 270)
    run_main(
        prepare, table, "--output_dir", "labelled", "--tokenizer", "shards", "--task", "classify"
    )
    for name, (script, _) in RUNS.items():
        run_main(script, *words_of(name), "--save_every", 2, "--output_dir", name)
        assert len(losses(Path(name))) == 4
    sweep = "sweep --preset smoke --train_data shards --learning_rates 0.01 --output_dir sweep"
    run_main(train_mup, *sweep.split(), "--widths", 16, 32)
    unneeded = (
        "a.*",
        "*/run.log",
        "*/model/*.py",
        "*/model/README.md",
        "*/checkpoints/*4.*",
        "*/.lock",
        "sweep/use*",
        "sweep/*.png",
    )
    for path in [path for pattern in unneeded for path in Path().glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    pinned = pinned_flags()
    merged = {
        name: " ".join(sorted(own | pinned.get(name, set())))
        for name, own in current_flags().items()
    }
    (STORED / "flags.json").write_text(json.dumps(merged, indent=2) + "\n")
    if not (STORED / RELEASE).exists():
        (STORED / RELEASE).mkdir()
        os.chdir(STORED / RELEASE)
        store_formats()
