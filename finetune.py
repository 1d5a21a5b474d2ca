"""Fine-tune an encoder to classify, score, label or tag texts or to answer questions, or an
encoder-decoder to rewrite them. For decoders, see `--task instruction --help`, or `--task gpt`.

python finetune.py --task classify --base_model answerdotai/ModernBERT-base --train_data train.csv
python finetune.py --task tag --base_model google-bert/bert-base-cased --train_data train.conll
python finetune.py --task qa --base_model runs/wiki --train_data train.json --valid_data dev.json
python finetune.py --task seq2seq --base_model runs/ul2 --train_data pairs.jsonl
"""

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice, starmap
from typing import Any, Literal

import torch
from torch import Tensor

from data import Shape, epochs_of, load, plan_steps, seed_dropout, share, weight_of
from lmsprint.devices import World, start_world
from lmsprint.errors import InputError, clean_exit, say
from lmsprint.flags import BelowOne, Command, build, refuse_together
from lmsprint.hf import loading
from lmsprint.old_runs import earlier_settings
from lmsprint.originals import kbert
from lmsprint.tasks.base import Scores, Task, digest
from lmsprint.tasks.classify import Classify, Multilabel, Regress
from lmsprint.tasks.examples import Example, ExampleReader
from lmsprint.tasks.heads import task_loss
from lmsprint.tasks.qa import QuestionAnswering
from lmsprint.tasks.router_loss import routers_gradient
from lmsprint.tasks.seq2seq import Seq2Seq
from lmsprint.tasks.tag import Tag
from lmsprint.text.labelled import TaskFlags
from lmsprint.tokenizer import Tokenizer, load_tokenizer
from lmsprint.training import optimizer_flags
from lmsprint.training.checkpoint import SingleFileStore, checksum
from lmsprint.training.finetune_start import (
    base_for_task,
    default_lrs,
    fit_head,
    inherited,
    lengths,
)
from lmsprint.training.folder import refuse_foreign
from lmsprint.training.going_on import first_row
from lmsprint.training.minutes import TakeSteps, with_chosen_steps
from lmsprint.training.optimizer_flags import LRS
from lmsprint.training.run import Run, TrainingFlags, default_preset
from lmsprint.training.warmup import warm_up
from model import Batch, Dropout, Extras, StepOptions, Transformer
from optim import Optimizer

TaskName = Literal[
    "classify", "regress", "multilabel", "tag", "qa", "seq2seq", "gpt", "instruction"
]
Metric = Literal[
    "accuracy", "f1", "matthews", "exact", "rouge_l", "val_loss",
    "pearson", "spearman", "mse", "micro_f1", "precision", "recall",
]  # fmt: skip
MAX_VALIDATIONS = 4  # in a run, unless --valid_loss_every is given
FEW_STEPS = 30  # a run of fewer gets a warning
AMPLE_STEPS = 1000  # a batch doubles only if the run keeps this many
LENGTHS = "minutes", "num_steps", "epochs"  # each sets the length of a run
# A user chooses these flags for one batch size, so with any of them the batch does not double.
FIX_THE_BATCH = "batch_size", "batch_size_start", "num_steps", "minutes", "learning_rate", *LRS
AUX_LOSS = 0.001  # weight of the routers' load-balancing loss, in a model with experts


@dataclass(frozen=True)
class Finetune(TrainingFlags, TaskFlags):
    task: TaskName = "classify"  # what to learn; gpt and instruction are a decoder's
    row_length: int = 512  # tokens in a row, which holds whole examples
    max_batch_size: int | None = None  # on much data, --batch_size doubles up to this many tokens
    tokenizer: str | None = None  # only checked: the base model brings its own
    valid_loss_every: int | None = None  # steps between validations; by default up to four a run
    metric: Metric | None = None  # picks the weights to export; by default the task's usual metric
    dropout: BelowOne[float] = 0.0  # seq2seq: dropout throughout the model
    head_dropout: BelowOne[float] = 0.0  # dropout before the task's head
    label_smoothing: BelowOne[float] = 0.0  # classify, tag: the loss's label smoothing

    def __post_init__(self) -> None:
        TrainingFlags.__post_init__(self)
        TaskFlags.__post_init__(self)
        longest = self.max_length + self.max_answer_length * (self.task == "seq2seq")
        if longest > self.row_length:
            raise InputError(
                f"an example of {longest} tokens does not fit in --row_length {self.row_length}; "
                "lower --max_length"
            )

    @property
    def options(self) -> StepOptions:
        return StepOptions(dropout=Dropout(self.dropout, self.dropout, self.dropout))


# fmt: off
ADAMW = optimizer_flags.FOR_TUNING | {"cooldown_fraction": 0.9}  # learning rates: see default_lrs
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(
        ADAMW, num_steps=10, row_length=128, batch_size=384, precision="fp32", compile=False,
    ),
    "cpu": dict(
        ADAMW, num_steps=300, min_epochs=1, max_epochs=3, row_length=512, batch_size=512,
        compile=False,
    ),
    # By estimate, at BERT-base's size an H100 waits for Python in steps of under 16,384 tokens.
    "gpu": dict(ADAMW, epochs=3, row_length=512, batch_size=4096, max_batch_size=16_384),
    "base": dict(  # KBERT's MNLI recipe
        num_steps=2000, row_length=512, batch_size=4096, valid_loss_every=100,
        lr_hidden=3e-4, lr_embed=1e-4, lr_scalar=3e-4, lr_head=0.02,
        warmup_fraction=0.05, cooldown_fraction=0.6, momentum_warmup_fraction=0.15,
        head_dropout=0.5, pooling="cls",
    ),
}
# fmt: on
TASKS: dict[str, type[Task]] = dict(
    classify=Classify,
    regress=Regress,
    multilabel=Multilabel,
    tag=Tag,
    qa=QuestionAnswering,
    seq2seq=Seq2Seq,
)

ALIASES = dict(
    max_target_length="max_answer_length", source_field="text_field", target_field="label_field"
)
COMMON = """task base_model train_data valid_data text_field label_field output_dir preset epochs
    batch_size learning_rate max_length"""  # the flags with which --help opens
COMMAND = Command(__doc__, {"train": Finetune}, ALIASES, [kbert.FINETUNING], COMMON, ["model"])


def configure(words: Sequence[str]) -> Finetune:
    """The preset, overridden by the command line."""
    given = COMMAND.parse(words)
    preset = PRESETS[given.setdefault("preset", default_preset())]
    earlier, name = inherited(given), given.get("base_model")
    positions = loading.load_config(name).learned_positions if name else 0
    values = preset | lengths(preset, earlier | given, positions) | earlier | given
    COMMAND.exit_if_help(words, dict.fromkeys(LRS, "(fits the base model)") | values)
    if given.keys() & LENGTHS:  # the user's length replaces the preset's
        values |= {"epochs": None, "min_epochs": None, "max_epochs": None} | given
    if given.keys() & FIX_THE_BATCH:
        values |= {"max_batch_size": None} | given
    values |= earlier_settings(given) | given
    refuse_together(given, *LENGTHS, "min_epochs")
    refuse_together(given, "num_steps", "epochs")
    optimizer_flags.check(given, preset)
    flags = build(Finetune, values)
    name, config = base_for_task(flags, given, TASKS[flags.task].metrics)
    rates = {} if "lr_hidden" in preset else default_lrs(name, config)
    return build(Finetune, rates | values | ({"pooling": "cls"} if config.bert_heads else {}))


def with_larger_batch(flags: Finetune, rows_per_epoch: int) -> Finetune:
    """Doubles the batch up to --max_batch_size while ample steps remain. Learning rates grow with
    its square root, which is the usual rule for Adam (Malladi et al., 2022)."""
    tokens, batch = (flags.epochs or 0) * rows_per_epoch * flags.row_length, flags.batch_size
    while 2 * batch <= min(flags.max_batch_size or 0, tokens / AMPLE_STEPS):
        batch *= 2
    if batch == flags.batch_size:
        return flags
    factor = (batch / flags.batch_size) ** 0.5
    say(f"the data allows steps of {batch:,} tokens, at {factor:.2g} times the learning rates")
    rates = {name: getattr(flags, name) for name in ("learning_rate", *LRS)}
    scaled: dict[str, Any] = {name: rate and factor * rate for name, rate in rates.items()}
    return dataclasses.replace(flags, batch_size=batch, **scaled)


def steps_between_validations(flags: Finetune, task: Task, num_steps: int) -> int:
    """So that validating reads no more tokens than training does."""
    tokens = sum(len(example.tokens) for examples in task.valid.values() for example in examples)
    affordable = num_steps * flags.batch_size // tokens
    return math.ceil(num_steps / max(1, min(MAX_VALIDATIONS, affordable)))


def training_steps(
    reader: ExampleReader, plan: list[range], first: int, shape: Shape, world: World
) -> Iterator[tuple[int, list[Batch]]]:
    """From step `first` on: its number, and this rank's micro-batches."""
    rows = (reader.read(share(rows, world)) for rows in plan[first:])
    return enumerate(load(rows, shape, world.device), first)


def evaluate(
    run: Run, task: Task, sets: dict[str, Sequence[Example]], tuned: Scores | None = None
) -> dict[str, Scores]:
    """Each rank reads a share of the examples. `tuned` holds any threshold already chosen."""
    outputs = {}
    for name, examples in sets.items():
        own = task.outputs(run.model, [examples[i] for i in share(range(len(examples)), run.world)])
        outputs[name] = [output for part in run.world.gather(list(own)) for output in part]
    return task.score(outputs, tuned)


def validate(run: Run, task: Task, metric: str) -> None:
    """The first set gives the headline figures, and chooses the best weights."""
    sets = evaluate(run, task, task.valid)
    first = next(iter(sets.values()))
    logged = task.headline(first)
    if run.progress.step == 0:
        run.log_before(logged)
    for name, scores in sets.items() if len(sets) > 1 else []:
        logged |= {f"{name}/{key}": value for key, value in task.headline(scores).items()}
    run.log_validation(**logged)
    sign = -1 if metric in ("val_loss", "mse") else 1
    run.keep_if_best(sign * first[metric], {"sets": sets})


def training_loss(
    model: Transformer,
    batch: Batch,
    options: StepOptions,
    head_dropout: float = 0.0,
    label_smoothing: float = 0.0,
) -> Tensor:
    """A weighted sum, which the optimizer divides by the step's total weight. Validation scores
    the model's logits instead, so a term that is added here leaves the score alone."""
    if model.task.kind != "seq2seq":
        return task_loss(model, batch, options, head_dropout, label_smoothing)
    router_logits: list[Tensor] = []  # stays empty in a model without experts
    loss = model.loss(model(batch, options, extras=Extras(router_logits=router_logits)), batch)
    if router_logits:
        loss = loss + AUX_LOSS * routers_gradient(model.config, router_logits, batch)
    return loss


def compile_part(function: Any) -> Any:
    """Before training, this is called on the model's `embed`, `run_blocks` and `cross_entropy`."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def train_step(flags: Finetune, optimizer: Optimizer, step: int, batches: list[Batch]) -> Tensor:
    """Returns the sums of the loss and of the targets' weights, over all ranks."""
    options, world = flags.options, optimizer.world
    if flags.dropout or flags.head_dropout:
        seed_dropout(flags.seed, step, world)
    total_weight = world.sum(weight_of(batches, world.device))
    total_loss = torch.zeros_like(total_weight)
    for batch in optimizer.summing_gradients(batches):
        loss = training_loss(
            optimizer.model, batch, options, flags.head_dropout, flags.label_smoothing
        )
        loss.backward()
        total_loss += loss.detach()
    optimizer.step(step, total_weight)  # by which it divides the gradients
    return torch.stack([world.sum(total_loss), total_weight])


def train(
    run: Run, flags: Finetune, task: Task, reader: ExampleReader, plan: list[range], shape: Shape
) -> None:
    optimizer, world = run.optimizer, run.world
    metric = flags.metric or task.metrics[0]
    if run.only_evaluates:
        validate(run, task, metric)
    elif run.progress.step == 0:
        (first,) = evaluate(run, task, dict(islice(task.valid.items(), 1))).values()
        run.log_before(task.headline(first))
    with run.training(training_steps(reader, plan, run.progress.step, shape, world)) as steps:
        for step, batches in steps:
            sums = train_step(flags, optimizer, step, batches)
            run.count_step(sums, tokens=reader.tokens(plan[step]))
            if run.validation_due:
                with run.paused():
                    validate(run, task, metric)


def final_report(run: Run, task: Task) -> Scores:
    """Restores the best weights, and scores any test split with them, for the only time."""
    best = run.restore_best()
    sets = task.with_trivial(best["sets"])
    first = next(iter(sets.values()))
    tests = task.with_trivial(evaluate(run, task, task.tests, first))
    for name, scores in (sets | tests).items():
        before = run.progress.before if scores is first else None
        say(f"{name}, at step {best['best_step']}:\n{task.report(scores, before)}")
    report = first | {"sets": sets | tests, "best_step": best["best_step"]}
    return report | ({"test": next(iter(tests.values()))} if tests else {})


def warmed_up(flags: Finetune, optimizer: Optimizer, reader: ExampleReader) -> Shape:
    """Chooses precision, kernels and micro-batch, compiles, and holds a GPU's matrices in bf16."""
    options = [flags.options]
    return warm_up(
        optimizer, flags, reader.shape, reader.read, options, training_loss, compile_part
    )


def rehearse(model: Transformer, reader: ExampleReader, world: World, flags: Finetune) -> TakeSteps:
    """For --minutes to time: training from any step on, with a copy of the model."""
    plan = plan_steps(flags, reader.rows_per_epoch)
    optimizer = Optimizer(deepcopy(model).to(world.device), flags, len(plan), world)
    shape, take = warmed_up(flags, optimizer, reader), partial(train_step, flags, optimizer)
    return lambda first: starmap(take, training_steps(reader, plan, first, shape, world))


def load_start(flags: Finetune) -> tuple[Transformer, Tokenizer, Task, dict[str, str]]:
    """The base model with the task's head, the task's examples, and the digests of both."""
    assert flags.base_model is not None
    refuse_foreign(flags.output_path, flags.overwrite_output_dir, flags.base_model)
    model, tokenizer = loading.load_model(flags.base_model, needs_head=False)
    if flags.tokenizer:
        tokenizer.require_same(load_tokenizer(flags.tokenizer))
    task = TASKS[flags.task](flags, tokenizer, model.task)
    digests = {
        "training data": digest(task.train, (*task.head.labels, *task.targets)),
        "validation data": " ".join(digest(examples) for examples in task.valid.values()),
        "tokenizer": tokenizer.fingerprint,
        "base model": checksum(model.state_dict()),
    }
    new_head = fit_head(model, task.head, bool(flags.label_names), flags.seed, flags.base_model)
    task.start(model, new_head)
    if new_head and flags.num_steps == 0:
        say("warning: with no steps, the head that is scored and exported is a random one")
    return model, tokenizer, task, digests


def finetune(flags: Finetune, world: World) -> int:
    """Returns the exit status."""
    model, tokenizer, task, digests = load_start(flags)
    reader = task.reader(flags.row_length, flags.seed)
    flags = with_larger_batch(flags, reader.rows_per_epoch)
    flags = with_chosen_steps(flags, None, world, partial(rehearse, model, reader, world))
    start = first_row(flags, digests, reader.rows_per_epoch)
    plan = plan_steps(flags, reader.rows_per_epoch, start)
    digests["first row"] = str(start)
    if flags.valid_loss_every is None:
        flags = dataclasses.replace(
            flags, valid_loss_every=steps_between_validations(flags, task, len(plan))
        )
    optimizer = Optimizer(model.to(world.device), flags, len(plan), world)

    with Run(flags, digests, SingleFileStore(optimizer)) as run:
        if run.finished:
            return run.report_finished()
        epochs = epochs_of(plan, reader.rows_per_epoch)
        lr = flags.lr_of("hidden")
        run.announce(f"{epochs:.1%} of {len(task.train):,} examples at a learning rate of {lr:g}")
        if flags.batch_size // flags.row_length < world.size:
            say("warning: a step has fewer rows than there are ranks; raise --batch_size")
        if 0 < len(plan) < FEW_STEPS and flags.preset != "smoke":
            say("warning: so few steps learn little; raise --epochs, or lower --batch_size")
        shape = warmed_up(flags, optimizer, reader)
        run.start_or_resume()
        train(run, flags, task, reader, plan, shape)
        if run.stopping:
            return run.report_stop()
        best = final_report(run, task)
        tuned = {name: best[name] for name in ("no_answer_threshold", "threshold") if name in best}
        model.task = dataclasses.replace(task.head, **tuned)
        task.finish(model)
        flops = reader.flops_per_token(model, flags.options) if plan else 0.0
        best |= {"row_counts": task.counts, "validation_digest": digests["validation data"]}
        run.conclude(tokenizer, flops, epochs=epochs, **best)
    return 0


def is_for_a_decoder(words: Sequence[str]) -> bool:
    """By its task, or else by a flag that every command of Megatron-LLM's has."""
    flags = COMMAND.glance(words)
    if "task" in flags:
        return "".join(flags["task"]).lower() in ("gpt", "instruction")
    return bool(flags.keys() & {"data_type", "data_path", "train_data_path", "model_name"})


def main(words: Sequence[str]) -> int:
    if is_for_a_decoder(words):
        import finetune_decoder  # torch's parallel engines take seconds to import

        return finetune_decoder.main(words)
    flags = configure(words)
    with start_world() as world:
        return finetune(flags, world)


if __name__ == "__main__":
    with clean_exit():
        sys.exit(main(sys.argv[1:]))
