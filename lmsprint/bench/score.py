"""Is this encoder any good? MODEL is a run, an export, or any masked LM that transformers loads.

    python bench.py score runs/mine                          # loss and far-context gain
    python bench.py score runs/mine --blimp blimp/data       # and grammar
    python bench.py score runs/mine --tasks glue_data        # and fine-tuning
    python bench.py score runs/mine --tasks sst2 -- --num_steps 1000   # with finetune.py's flags

A run is scored on the text that it validated on, unless --valid_data names another.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Rows
from lmsprint.bench.blimp import blimp, read_paradigms
from lmsprint.bench.glue import task_folders, task_scores
from lmsprint.bench.peers import require_transformers
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.flags import require_positive
from lmsprint.hf import loading
from lmsprint.hub import required_file
from lmsprint.tasks.masked_lm import PIECE, ROWS_AT_ONCE, Logits, far_context, padded_logits
from lmsprint.tasks.validation import validation_rows
from lmsprint.text.corpus import Corpus, load_corpus, token_stream
from lmsprint.text.flags import DataFlags
from lmsprint.text.sources import find_corpus_files
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.folder import logged_settings

MEAN_OF_TASKS = "mean_of_tasks"


@dataclass(frozen=True)
class Score(DataFlags):
    model: tuple[str, ...] = ()  # MODEL, as a flag
    blimp: str | None = None  # BLiMP's folder of .jsonl files, or one table of them all
    blimp_pairs: int = 40  # of each paradigm, which has 1,000
    tasks: tuple[str, ...] = ()  # folders of labelled files to fine-tune on, or a GLUE folder
    valid_length: int | None = None  # tokens in a piece of text; by default the run's, or 128
    valid_tails: bool | None = None  # also score a document's last, shorter piece
    seeds: int = 3  # runs of each task
    output_dir: str | None = None  # of those runs; by default in the run's folder, or under runs/

    def __post_init__(self) -> None:
        DataFlags.__post_init__(self)
        require_positive(self, "blimp_pairs", "seeds", "valid_tokens")
        if len(self.model) != 1:
            raise InputError("usage: python bench.py score MODEL [--blimp PATH] [--tasks PATH...]")
        if self.valid_length is not None and self.valid_length < 3:
            raise InputError(
                "--valid_length must be at least 3, to hold a token between BOS and EOS"
            )


@torch.no_grad()
def masked_loss(logits: Logits, valid: Rows, world: World) -> float:
    """The one scorer: it shows each validation piece as a padded row, and takes the loss itself."""
    starts = np.flatnonzero(valid.opens)
    lengths = np.diff(starts, append=valid.opens.size)
    columns, total = np.arange(valid.tokens.shape[1]), 0.0
    for first in range(0, len(starts), ROWS_AT_ONCE):
        part = slice(first, first + ROWS_AT_ONCE)
        real = columns < lengths[part, None]
        places = np.where(real, starts[part, None] + columns, 0)
        wanted = real & (valid.weights.flat[places] > 0)
        if wanted.any():
            arrays = valid.tokens.flat[places], real, wanted, valid.labels.flat[places][wanted]
            ids, real_, wanted_, labels = (torch.from_numpy(a).to(world.device) for a in arrays)
            scores = logits(ids.long(), real_, wanted_).float()
            total += F.cross_entropy(scores, labels.long(), reduction="sum").item()
    return total / float(valid.weights.sum())


def load_masked_lm(name: str, device: torch.device) -> tuple[Logits, Tokenizer]:
    if loading.VERSION_KEY.encode() in required_file(name, "config.json").read_bytes():
        model, tokenizer = loading.load_model(name)
        if model.task or model.config.causal or model.encoder:
            raise InputError(f"{name} is no masked LM; give a model from train_mlm.py")
        return partial(padded_logits, model.to(device)), tokenizer
    transformers = require_transformers()
    try:
        theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        wrapped = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = Tokenizer(wrapped.backend_tokenizer, name)
    except (OSError, ValueError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"transformers cannot load {name} as a masked LM ({reason})") from None
    if report["missing_keys"]:
        raise InputError(f"{name} lacks {min(report['missing_keys'])}; give a model with its head")
    if wrapped.mask_token_id not in (None, tokenizer.mask) or tokenizer.mask >= len(wrapped):
        raise InputError(f"the mask of {name} is neither [MASK] nor <mask>, so it cannot be scored")
    say(f"{name} runs in transformers")
    return partial(their_logits, theirs.to(device)), tokenizer


def their_logits(model: Any, ids: Tensor, real: Tensor, wanted: Tensor) -> Tensor:
    """The head is shown only the places that are wanted, if the model calls it as a module."""
    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][wanted]):
        logits = model(input_ids=ids, attention_mask=real.long()).logits
    return logits if logits.ndim == 2 else logits[wanted]


def with_text(flags: Score, run: Path) -> Score:
    """The flags, completed by the run's own, or else by the cpu track's."""
    own, usual = logged_settings(run), DataFlags()
    names = ["valid_length", "valid_tails"]
    if own and not (flags.train_data or flags.valid_data):
        say(f"scoring on the validation text of {run}; --valid_data names another")
        names += [field.name for field in dataclasses.fields(usual)]
        own |= {"tokenizer": None, "train_bpe": None}  # the model brings it
    known: dict[str, Any] = {"valid_length": PIECE, "valid_tails": False} | own
    unset = [n for n in names if n in known and getattr(flags, n) == getattr(usual, n, None)]
    return replace(flags, **{name: known[name] for name in unset})


def score(flags: Score, world: World, words: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """`words` go to finetune.py."""
    (name,), tasks = flags.model, task_folders(flags.tasks)
    if words and not tasks:
        raise InputError("the flags after -- are for finetune.py, which runs only with --tasks")
    if tasks:
        loading.load_config(name)  # refuses a family that cannot be tuned
    paradigms = read_paradigms(flags.blimp, flags.blimp_pairs) if flags.blimp else {}
    logits, tokenizer = load_masked_lm(name, world.device)
    path = Path(name).expanduser()
    run = path.parent if path.name == "model" else path
    flags = with_text(flags, run)

    if flags.valid_data:  # then no training text need be read
        text = token_stream(find_corpus_files(flags.valid_data, "valid"), tokenizer, flags)
        corpus = Corpus(tokenizer, text, text, f"validating on {' '.join(flags.valid_data)}", {})
    else:
        corpus = load_corpus(flags, 1, tokenizer)
    say(corpus.description)
    pieces = flags.valid_length or PIECE, bool(flags.valid_tails)
    valid = validation_rows(corpus, flags.valid_tokens, *pieces)
    row: dict[str, Any] = {"model": name, "val_loss": masked_loss(logits, valid, world)}
    row |= far_context(logits, corpus, flags.valid_tokens, world)
    if paradigms:
        means, each = blimp(logits, tokenizer, paradigms, world.device)
        row |= means | {"details": each}
    yield from (row, {})

    del logits  # the GPU is finetune.py's now
    torch.cuda.empty_cache()
    slug = re.sub(r"\W+", "_", name)
    home = run / "score" if logged_settings(run) else Path("runs", f"score_{slug}")
    home = Path(flags.output_dir or home).expanduser()
    yield from task_scores(name, tasks, flags.seeds, home, words)


def figures(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Of `score`'s rows, by their own names or their tasks'."""
    found = {name: x for row in rows[:1] for name, x in row.items() if isinstance(x, float)}
    tasks = {row["task"]: row["score"] for row in rows if "task" in row}
    return found | tasks | ({MEAN_OF_TASKS: sum(tasks.values()) / len(tasks)} if tasks else {})
