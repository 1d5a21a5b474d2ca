"""Is this encoder any good? MODEL is a run, an export, or any masked LM that transformers loads.

    python bench.py score runs/mine                          # loss and far-context gain
    python bench.py score runs/mine --blimp blimp/data       # and grammar
    python bench.py score runs/mine --tasks glue_data        # and fine-tuning
    python bench.py score runs/mine --tasks sst2 -- --num_steps 1000   # with finetune.py's flags

A run is scored on the text that it validated on, unless --valid_data names another.
"""

import itertools
import re
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import finetune
from data import Rows
from lmsprint.bench.peers import require_transformers
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.flags import Positive
from lmsprint.hf import loading
from lmsprint.hf.weights import WeightFiles
from lmsprint.hub import required_file
from lmsprint.tasks.masked_lm import PIECE, ROWS_AT_ONCE, Logits, far_context, padded_logits
from lmsprint.tasks.validation import validation_rows
from lmsprint.text.corpus import Corpus, load_corpus, token_stream
from lmsprint.text.delimited import plain_name
from lmsprint.text.flags import DataFlags
from lmsprint.text.paths import find_files
from lmsprint.text.sources import find_corpus_files
from lmsprint.text.tables import CONLL_SUFFIXES, TABLE_SUFFIXES, TableFlags, open_table
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.folder import logged_settings
from lmsprint.training.going_on import require_same_validation
from lmsprint.training.launcher import Job, each_gpu, launch

MEAN_OF_TASKS = "mean_of_tasks"


@dataclass(frozen=True)
class Score(DataFlags):
    model: tuple[str, ...] = ()  # MODEL, which may also stand first without this flag
    blimp: str | None = None  # BLiMP's folder of .jsonl files, or one table of them all
    blimp_pairs: Positive[int] = 40  # pairs to score, of the 1,000 in each BLiMP paradigm
    tasks: tuple[str, ...] = ()  # folders of labelled files to fine-tune on, or a GLUE folder
    valid_tokens: Positive[int] = DataFlags.valid_tokens  # the most tokens to validate on
    valid_length: int | None = None  # tokens in a piece of text; by default the run's, or 128
    valid_tails: bool | None = None  # also score a document's last, shorter piece
    seeds: Positive[int] = 3  # fine-tuning runs of each task
    output_dir: str | None = None  # for fine-tuning runs; by default in MODEL's run, or in runs/

    def __post_init__(self) -> None:
        DataFlags.__post_init__(self)
        if len(self.model) != 1:
            raise InputError("usage: python bench.py score MODEL [--blimp PATH] [--tasks PATH...]")
        if self.valid_length is not None and self.valid_length < 3:
            raise InputError(
                "--valid_length must be at least 3, to hold a token between BOS and EOS"
            )


@torch.no_grad()
def masked_loss(logits: Logits, valid: Rows, world: World) -> float:
    """Validation loss from any model's logits. Each piece of text is a padded row of its own."""
    starts = np.flatnonzero(valid.is_start)
    lengths = np.diff(starts, append=valid.is_start.size)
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
    WeightFiles(name)  # refuses a folder that has only pickles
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
    """A transformers model's logits. The hook spares its head the positions that are not wanted."""
    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][wanted]):
        logits = model(input_ids=ids, attention_mask=real.long()).logits
    return logits if logits.ndim == 2 else logits[wanted]


def validation_text(flags: Score, run: Path, tokenizer: Tokenizer) -> tuple[Score, Corpus]:
    """The text that the flags name, or else the run's own. Unset flags take the run's values."""
    own, usual = logged_settings(run), DataFlags()
    is_own = bool(own) and not (flags.train_data or flags.valid_data)
    names = {"valid_length", "valid_tails", *(vars(usual) if is_own else ())}
    names -= {"tokenizer", "train_bpe"}  # the model has its tokenizer
    known: dict[str, Any] = {"valid_length": PIECE, "valid_tails": False} | own
    unset = [n for n in names if n in known and getattr(flags, n) == getattr(usual, n, None)]
    flags = replace(flags, **{name: known[name] for name in unset})
    if flags.valid_data and not (is_own or flags.train_data):
        text = token_stream(find_corpus_files(flags.valid_data, "valid"), tokenizer, flags)
        return flags, Corpus(tokenizer, text, text, f"validating on {flags.valid_data[0]}", {})
    if not is_own:
        return flags, load_corpus(flags, 1, tokenizer)
    say(f"scoring on the validation text of {run}; --valid_data names another")
    as_it_ran = replace(flags, output_dir=str(run), valid_tokens=own["valid_tokens"])
    corpus = load_corpus(as_it_ran, 1, tokenizer)
    require_same_validation(run, corpus.valid)
    return flags, corpus


def no_context_loss(corpus: Corpus, valid: Rows) -> float:
    """Of a model that knows only how often each token occurs in the training text."""
    is_ordinary = corpus.tokenizer.is_ordinary
    counts = np.bincount(corpus.train.read(0, 2**24), minlength=len(is_ordinary)) * is_ordinary
    shares = (counts + 0.5) / (counts + 0.5).sum()
    return float(-np.log(shares[valid.labels[valid.weights > 0]]).mean())


# ------------------------------ BLiMP: is the grammatical sentence of a pair the likelier?

BLIMP_FIELDS = "UID", "sentence_good", "sentence_bad"
DISTRACTORS = "distractor_agreement"  # the paradigms whose names start so are also reported apart
BLIMP_ROWS = 256  # masked sentences in one forward pass

Paradigms = dict[str, list[tuple[str, str]]]


def read_paradigms(pattern: str, pairs: int) -> Paradigms:
    """The first (grammatical, ungrammatical) pairs of each paradigm."""
    paradigms: Paradigms = defaultdict(list)
    for path in find_files([pattern], TABLE_SUFFIXES):
        table = open_table(path, TableFlags(), BLIMP_FIELDS)
        if None in (columns := [table.find(name) for name in BLIMP_FIELDS]):
            raise InputError(
                f"{path} is not BLiMP's: it needs the fields {', '.join(BLIMP_FIELDS)}"
            )
        for record in table.records(columns):
            name, good, bad = (record.text(column).strip() for column in columns)
            if not (name and good and bad):
                raise InputError(f"{record.where} has an empty field; fill or delete the row")
            paradigms[name].append((good, bad))
    return {name: found[:pairs] for name, found in paradigms.items()}


@torch.no_grad()
def pseudo_log_likelihoods(
    logits: Logits, tokenizer: Tokenizer, texts: list[str], device: torch.device
) -> np.ndarray:
    """For each text, the sum of its tokens' log-probabilities, each masked alone in its turn."""
    framed = [torch.from_numpy(tokenizer.frame(tokenizer.encode(text))) for text in texts]
    by_length = sorted(range(len(texts)), key=lambda i: len(framed[i]))  # for little padding
    trailing = tokenizer.num_special_tokens(1) - 1  # special tokens after the text
    turns = [(i, place) for i in by_length for place in range(1, len(framed[i]) - trailing)]
    sums = np.zeros(len(texts))
    for first in tqdm(range(0, len(turns), BLIMP_ROWS), "BLiMP", disable=None):
        owners, places = zip(*turns[first : first + BLIMP_ROWS], strict=True)
        ids = pad_sequence([framed[i] for i in owners], True, -1).to(device)
        wanted = F.one_hot(torch.tensor(places, device=device), ids.shape[1]).bool()
        scores = logits(ids.clamp(min=0).masked_fill(wanted, tokenizer.mask), ids >= 0, wanted)
        losses = F.cross_entropy(scores.float(), ids[wanted], reduction="none")
        np.subtract.at(sums, list(owners), losses.cpu().numpy())
    return sums


def blimp(
    logits: Logits, tokenizer: Tokenizer, paradigms: Paradigms, device: torch.device
) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the mean accuracies, and each paradigm's accuracy. A tie counts as half right."""
    texts = [text for pairs in paradigms.values() for pair in pairs for text in pair]
    good, bad = pseudo_log_likelihoods(logits, tokenizer, texts, device).reshape(-1, 2).T
    ends = np.cumsum([len(pairs) for pairs in paradigms.values()])
    wins = np.split((np.sign(good - bad) + 1) / 2, ends[:-1])
    each = {name: float(own.mean()) for name, own in zip(paradigms, wins, strict=True)}
    means = {"blimp": statistics.fmean(each.values())}
    if distractors := [each[name] for name in each if name.startswith(DISTRACTORS)]:
        means["blimp_distractors"] = statistics.fmean(distractors)
    return means, each


# ------------------------------ Fine-tuning: finetune.py on each task, with each seed

GLUE = {  # a task's score is the mean of these metrics in its result.json
    "cola": ("matthews",),
    "stsb": ("pearson", "spearman"),
    **dict.fromkeys(["mrpc", "qqp"], ("accuracy", "binary_f1")),
    **dict.fromkeys(["sst2", "mnli", "qnli", "rte", "wnli"], ("accuracy",)),
}


def task_folders(paths: Sequence[str]) -> dict[str, Path]:
    """Each task's folder by name. A folder that holds GLUE's tasks stands for all of them."""
    tasks: dict[str, Path] = {}
    for path in (Path(path).expanduser().resolve() for path in paths):
        if not path.is_dir():
            raise InputError(f"--tasks takes folders of labelled files, and {path} is none")
        inner = [x for x in sorted(path.iterdir()) if x.is_dir() and plain_name(x.name) in GLUE]
        for folder in inner or [path]:
            if tasks.setdefault(folder.name, folder) != folder:
                raise InputError(f"{folder} and {tasks[folder.name]} share a name; rename one")
    return tasks


def task_flags(folder: Path) -> list[str]:
    words, name = ["--train_data", str(folder)], plain_name(folder.name)
    if name == "stsb":
        words += ["--task", "regress"]
    if any(path.suffix in CONLL_SUFFIXES for path in folder.iterdir()):
        words += ["--task", "tag"]
    return words


def task_scores(
    model: str, tasks: dict[str, Path], seeds: int, home: Path, words: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """A row for each task. `words` are more flags for finetune.py. Finished runs are reused."""
    script = sys.executable, finetune.__file__, "--base_model", model
    # With only a final validation, no checkpoint is chosen on the set that is scored.
    shared = "--valid_loss_every", "0", "--export", "false", *words
    jobs = {
        name: [
            Job([*script, *task_flags(data), *shared, "--seed", str(i)], home / name / f"seed_{i}")
            for i in range(seeds)
        ]
        for name, data in tasks.items()
    }
    with closing(launch(itertools.chain(*jobs.values()), each_gpu())) as ended:
        for name, own in jobs.items():
            while any(job.status is None for job in own):
                (job := next(ended)).result()  # raises if it failed
                shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
            kind = logged_settings(own[0].folder)["task"]
            yield task_row(name, kind, [job.result() for job in own])


def task_row(name: str, kind: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    own = "spearman" if kind == "regress" else finetune.TASKS[kind].metrics[0]
    metrics = [m for m in GLUE.get(plain_name(name), ()) if m in results[0]] or [own]
    scores = [statistics.fmean(result[metric] for metric in metrics) for result in results]
    trivial = results[0].get("trivial", {})  # of the commonest class, say; a correlation's is 0
    return {
        "task": name,
        "metric": " and ".join(metrics),
        "score": statistics.fmean(scores),
        "its deviation": statistics.stdev(scores) if scores[1:] else None,
        "chance": statistics.fmean(trivial.get(m, 0) for m in metrics) if trivial else None,
        "details": {"scores": scores, "results": results},
    }


# ------------------------------ The command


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
    flags, corpus = validation_text(flags, run, tokenizer)
    say(corpus.description)
    pieces = flags.valid_length or PIECE, bool(flags.valid_tails)
    valid = validation_rows(corpus, flags.valid_tokens, *pieces)
    row: dict[str, Any] = {"model": name, "val_loss": masked_loss(logits, valid, world)}
    row["no_context_loss"] = no_context_loss(corpus, valid)
    if gain := far_context(logits, corpus, flags.valid_tokens, world):
        row |= gain | {"far_context_chance": 0.0}
    if paradigms:
        means, each = blimp(logits, tokenizer, paradigms, world.device)
        row |= means | {"blimp_chance": 0.5, "details": each}
    yield from (row, {})

    del logits  # the GPU is finetune.py's now
    torch.cuda.empty_cache()
    slug = re.sub(r"\W+", "_", name)
    home = run / "score" if logged_settings(run) else Path("runs", f"score_{slug}")
    home = Path(flags.output_dir or home).expanduser()
    yield from task_scores(name, tasks, flags.seeds, home, words)


def figures(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The rows of `score` as one dictionary: the model's metrics, and each task's score."""
    found = {name: x for row in rows[:1] for name, x in row.items() if isinstance(x, float)}
    tasks = {row["task"]: row["score"] for row in rows if "task" in row}
    return found | tasks | ({MEAN_OF_TASKS: sum(tasks.values()) / len(tasks)} if tasks else {})
