"""Fine-tune an encoder to classify or to answer questions, or an encoder-decoder to rewrite text.
For decoders, see `python finetune.py --task instruction --help`, or `--task gpt`.

python finetune.py --task classify --base_model answerdotai/ModernBERT-base --train_data train.csv
python finetune.py --task qa --base_model runs/wiki --train_data train.json --valid_data dev.json
python finetune.py --task seq2seq --base_model runs/ul2 --train_data pairs.jsonl
"""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

import hf
from architecture import ModelConfig
from checkpoint import checksum
from data import Shape, StepFlags, load, plan_steps, seed_dropout, share
from errors import InputError, clean_exit, say
from examples import ExampleReader
from flags import Command, build, refuse_together
from folder import refuse_foreign
from layers import Dropout
from model import Batch, StepOptions, TaskHead, Transformer
from optim import OptimFlags, Optimizer, gentle_rate, rates_for_tuning, refuse_optimizer_conflicts
from run import Run, RunFlags
from runtime import World, start_world
from task_classify import Classify
from task_qa import QuestionAnswering
from task_seq2seq import Seq2Seq
from tasks import Task, TaskFlags, digest
from tokenizer import load_tokenizer
from warmup import warm_up

Metric = Literal["accuracy", "f1", "matthews", "exact", "rouge_l", "val_loss"]
MAX_VALIDATIONS = 4  # in a run, unless --valid_loss_every is given
FEW_STEPS = 30
AUX_LOSS = 0.001  # keeps the experts of a model that has them in use


@dataclass(frozen=True)
class Finetune(OptimFlags, StepFlags, TaskFlags, RunFlags):
    task: Literal["classify", "qa", "seq2seq"] = "classify"  # or, for a decoder, gpt or instruction
    tokenizer: str | None = None  # only checked: the base model brings its own
    valid_loss_every: int | None = None  # steps between validations; by default up to four a run
    metric: Metric | None = None  # that picks the export; by default accuracy, F1 or ROUGE-L
    dropout: float = 0.0  # seq2seq: as in train_ul2.py
    head_dropout: float = 0.0  # before the head
    label_smoothing: float = 0.0  # classify: share of each label that is spread over all classes

    def __post_init__(self) -> None:
        for flags in Finetune.__bases__:
            flags.__post_init__(self)  # type: ignore[attr-defined]
        for name in ("dropout", "head_dropout", "label_smoothing"):
            if getattr(self, name) >= 1:
                raise InputError(f"--{name} must be less than 1")
        longest = self.max_length + self.max_answer_length * (self.task == "seq2seq")
        if longest > self.row_length:
            raise InputError(
                f"an example of {longest} tokens does not fit in --row_length {self.row_length}; "
                "lower --max_length"
            )

    @property
    def options(self) -> StepOptions:
        return StepOptions(
            dropout=Dropout(self.dropout, self.dropout, self.dropout),
            aux_loss=AUX_LOSS,
            head_dropout=self.head_dropout,
            label_smoothing=self.label_smoothing,
        )


# fmt: off
ADAMW = dict(  # its rates follow the model's size
    optimizer="adamw", adam_beta1=0.9, adam_beta2=0.98, max_grad_norm=1.0,
    warmup_fraction=0.1, cooldown_fraction=0.9,
)
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(
        ADAMW, num_steps=10, row_length=128, batch_size=384, precision="fp32", compile=False,
    ),
    "cpu": dict(ADAMW, num_steps=300, max_epochs=3, row_length=512, batch_size=512, compile=False),
    "gpu": dict(ADAMW, epochs=3, row_length=512, batch_size=4096),
    "base": dict(  # KBERT's MNLI recipe
        num_steps=2000, row_length=512, batch_size=4096, valid_loss_every=100,
        lr_hidden=3e-4, lr_embed=1e-4, lr_scalar=3e-4, lr_head=0.02,
        warmup_fraction=0.05, cooldown_fraction=0.6, momentum_warmup_fraction=0.15,
        head_dropout=0.5, pooling="cls",
    ),
}
ONLY_FOR = {
    **dict.fromkeys(["label_names", "ignore_labels", "num_labels", "class_weights"], ("classify",)),
    **dict.fromkeys(["pooling", "label_smoothing"], ("classify",)),
    **dict.fromkeys(["doc_stride", "crop_length", "no_answer_threshold"], ("qa",)),
    **dict.fromkeys(["pair_field", "head_dropout"], ("classify", "qa")),
    "max_answer_length": ("qa", "seq2seq"),
    "dropout": ("seq2seq",),
}
# fmt: on
TASKS: dict[str, type[Task]] = {"classify": Classify, "qa": QuestionAnswering, "seq2seq": Seq2Seq}

COMMAND = Command(
    __doc__,
    groups={"train": Finetune},
    other_groups=["model"],
    aliases={  # KBERT's names
        "input_bin": "train_data",
        "input_valid_bin": "valid_data",
        "tokenizer_uri": "tokenizer",
        "lr": "learning_rate",
        "max_target_length": "max_answer_length",
        "source_field": "text_field",
        "target_field": "label_field",
    },
    refused={
        "objective": "--task says what to learn",
        "softcap": "a classifier's logits are not capped",
        **{
            field.name: "the architecture comes from --base_model"
            for field in dataclasses.fields(ModelConfig)
        },
    },
)


def lengths(values: dict[str, Any], given: dict[str, Any]) -> dict[str, int]:
    """Those of the sizes that the user left out follow those that were given."""
    task, usual = given.get("task"), given.get("row_length") or values["row_length"]
    target = given.get("max_answer_length", min(128, usual // 4)) if task == "seq2seq" else 0
    room = usual - (target if "row_length" in given else min(target, usual // 4))
    longest = given.get("max_length", min(max(8, room), 384 if task == "qa" else 512))
    row = given.get("row_length") or max(longest + target, usual)
    batch = given.get("batch_size") or row * math.ceil(values["batch_size"] / row)
    if batch < longest + target:
        raise InputError(
            "--batch_size counts tokens, not examples, and an example may have "
            f"{longest + target}; "
            "raise it, or lower --max_length"
        )
    if "row_length" not in given:
        row = batch // next(
            rows for rows in range(max(1, batch // row), 0, -1) if batch % rows == 0
        )
    sizes = {"row_length": row, "batch_size": batch, "max_length": longest}
    return sizes | {"doc_stride": min(128, longest // 3), "max_answer_length": target or 30}


def inherited(given: dict[str, Any]) -> dict[str, Any]:
    """A base model that was tuned here for the same task goes on cutting text as it did."""
    head = hf.load_task(given["base_model"]) if given.get("base_model") else None
    if (
        head is None
        or head.kind != given.get("task", "classify")
        or {"max_length", "row_length"} & set(given)
    ):
        return {}
    return {name: getattr(head, name) for name in ("max_length", "doc_stride", "max_answer_length")}


def configure(words: Sequence[str]) -> Finetune:
    """The preset, overridden by what the user gave."""
    given = COMMAND.parse([word for word in words if word not in ("--help", "-h")])
    preset = given.get("preset", "gpu" if torch.cuda.is_available() else "cpu")
    earlier = inherited(given)
    values = (
        PRESETS[preset] | lengths(PRESETS[preset], earlier | given) | earlier | {"preset": preset}
    )
    COMMAND.exit_if_help(words, values | given)
    if {"num_steps", "epochs"} & set(given):
        values |= {"epochs": None, "max_epochs": None}
    refuse_together(given, "num_steps", "epochs")
    refuse_optimizer_conflicts(given)
    flags = build(Finetune, values | given)
    for name, tasks in ONLY_FOR.items():
        if name in given and flags.task not in tasks:
            raise InputError(f"--{name} is for --task {' or '.join(tasks)}")
    if flags.metric not in (None, "val_loss", *TASKS[flags.task].metrics):
        raise InputError(f"--task {flags.task} has no --metric {flags.metric}")
    if not flags.base_model:
        raise InputError(
            "give a --base_model: a run's folder, an export, or answerdotai/ModernBERT-base"
        )
    if not flags.train_data and (flags.num_steps or not flags.valid_data):
        raise InputError("give --train_data, or --valid_data with --num_steps 0 to evaluate only")
    config = hf.load_config(flags.base_model)
    if config.is_decoder:
        raise InputError(f"{flags.base_model} is a decoder; give --task gpt or --task instruction")
    if bool(config.encoder_layers) != (flags.task == "seq2seq"):
        needed = "an encoder-decoder" if flags.task == "seq2seq" else "an encoder"
        raise InputError(f"--task {flags.task} needs {needed}, which {flags.base_model} is not")
    if "lr_hidden" not in values:
        rate = gentle_rate(config)
        values |= rates_for_tuning(config, hf.growth(flags.base_model, config))
        values["lr_head"] = rate if flags.task == "seq2seq" else 10 * rate
    return build(Finetune, values | given)


def fit_head(model: Transformer, head: TaskHead, flags: Finetune) -> None:
    """A base model that was tuned for the same task and classes keeps its head."""
    if head.kind == "seq2seq":
        model.task = head
        return
    old = model.task if model.task and model.task.kind == head.kind else None
    if (
        old
        and flags.label_names
        and old.labels == tuple(f"LABEL_{i}" for i in range(len(head.labels)))
    ):
        old = head  # transformers' placeholders get their names
    if old and sorted(old.labels) == sorted(head.labels):
        if old.labels != head.labels:
            order = [old.labels.index(label) for label in head.labels]
            for name in ("head.weight", "head_bias"):
                model.get_parameter(name).data = model.get_parameter(name).data[order]
        model.task = head
        say("keeping the base model's head")
        return
    if model.task:
        say("the base model's head is for another task or other classes, so a new one starts")
    if flags.num_steps == 0:
        say("warning: with no steps, the head that is scored and exported is a random one")
    torch.manual_seed(flags.seed)
    model.replace_head(head)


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


def validate(run: Run, task: Task, metric: str) -> None:
    """The first set gives the headline figures, and chooses the best weights."""
    outputs = {}
    for name, examples in task.valid.items():
        own = task.outputs(run.model, [examples[i] for i in share(range(len(examples)), run.world)])
        outputs[name] = [output for part in run.world.gather(list(own)) for output in part]
    sets = task.score(outputs)
    first = next(iter(sets.values()))
    logged = {name: first[name] for name in task.metrics}
    for name, scores in sets.items() if len(sets) > 1 else []:
        logged |= {f"{name}/{key}": scores[key] for key in ("val_loss", *task.metrics)}
    run.log_validation(first["val_loss"], **logged)
    run.keep_if_best(
        -first[metric] if metric == "val_loss" else first[metric], first | {"sets": sets}
    )


def train(
    run: Run,
    flags: Finetune,
    task: Task,
    steps: Iterable[tuple[int, list[Batch]]],
    step_tokens: list[int],
) -> None:
    model, optimizer, world = run.model, run.optimizer, run.world
    metric = flags.metric or task.metrics[0]
    if run.num_steps == 0:
        validate(run, task, metric)
    with run.training():
        for step, batches in steps:
            seed_dropout(flags.seed, step, world)
            sums = torch.zeros(2, device=world.device)
            for batch in batches:
                loss = model(batch, flags.options)  # a weighted sum, which the optimizer divides
                loss.backward()
                sums += torch.stack([loss.detach(), batch.target_weight.sum()])
            total_weight = run.sum_step(sums, step_tokens[step])
            optimizer.step(step, total_weight)
            if run.validation_due:
                with run.paused():
                    validate(run, task, metric)
            run.save_if_due()
            if run.stopping:
                break


def finetune(flags: Finetune, world: World) -> int:
    """Returns the exit status."""
    assert flags.base_model is not None
    refuse_foreign(flags.output_path, flags.overwrite_output_dir, flags.base_model)
    model, tokenizer = hf.load_model(flags.base_model, needs_head=False)
    if flags.tokenizer and load_tokenizer(flags.tokenizer).fingerprint != tokenizer.fingerprint:
        raise InputError(f"--tokenizer {flags.tokenizer} is not the base model's; drop the flag")
    task = TASKS[flags.task](flags, tokenizer, model.task)
    digests = {
        "training data": digest(task.train, task.head.labels),
        "validation data": " ".join(digest(examples) for examples in task.valid.values()),
        "tokenizer": tokenizer.fingerprint,
        "base model": checksum(model.state_dict()),
    }
    fit_head(model, task.head, flags)
    reader = task.reader(flags.row_length, flags.seed)
    plan = plan_steps(flags, reader.rows_per_epoch)
    if flags.valid_loss_every is None:
        flags = dataclasses.replace(
            flags, valid_loss_every=steps_between_validations(flags, task, len(plan))
        )
    optimizer = Optimizer(model.to(world.device), flags, len(plan), world)

    with Run(flags, vars(flags) | vars(model.config), digests, model, optimizer, world) as run:
        if run.finished:
            run.report_finished()
            return 0
        epochs = plan[-1].stop / reader.rows_per_epoch if plan else 0.0
        run.announce(
            f"{epochs:.1%} of {len(task.train):,} examples at a rate of {flags.rate('hidden'):g}"
        )
        if flags.batch_size // flags.row_length < world.size:
            say("warning: a step has fewer rows than there are ranks; raise --batch_size")
        if 0 < len(plan) < FEW_STEPS and flags.preset != "smoke":
            say("warning: so few steps learn little; raise --epochs, or lower --batch_size")
        shape = warm_up(optimizer, flags, flags, reader.shape, flags.options)
        run.resume()
        steps = training_steps(reader, plan, run.progress.step, shape, world)
        train(run, flags, task, steps, [len(rows) * flags.row_length for rows in plan])
        if run.stopping:
            return run.report_stop()
        if run.folder:
            best = run.restore_best()
            model.task = dataclasses.replace(
                task.head, no_answer_threshold=best.get("no_answer_threshold")
            )
            for name, scores in best["sets"].items():
                say(f"{name}, at step {best['best_step']}:\n{task.describe(scores)}")
            flops = reader.flops_per_token(model, flags.options) if plan else 0.0
            result = run.write_result(flops, epochs=epochs, **best, rows=task.counts)
            run.export(tokenizer, result)
            print(json.dumps(result))
    return 0


def is_for_a_decoder(words: Sequence[str]) -> bool:
    """By its task, or else by a flag that every command of Megatron-LLM's has."""
    flags = COMMAND.glance([word for word in words if word != "-h"])
    if "task" in flags:
        return "".join(flags["task"]).lower() in ("gpt", "instruction")
    return bool(flags.keys() & {"data_type", "data_path", "train_data_path", "model_name"})


def main(words: Sequence[str]) -> int:
    if is_for_a_decoder(words):
        import finetune_decoder  # torch's parallel engines take seconds to import

        settled = finetune_decoder.configure(words)
        with start_world() as world:
            return finetune_decoder.finetune(*settled, world)
    flags = configure(words)
    with start_world() as world:
        return finetune(flags, world)


if __name__ == "__main__":
    with clean_exit():
        sys.exit(main(sys.argv[1:]))
