"""Pretrain an encoder-decoder on UL2's mixture of denoisers.

python train_ul2.py                          # a CPU: minutes, on text already on the machine
torchrun --nproc_per_node=8 train_ul2.py     # GPUs, on FineWeb-Edu
python train_ul2.py --train_data 'my/*.jsonl' --num_experts 4 --aux_loss --output_dir runs/mine
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data import RowReader, seed_dropout, weight_of
from lmsprint.devices import World, start_world
from lmsprint.errors import InputError, clean_exit, say
from lmsprint.flags import BelowOne, Command, Positive, build
from lmsprint.hf.configs import KBERT, config_from
from lmsprint.originals import rot5, trainer
from lmsprint.tasks.denoisers import (
    Control,
    Mixture,
    Validation,
    parse_denoisers,
    with_control_tokens,
)
from lmsprint.tasks.flops import flops_per_pair
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.tasks.router_loss import routers_gradient
from lmsprint.text.corpus import Corpus
from lmsprint.training import pretraining
from lmsprint.training.checkpoint import SingleFileStore
from lmsprint.training.optimizer_flags import widened_under_mup
from lmsprint.training.pretraining import BaseObjective, PretrainFlags
from lmsprint.training.run import Run, default_preset
from lmsprint.training.sampled_softmax import SoftmaxSchedule
from lmsprint.training.warmup import warm_up
from model import Batch, Dropout, Extras, ModelConfig, StepOptions, Transformer
from optim import Optimizer

SAMPLED_TOKENS = 2**19  # whose examples give the batches' sizes and the targets' frequencies


@dataclass(frozen=True)
class Train(PretrainFlags, rot5.DatasetFlags):
    denoisers: tuple[str, ...] = ("rot5",)  # rot5, ul2, or a list such as R:3:0.15 S:0.5@2
    mode_prefixes: bool = False  # sources start with [NLU], [S2S] or [NLG]; on with ul2
    sentinel_tokens: int = 500  # added to the tokenizer; a row needs one for each hidden span
    dropout: BelowOne[float] = 0.0  # dropout of the embeddings, in MLPs, and of blocks' outputs
    aux_loss: bool = False  # with experts, add the routers' load-balancing loss and z-loss
    aux_loss_weight: float = 0.001  # the weight of --aux_loss
    eval_sample: Positive[int] = 500  # the most validation rows; every denoiser scores each
    load_best_model_at_end: bool = False  # export the weights that validated best, not the last

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_denoisers(self.denoisers)
        if self.row_length < 8:
            raise InputError("--row_length must be at least 8, to hold text and special tokens")


# fmt: off
ROT5 = dict(
    num_layers=12, model_dim=768, num_attention_heads=12, head_size=64, intermediate_dim=3072,
    mlp="gelu", rope="whole", rope_base=10_000.0, norm_gain=True, embedding_norm=False,
    qk_norm=False, scale_scores=False, scale_logits=True, init="t5",
    input_mix=False, value_residual=False, unet=False, logit_softcap=0.0,
)
RECIPE: dict[str, Any] = dict(  # the masked LM's block, where it differs from KBERT's
    neighbours=1, previous_token=True, copy_tokens=True, head_bias=True,
    input_mix=False, value_residual=False, unet=False, logit_softcap=0.0,
)
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(
        num_layers=2, model_dim=32, num_attention_heads=2, intermediate_dim=64, sentinel_tokens=20,
        num_steps=10, row_length=64, batch_size=1024, lr_hidden=0.02,
        eval_sample=16, precision="fp32", compile=False,
    ),
    "cpu": RECIPE | dict(  # without --train_data, it runs for only 1,200 steps
        num_layers=3, encoder_layers=1, model_dim=128, num_attention_heads=2, intermediate_dim=256,
        # Attention over a wide span is a CPU's dearest part, so only the last layer has it.
        layer_pattern="LLG", local_window=9, global_window=65, local_cross=False,
        sentinel_tokens=100, sampled_logits=2048, full_softmax_fraction=0.03, aux_loss_weight=0.02,
        num_steps=4300, row_length=128, batch_size=2048, valid_loss_every=1500,
        lr_hidden=0.013, lr_embed=0.006, lr_scalar=0.007, muon_momentum=0.85, muon_iterations=3,
        adam_beta1=0.6, adam_beta2=0.997, weight_decay=0.04,
        warmup_fraction=0.0, cooldown_fraction=0.5,
    ),
    "gpu": RECIPE | dict(
        num_layers=12, layer_pattern="LGL", default_data="fineweb-edu",
        num_steps=2000, row_length=512, batch_size=262_144, valid_loss_every=250,
        # As for the masked LM, a head with no softcap takes a lower learning rate.
        lr_hidden=0.01, lr_embed=0.003, momentum_warmup_fraction=0.1, cooldown_fraction=0.6,
    ),
    "base": dict(  # ROT5's model, and its published learning rate and batch on 8 devices
        ROT5, dropout=0.1, default_data="fineweb-edu", optimizer="adamw",
        num_steps=10_000, row_length=512, batch_size=614_400, valid_loss_every=500,
        lr_hidden=5e-4, lr_embed=5e-4, lr_scalar=5e-4, adam_beta1=0.9, adam_beta2=0.999,
        weight_decay=0.01, max_grad_norm=1.0, warmup_fraction=0.01, cooldown_fraction=None,
    ),
}
# fmt: on
GROUPS = {"train": Train, "model": ModelConfig}
ORIGINALS = rot5.ORIGINAL, trainer.ORIGINAL
COMMAND = Command(__doc__, GROUPS, originals=ORIGINALS, common=pretraining.COMMON)


def configure(words: Sequence[str]) -> tuple[Train, ModelConfig]:
    """The preset, overridden by the command line."""
    given = COMMAND.parse(words)
    preset = PRESETS[given.setdefault("preset", default_preset())]
    preset = pretraining.shortened_for_docstrings(preset, given)
    layers = given.get("num_layers", preset.get("encoder_layers", preset["num_layers"]))
    is_ul2 = [word.lower() for word in given.get("denoisers", ())] == ["ul2"]
    implied = {"encoder_layers": layers, "mode_prefixes": is_ul2} | widened_under_mup(preset, given)
    COMMAND.exit_if_help(words, KBERT | preset | implied | given)
    pretraining.check_flags(given, preset, "sentinel_tokens", "mode_prefixes")
    if given.get("encoder_layers") == 0:
        raise InputError(pretraining.NO_ENCODER)
    values, base = pretraining.merge(COMMAND, preset | implied, given, "encoder-decoder")
    config, flags = base or config_from(values | {"causal": True}), build(Train, values)
    pretraining.report_unused(given, config)
    if given.get("aux_loss") and config.num_experts == 1:
        say("warning: --aux_loss has no effect without --num_experts")
    if given.get("aux_loss_weight") and not flags.aux_loss:
        say("warning: --aux_loss_weight has no effect without --aux_loss")
    return flags, config


class Objective(BaseObjective):
    """From a step's rows to its examples, and the sizes and frequencies that follow from them."""

    def __init__(self, flags: Train, corpus: Corpus):
        self.tokenizer = corpus.tokenizer
        if not flags.base_model:
            self.tokenizer = with_control_tokens(
                corpus.tokenizer, flags.sentinel_tokens, flags.mode_prefixes
            )
        self.control = Control(self.tokenizer)
        if flags.mode_prefixes and not self.control.prefixes:
            say("the tokenizer has no mode prefixes, so none is used")
        elif self.control.prefixes and not flags.mode_prefixes:
            say("the tokenizer has mode prefixes, so they are used")
        self.mixture = Mixture(parse_denoisers(flags.denoisers), self.control, flags.row_length)
        reader = RowReader(corpus.train, self.tokenizer, flags.row_length, flags.seed)
        super().__init__(flags, corpus, reader)  # sets `plan`: the range of rows of each step
        self.sample = self.rows(range(max(4, SAMPLED_TOKENS // flags.row_length)))
        self.target_counts = np.bincount(self.sample.target, None, self.tokenizer.padded_size) + 0.5
        self.softmax = SoftmaxSchedule(
            flags, self.tokenizer, self.target_counts, self.control.start, len(self.plan)
        )

    def rows(self, rows: range, done: float = 0.5) -> Pairs:
        chosen = self.mixture.choose(self.flags.seed, rows)
        return self.mixture.corrupt(self.reader.read(rows), chosen, self.flags.seed, rows)

    def shape(self, rows: int) -> PairShape:
        # Documents of one token triple at the most, with BOS, EOS, prefixes and sentinels.
        return PairShape.fitting(self.sample, rows, 3 * self.flags.row_length, self.control.start)

    def options(self, step: int) -> StepOptions:
        flags = self.flags
        return StepOptions(
            vocab_sample=self.softmax.draw(step),
            dropout=Dropout(flags.dropout, flags.dropout, flags.dropout),
        )

    def flops_by_step(self, model: Transformer) -> Callable[[int], float]:
        """Per token of text. Examples count at their mean lengths."""
        sample, tokens = self.sample, (self.sample.rows[-1] + 1) * self.flags.row_length
        lengths = sample.source_lengths.mean(), sample.target_lengths.mean()
        return lambda i: (
            flops_per_pair(model, *lengths, self.options(i)) * len(sample.rows) / tokens
        )


def validate(run: Run, flags: Train, validation: Validation) -> None:
    scores = validation.score(run.model, final=run.progress.step == run.num_steps)
    run.log_validation(**scores)
    if flags.load_best_model_at_end:
        run.keep_if_best(-scores["val_loss"], scores)


def training_loss(
    model: Transformer, batch: Batch, options: StepOptions, aux_weight: float = 0.0
) -> Tensor:
    """A weighted sum, which the optimizer divides by the step's total weight. Validation scores
    the model's logits instead, so a term that is added here leaves the score alone."""
    router_logits: list[Tensor] = []  # stays empty in a model without experts
    hidden = model(batch, options, extras=Extras(router_logits=router_logits))  # (T, width)
    loss = model.loss(hidden, batch, options.vocab_sample)  # cross-entropy of the decoder's tokens
    if aux_weight and router_logits:
        loss = loss + aux_weight * routers_gradient(model.config, router_logits, batch)
    return loss


def compile_part(function: Any) -> Any:
    """Before training, this is called on the model's `embed`, `run_blocks` and `cross_entropy`."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def setup(objective: Objective, optimizer: Optimizer, timings: Any = None) -> PairShape:
    """Before the clock starts: chooses precision, kernels and micro-batch size, and compiles."""
    inputs = objective.shape, objective.rows, objective.stages()
    return warm_up(optimizer, objective.flags, *inputs, training_loss, compile_part, timings)


def train_step(
    objective: Objective, optimizer: Optimizer, step: int, batches: list[Batch]
) -> Tensor:
    """Returns the sums of the loss and of the targets' weights, over all ranks."""
    flags, options, world = objective.flags, objective.options(step), optimizer.world
    if any(options.dropout):
        seed_dropout(flags.seed, step, world)
    total_weight = world.sum(weight_of(batches, world.device))
    total_loss = torch.zeros_like(total_weight)
    for batch in optimizer.summing_gradients(batches):
        loss = training_loss(
            optimizer.model, batch, options, flags.aux_loss * flags.aux_loss_weight
        )
        loss.backward()
        total_loss += loss.detach()
    optimizer.step(step, total_weight)  # by which it divides the gradients
    return torch.stack([world.sum(total_loss), total_weight])


def train(run: Run, objective: Objective, shape: PairShape, validation: Validation) -> None:
    flags, optimizer, world = objective.flags, run.optimizer, run.world
    if run.validates_first:
        validate(run, flags, validation)
    with run.training(objective.steps(run.progress.step, shape, world)) as steps:
        for step, batches in steps:
            sums = train_step(objective, optimizer, step, batches)
            run.count_step(sums, tokens=len(objective.plan[step]) * flags.row_length)
            if run.validation_due:
                with run.paused():
                    validate(run, flags, validation)


def pretrain(flags: Train, config: ModelConfig, world: World) -> int:
    """Returns the exit status."""
    objective, optimizer = pretraining.start(flags, config, world, Objective, setup, train_step)
    flags, corpus, model = objective.flags, objective.corpus, optimizer.model

    with Run(flags, objective.digests, SingleFileStore(optimizer)) as run:
        if run.finished:
            return run.report_finished()
        objective.announce(run)
        shape = setup(objective, optimizer)
        rows = min(flags.eval_sample, -(-flags.valid_tokens // flags.row_length))
        validation = Validation(corpus, objective.mixture, flags.row_length, rows, shape, world)
        say(f"validation scores {validation.pairs[0].rows[-1] + 1:,} rows, drawn from all its text")
        validation.warm_up(model)
        run.start_or_resume()
        train(run, objective, shape, validation)
        if run.stopping:
            return run.report_stop()
        scores = run.restore_best() if flags.load_best_model_at_end else run.progress.metrics
        objective.conclude(run, validation.digest(), **scores)
    return 0


def main(words: Sequence[str]) -> int:
    flags, config = configure(words)
    with start_world() as world:
        return pretrain(flags, config, world)


if __name__ == "__main__":
    with clean_exit():
        sys.exit(main(sys.argv[1:]))
