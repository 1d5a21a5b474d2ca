"""Pretrain a GPT under muP, tune it while it is small, and predict a large one's loss.

python train_mup.py                          # a CPU: minutes, on text already on the machine
torchrun --nproc_per_node=8 train_mup.py     # GPUs, on FineWeb-Edu
torchrun --nproc_per_node=8 train_mup.py --preset speedrun  # modded-nanogpt's track, with no muP
python train_mup.py check                    # is the parametrisation right?
python train_mup.py sweep --output_dir runs/sweep  # which learning rate is best?
python train_mup.py fit runs/sweep --at 1e8  # what would a larger model score?
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from data import BatchShape, Rows, seed_dropout, weight_of
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.devices import World, start_world
from lmsprint.errors import InputError, clean_exit, say
from lmsprint.flags import BelowOne, Command, Positive, build
from lmsprint.hf.configs import KBERT
from lmsprint.hf.families import FAMILIES
from lmsprint.mup import check as mup_check
from lmsprint.mup import fit as mup_fit
from lmsprint.mup import sweep as mup_sweep
from lmsprint.mup.commands import TOOLS, split_flags, tool_command
from lmsprint.originals import mu_scaling, trainer
from lmsprint.tasks.flops import flops_per_token
from lmsprint.tasks.next_token import (
    OrderedReader,
    TextReader,
    documents_apart,
    perplexity,
    validation_rows,
)
from lmsprint.tasks.validation import digest, evaluate, validation_batches
from lmsprint.text.corpus import HUB_CORPORA, Corpus, load_corpus
from lmsprint.training import pretraining
from lmsprint.training.checkpoint import SingleFileStore
from lmsprint.training.optimizer_flags import LRS
from lmsprint.training.pretraining import BaseObjective, PretrainFlags, new_model
from lmsprint.training.run import Run, default_preset, run_identity
from lmsprint.training.sampled_softmax import SoftmaxSchedule
from lmsprint.training.warmup import warm_up
from model import Batch, Dropout, ModelConfig, StepOptions, Transformer
from optim import Optimizer


@dataclass(frozen=True)
class Train(PretrainFlags):
    size_per_head: Positive[int] = 64  # channels a head; a wider model has more heads
    mlp_ratio: Positive[float] = 4.0  # the MLP's width, in model widths
    embd_pdrop: BelowOne[float] = 0.0  # dropout of the embeddings
    resid_pdrop: BelowOne[float] = 0.0  # dropout of attention's and the MLP's outputs
    attn_pdrop: BelowOne[float] = 0.0  # dropout of attention's weights; slower on a GPU
    max_lm_train_samples: Positive[int | None] = None  # train only on the first this many rows
    exit_steps: Positive[int | None] = None  # save, export and stop here; the schedule is kept
    shuffle: bool = True  # shuffle the rows in each epoch; else they are read in order
    # smoke: seconds; cpu: minutes; gpu: GPT-2 small; base: the original; speedrun: the public track
    preset: Literal["smoke", "cpu", "gpu", "base", "speedrun"] = "cpu"  # type: ignore[assignment]


# fmt: off
GPT2: dict[str, Any] = FAMILIES["gpt2"].fixed | dict(
    mlp="gelu_tanh", norm_eps=1e-5, init="gpt2",
    use_mup=True, readout_zero_init=True, query_zero_init=True,
)
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(
        num_layers=2, model_dim=32, hp_tune_base_width=16, size_per_head=16, initializer_range=0.1,
        num_steps=10, row_length=64, batch_size=1024, lr_hidden=0.02, lr_embed=0.02,
        valid_tokens=4096, precision="fp32", compile=False,
    ),
    "cpu": dict(
        num_layers=2, model_dim=128, hp_tune_base_width=64, size_per_head=32,
        initializer_range=0.04, output_mult=4.0, sampled_logits=1024,
        num_steps=1500, row_length=128, batch_size=2048, valid_loss_every=500,
        lr_hidden=0.015, lr_embed=0.005, lr_scalar=0.01, muon_momentum=0.9,
        adam_beta2=0.99, warmup_fraction=0.05, cooldown_fraction=0.6,
    ),
    "gpu": dict(  # GPT-2 small, with Mu-scaling's multiplier and initial values
        num_layers=12, model_dim=768, initializer_range=0.05, output_mult=5.0,
        default_data="fineweb-edu", num_steps=4000, row_length=1024, batch_size=524_288,
        lr_hidden=0.01, lr_embed=0.002, lr_scalar=0.002, momentum_warmup_fraction=0.1,
        cooldown_fraction=0.6, valid_loss_every=250,
    ),
    "base": dict(  # Mu-scaling's defaults, and its sweep's batch and length
        num_layers=6, model_dim=768, size_per_head=128, default_data="fineweb-edu",
        embd_pdrop=0.1, resid_pdrop=0.1, attn_pdrop=0.1,
        num_steps=20_000, row_length=1024, batch_size=49_152, valid_loss_every=1000,
        optimizer="adamw", lr_hidden=1e-3, lr_embed=1e-3, lr_scalar=1e-3, adam_beta1=0.9,
        adam_beta2=0.999, max_grad_norm=1.0, warmup_fraction=0.01, cooldown_fraction=None,
    ),
    "speedrun": dict(  # modded-nanogpt's record 12, from KBERT's block: see docs/gpt-speedrun.md
        causal=True, num_layers=12, model_dim=768, size_per_head=128, global_window=1024,
        rope="whole", rope_base=10_000.0, value_residual=False, first_values=True,
        tie_head=False, logit_softcap=30.0, init="torch",
        default_data="fineweb", shuffle=False, target_loss=3.28, valid_loss_every=125,
        num_steps=1875, row_length=65_536, batch_size=524_288,
        lr_hidden=0.04, lr_embed=0.6, lr_head=0.008, lr_scalar=0.04, adam_beta1=0.9,
        warmup_fraction=0.0, cooldown_fraction=562 / 1875, momentum_warmup_fraction=500 / 1875,
    ),
}
# fmt: on
# Record 12's validation losses by step, from its one log.
PUBLISHED = {0: 10.8258, 125: 4.4503, 250: 4.0085, 375: 3.8399, 500: 3.7415, 1875: 3.2783}
GROUPS = {"train": Train, "model": ModelConfig}
ORIGINALS = mu_scaling.ORIGINAL, trainer.ORIGINAL
COMMAND = Command(__doc__, GROUPS, originals=ORIGINALS, common=pretraining.COMMON)


def preset_values(given: dict[str, Any]) -> dict[str, Any]:
    """The speedrun's settings follow the batch size, the width and the data that are given."""
    preset = PRESETS[given["preset"]]
    if given["preset"] != "speedrun":
        return KBERT | GPT2 | preset
    batch, width = (given.get(name, preset[name]) for name in ("batch_size", "model_dim"))
    share = batch / preset["batch_size"]
    values = KBERT | preset | {name: preset[name] * share ** (1 / 6) for name in LRS}
    if batch <= 8192:  # so small a batch wants little momentum, as in the masked LM's cpu preset
        values |= {"adam_beta1": 0.7, "adam_beta2": 0.99}
    values["row_length"] = min(preset["row_length"], batch // math.gcd(batch, 8))  # 8 rows a step
    values["size_per_head"] = math.gcd(width, preset["size_per_head"])
    if given.get("train_data") or share < 1:  # in order, a step might see only a few documents
        values |= {"shuffle": True, "target_loss": None}
    return values


def parse(words: Sequence[str], command: Command = COMMAND) -> dict[str, Any]:
    given = command.parse(words)
    preset = PRESETS[given.setdefault("preset", default_preset())]
    command.exit_if_help(words, preset_values(given) | given)
    pretraining.check_flags(given, preset, "size_per_head", "mlp_ratio", "config_name")
    return given


def settle(given: dict[str, Any]) -> tuple[Train, ModelConfig]:
    """The preset, overridden by the command line."""
    values, base = pretraining.merge(COMMAND, preset_values(given), given, "decoder")
    flags = build(Train, values)
    return flags, base or mu_scaling.new_config(flags, values, given)


def configure(words: Sequence[str]) -> tuple[Train, ModelConfig]:
    flags, config = settle(given := parse(words))
    pretraining.report_unused(given, config)
    return flags, config


class Objective(BaseObjective):
    """Each token predicts the next, within its document."""

    def __init__(self, flags: Train, corpus: Corpus):
        self.tokenizer, stream = corpus.tokenizer, corpus.train
        if not flags.base_model:
            self.tokenizer = DecoderTokenizer.for_new_model(corpus.tokenizer)
        if rows := flags.max_lm_train_samples:
            stream, _ = stream.split(min(len(stream), rows * flags.row_length + 1))
        kind = TextReader if flags.shuffle else OrderedReader
        reader = kind(stream, self.tokenizer, flags.row_length, flags.seed)
        super().__init__(flags, corpus, reader)  # sets `plan`: the range of rows of each step
        self.target_counts = self.reader.token_counts
        counts, end = self.target_counts[: self.tokenizer.size], self.tokenizer.separator
        self.softmax = SoftmaxSchedule(flags, self.tokenizer, counts, end, len(self.plan))
        self.published: dict[int, float] = {}  # validation losses by step, to show beside ours

    def rows(self, rows: range, done: float = 0.5) -> Rows:
        return documents_apart(self.reader.read(rows), self.tokenizer)

    def shape(self, rows: int) -> BatchShape:
        return BatchShape(rows, self.flags.row_length, (self.flags.row_length,))

    def options(self, step: int) -> StepOptions:
        flags = self.flags
        return StepOptions(
            vocab_sample=self.softmax.draw(step),
            dropout=Dropout(flags.embd_pdrop, flags.resid_pdrop, attention=flags.attn_pdrop),
        )

    def flops_by_step(self, model: Transformer) -> Callable[[int], float]:
        lengths = self.reader.document_lengths()
        by_size = {}
        for step in self.softmax.first_steps():
            options = self.options(step)
            flops = (flops_per_token(model, 1.0, length, options) for length in lengths)
            by_size[self.softmax.size(step)] = fmean(flops)
        return lambda step: by_size[self.softmax.size(step)]


def training_loss(model: Transformer, batch: Batch, options: StepOptions) -> Tensor:
    """A weighted sum, which the optimizer divides by the step's total weight. Validation scores
    the model's logits instead, so a term that is added here leaves the score alone."""
    hidden = model(batch, options, keep=batch.target_index)  # (N, width)
    return model.loss(hidden, batch, options.vocab_sample)  # cross-entropy of each next token


def compile_part(function: Any) -> Any:
    """Before training, this is called on the model's `embed`, `run_blocks` and `cross_entropy`."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def setup(objective: Objective, optimizer: Optimizer, timings: Any = None) -> BatchShape:
    """Before the clock starts: chooses precision, kernels and micro-batch size, and compiles."""
    inputs = objective.shape, objective.rows, objective.stages()
    return warm_up(optimizer, objective.flags, *inputs, training_loss, compile_part, timings)


def train_step(
    objective: Objective, optimizer: Optimizer, step: int, batches: list[Batch]
) -> Tensor:
    """Returns the sums of the loss and of the targets' weights, over all ranks."""
    options, world = objective.options(step), optimizer.world
    if any(options.dropout):
        seed_dropout(objective.flags.seed, step, world)
    total_weight = world.sum(weight_of(batches, world.device))
    total_loss = torch.zeros_like(total_weight)
    for batch in optimizer.summing_gradients(batches):
        loss = training_loss(optimizer.model, batch, options)
        loss.backward()
        total_loss += loss.detach()
    optimizer.step(step, total_weight)  # by which it divides the gradients
    return torch.stack([world.sum(total_loss), total_weight])


def train(run: Run, objective: Objective, shape: BatchShape, valid: list[Batch]) -> None:
    flags, model, optimizer, world = objective.flags, run.model, run.optimizer, run.world

    def validate() -> None:
        known = objective.published.get(run.progress.step)
        run.log_validation(evaluate(model, valid, world), **({"published": known} if known else {}))

    if run.validates_first:
        validate()
    with run.training(objective.steps(run.progress.step, shape, world)) as steps:
        for step, batches in steps:
            sums = train_step(objective, optimizer, step, batches)
            run.count_step(sums, tokens=len(objective.plan[step]) * flags.row_length)
            if run.validation_due or step + 1 == flags.exit_steps:
                with run.paused():
                    validate()


def published_losses(corpus: Corpus, flags: Train, config: ModelConfig) -> dict[int, float]:
    """For the speedrun, if the files' names show that this is the public track's data."""
    track = HUB_CORPORA["fineweb"]
    first_files = [stream.shards[0].path.name for stream in (corpus.train, corpus.valid)]
    if flags.preset != "speedrun" or first_files != [track.train.format(1), track.valid]:
        return {}
    runs = (flags, config), settle({"preset": "speedrun"})
    own, theirs = (run_identity(vars(a) | vars(b), {}) for a, b in runs)
    if changed := [f"{k} {v}" for k, v in theirs.items() if own[k] != v and k != "--seed"]:
        say(f"warning: the published losses are of other settings: {' '.join(changed)}")
    return PUBLISHED


def pretrain(flags: Train, config: ModelConfig, world: World) -> int:
    """Returns the exit status. Stopping at --exit_steps still gives a result and an export."""
    objective, optimizer = pretraining.start(flags, config, world, Objective, setup, train_step)
    flags, corpus, model = objective.flags, objective.corpus, optimizer.model
    tokenizer = objective.tokenizer
    valid_rows = validation_rows(corpus.valid, tokenizer, flags.valid_tokens, flags.row_length)

    with Run(flags, objective.digests, SingleFileStore(optimizer)) as run:
        if run.finished:
            return run.report_finished()
        objective.published = published_losses(corpus, flags, config)
        mup = f"muP at {config.width_ratio:g} times the base width of {config.hp_tune_base_width}"
        objective.announce(run, f", {mup if config.use_mup else 'no muP'}")
        shape = setup(objective, optimizer)
        valid = validation_batches(valid_rows, shape.rows * shape.row_length, world)
        evaluate(model, valid[:1], world)  # compiles it
        run.start_or_resume()
        train(run, objective, shape, valid)
        if not run.interrupted:
            loss = run.progress.val_loss or 0.0
            objective.conclude(run, digest(valid, world), perplexity=perplexity(loss))
        return run.report_stop() if run.stopping else 0


def run_tool(name: str, words: Sequence[str], world: World) -> int:
    """`check` and `sweep` take the flags of training, and their own."""
    if world.size > 1:
        raise InputError(f"run `train_mup.py {name}` without torchrun; a sweep uses every GPU")
    given = parse(words, tool_command(name, COMMAND))
    own, given, widths = split_flags(name, given, PRESETS[given["preset"]])
    flags, _ = settle(given | {"model_dim": widths[0]})
    configs = [settle(given | {"model_dim": width})[1] for width in widths]
    if name == "sweep":
        digests = load_corpus(flags, flags.tokens_needed).digests
        return mup_sweep.sweep(own, flags, given, configs, digests, Path(__file__))
    flags = replace(flags, embd_pdrop=0, resid_pdrop=0, attn_pdrop=0, sampled_logits=0)  # no noise
    objective = Objective(flags, load_corpus(flags, flags.batch_size))
    count = max(1, own.check_tokens // flags.row_length)
    batches = objective.shape(count).batches(objective.rows(range(count * (own.check_steps + 1))))
    alike = objective.tokenizer, objective.target_counts, flags.seed
    models = (new_model(config, *alike) for config in configs)
    step = partial(train_step, objective)
    return mup_check.check(own, flags, flags.output_path, models, batches, world, step)


def main(words: Sequence[str]) -> int:
    tool = words[0] if words else None
    if tool == "fit":
        return mup_fit.main(words[1:])
    settled = None if tool in TOOLS else configure(words)
    with start_world() as world:
        return pretrain(*settled, world) if settled else run_tool(words[0], words[1:], world)


if __name__ == "__main__":
    with clean_exit():
        sys.exit(main(sys.argv[1:]))
