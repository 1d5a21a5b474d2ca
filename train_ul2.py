"""Pretrain an encoder-decoder on UL2's mixture of denoisers.

python train_ul2.py                          # a CPU: minutes, on text already on the machine
torchrun --nproc_per_node=8 train_ul2.py     # GPUs, on FineWeb-Edu
python train_ul2.py --train_data 'my/*.jsonl' --num_experts 4 --aux_loss --output_dir runs/mine
"""

import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hf
from architecture import NOT_FLAGS, ModelConfig
from checkpoint import checksum
from corpus import Corpus, DataFlags, load_corpus
from data import RowReader, Shortlists, StepFlags, load, plan_steps, seed_dropout, share
from denoisers import Control, Mixture, parse_denoisers, with_control_tokens
from errors import InputError, clean_exit, say
from flags import Command, build, refuse_together, require_positive
from folder import refuse_foreign
from layers import Dropout
from model import Batch, StepOptions, Transformer
from optim import (
    OptimFlags,
    Optimizer,
    for_trained_weights,
    refuse_optimizer_conflicts,
    widened_under_mup,
)
from pairs import Pairs, PairShape
from run import Run, RunFlags
from runtime import World, start_world
from saved_datasets import saved_splits
from trainer_flags import (
    TRAINER_ALIASES,
    IdleTrainerFlags,
    TrainerFlags,
    from_trainer,
    without_trainers_blanks,
)
from validation_ul2 import Validation
from warmup import warm_up

SAMPLED_TOKENS = 2**19  # whose examples give the batches' sizes and the targets' frequencies


@dataclass(frozen=True)
class Train(OptimFlags, StepFlags, DataFlags, RunFlags):
    denoisers: tuple[str, ...] = ("rot5",)  # rot5, ul2, or a list such as R:3:0.15 S:0.5@2
    mode_prefixes: bool = False  # sources start with [NLU], [S2S] or [NLG]; on with ul2
    sentinel_tokens: int = 500  # added to the tokenizer; a row needs one for each hidden span
    dropout: float = 0.0  # of the embeddings, in the MLPs, and of each block's outputs
    aux_loss: bool = False  # add the routers' balance and z losses
    aux_loss_weight: float = 0.001  # of their sum
    sampled_logits: int = 0  # train against a sample of this many tokens; 0 is the whole vocabulary
    eval_sample: int = 500  # rows of validation text at most, each scored under every denoiser
    load_best_model_at_end: bool = False  # export the weights that validated best, not the last
    dataset_path: str | None = None  # a save_to_disk folder of input_ids, in place of --train_data
    train_name: str = "train"  # its split for training
    eval_name: str = "eval"  # and for validation

    def __post_init__(self) -> None:
        for flags in Train.__bases__:
            flags.__post_init__(self)  # type: ignore[attr-defined]
        require_positive(self, "eval_sample", "valid_tokens")
        parse_denoisers(self.denoisers)
        if self.dropout >= 1 or self.sampled_logits == 1 or self.row_length < 8:
            raise InputError(
                "--dropout must be under 1, --sampled_logits not 1, and --row_length at least 8"
            )


# fmt: off
ROT5 = dict(
    num_layers=12, model_dim=768, num_attention_heads=12, head_size=64, intermediate_dim=3072,
    mlp="gelu", rope="whole", rope_base=10_000.0, norm_gain=True, embedding_norm=False,
    qk_norm=False, scale_scores=False, scale_logits=True, init="t5",
    input_mix=False, value_residual=False, unet=False, logit_softcap=0.0,
)
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(
        num_layers=2, model_dim=32, num_attention_heads=2, intermediate_dim=64, sentinel_tokens=20,
        num_steps=10, row_length=64, batch_size=1024, lr_hidden=0.02,
        eval_sample=16, precision="fp32", compile=False,
    ),
    "cpu": dict(
        num_layers=2, encoder_layers=1, model_dim=128, num_attention_heads=4, intermediate_dim=192,
        mlp="geglu", neighbours=1, head_bias=True, logit_softcap=0.0, unet=False,
        value_residual=False, sentinel_tokens=100, sampled_logits=1024, aux_loss_weight=0.02,
        num_steps=2000, row_length=128, batch_size=2048, valid_loss_every=500,
        lr_hidden=0.015, lr_embed=0.007, lr_scalar=0.007, muon_momentum=0.85, muon_iterations=3,
        adam_beta1=0.7, adam_beta2=0.99, warmup_fraction=0.0, cooldown_fraction=0.4,
    ),
    "gpu": dict(
        num_layers=12, head_bias=True, default_data="fineweb-edu",
        num_steps=2000, row_length=512, batch_size=262_144, valid_loss_every=250,
        lr_hidden=0.01, momentum_warmup_fraction=0.1, cooldown_fraction=0.6,
    ),
    "base": dict(  # ROT5's model, and its published rates and batch on 8 devices
        ROT5, dropout=0.1, default_data="fineweb-edu", optimizer="adamw",
        num_steps=10_000, row_length=512, batch_size=614_400, valid_loss_every=500,
        lr_hidden=5e-4, lr_embed=5e-4, lr_scalar=5e-4, adam_beta1=0.9, adam_beta2=0.999,
        weight_decay=0.01, max_grad_norm=1.0, warmup_fraction=0.01, cooldown_fraction=None,
    ),
}
# fmt: on

COMMAND = Command(
    __doc__,
    groups={
        "train": Train,
        "model": ModelConfig,
        "trainer": TrainerFlags,
        "idle": IdleTrainerFlags,
    },
    aliases={  # ROT5's names
        "tokenizer_name": "tokenizer",
        "model_path": "base_model",
        "model_max_length": "row_length",
        "d_model": "model_dim",
        "d_ff": "intermediate_dim",
        "d_kv": "head_size",
        "num_heads": "num_attention_heads",
        **TRAINER_ALIASES,
    },
    refused={
        **NOT_FLAGS,
        "causal": "the decoder always is, and the encoder never",
    },
)


def dataset_splits(flags: Train) -> dict[str, tuple[str]]:
    splits = {
        path.name: str(path) for path in saved_splits(Path(flags.dataset_path or "").expanduser())
    }
    for flag in ("train_name", "eval_name"):
        if (name := getattr(flags, flag)) not in splits:
            raise InputError(
                f"--dataset_path {flags.dataset_path} has no split {name!r}; its splits are "
                f"{', '.join(splits) or 'none'}. Name one with --{flag}, or use --train_data"
            )
    return {"train_data": (splits[flags.train_name],), "valid_data": (splits[flags.eval_name],)}


def configure(words: Sequence[str]) -> tuple[Train, ModelConfig]:
    """The preset, overridden by what the user gave."""
    given = without_trainers_blanks(
        COMMAND, [word for word in words if word not in ("--help", "-h")]
    )
    preset = given.get("preset", "gpu" if torch.cuda.is_available() else "cpu")
    papers = [word.lower() for word in given.get("denoisers", ())] == ["ul2"]
    values = (
        PRESETS[preset]
        | {"mode_prefixes": papers}
        | widened_under_mup(PRESETS[preset], given)
        | given
    )
    if "encoder_layers" not in given and ("num_layers" in given or "encoder_layers" not in values):
        values["encoder_layers"] = values["num_layers"]
    COMMAND.exit_if_help(words, values)
    refuse_together(given, "num_steps", "epochs")
    refuse_together(given, "train_bpe", "tokenizer", "base_model")
    refuse_together(given, "dataset_path", "train_data", "valid_data")
    fixed = [field.name for field in dataclasses.fields(ModelConfig)]
    refuse_together(given, "base_model", *fixed, "sentinel_tokens", "mode_prefixes")
    refuse_optimizer_conflicts(given)
    config = build(ModelConfig, values | {"causal": True})
    if given.get("base_model"):
        config = hf.load_config(given["base_model"])
        values |= for_trained_weights(config, given)
    if not config.encoder_layers:
        raise InputError(
            "this recipe needs an encoder-decoder; check --base_model and --encoder_layers"
        )
    flags = build(Train, values | from_trainer(given, values) | {"preset": preset})
    needs = {
        "aux_loss": ("--num_experts", config.num_experts > 1),
        "aux_loss_weight": ("--aux_loss", flags.aux_loss),
        **dict.fromkeys(["train_name", "eval_name"], ("--dataset_path", flags.dataset_path)),
    }
    for name, (other, present) in needs.items():
        if given.get(name) and not present:
            say(f"warning: --{name} has no effect without {other}")
    return dataclasses.replace(flags, **dataset_splits(flags) if flags.dataset_path else {}), config  # type: ignore[arg-type]


class Objective:
    """From a step's rows to its examples, and the sizes and frequencies that follow from them."""

    def __init__(self, flags: Train, corpus: Corpus):
        self.flags, self.corpus, self.tokenizer = flags, corpus, corpus.tokenizer
        if not flags.base_model:
            self.tokenizer = with_control_tokens(
                corpus.tokenizer, flags.sentinel_tokens, flags.mode_prefixes
            )
        self.control = Control(self.tokenizer)
        if flags.mode_prefixes != bool(self.control.prefixes):
            which = (
                "has mode prefixes, so they are"
                if self.control.prefixes
                else "has no mode prefixes, so none is"
            )
            say(f"the tokenizer {which} used")
        self.mixture = Mixture(parse_denoisers(flags.denoisers), self.control, flags.row_length)
        self.reader = RowReader(corpus.train, self.tokenizer, flags.row_length, flags.seed)
        self.sample = self.pairs(range(max(4, SAMPLED_TOKENS // flags.row_length)))
        self.target_counts = (
            np.bincount(self.sample.target, minlength=self.tokenizer.padded_size) + 0.5
        )

    def pairs(self, rows: range) -> Pairs:
        chosen = self.mixture.choose(self.flags.seed, rows)
        return self.mixture.corrupt(self.reader.read(rows), chosen, self.flags.seed, rows)

    def shape(self, rows: int) -> PairShape:
        # Documents of one token triple at the most, with their marks, prefixes and sentinels.
        return PairShape.fitting(self.sample, rows, 3 * self.flags.row_length, self.control.start)

    @cached_property
    def _shortlists(self) -> Shortlists:
        return Shortlists(
            self.target_counts, self.control.start, self.flags.sampled_logits, self.flags.seed
        )

    def options(self, step: int) -> StepOptions:
        flags = self.flags
        sampled = 0 < flags.sampled_logits < len(self.tokenizer.ordinary_ids)
        return StepOptions(
            shortlist=self._shortlists.draw(step) if sampled else None,
            dropout=Dropout(flags.dropout, flags.dropout, flags.dropout),
            aux_loss=flags.aux_loss * flags.aux_loss_weight,
        )

    def flops_per_token(self, model: Transformer) -> float:
        """Of text, with examples taken to be of their mean lengths."""
        sample, tokens = self.sample, (self.sample.rows[-1] + 1) * self.flags.row_length
        lengths = sample.source_lengths.mean(), sample.target_lengths.mean()
        return float(model.flops_per_pair(*lengths, self.options(0)) * len(sample.rows) / tokens)


def new_model(config: ModelConfig, objective: Objective) -> Transformer:
    torch.manual_seed(objective.flags.seed)  # on the CPU, so that all ranks and devices start alike
    model = Transformer(dataclasses.replace(config, vocab_size=objective.tokenizer.padded_size))
    if model.head_bias is not None:
        log_counts = torch.from_numpy(np.log(objective.target_counts))
        model.head_bias.data.copy_(log_counts - log_counts.mean())
    return model


def training_steps(
    objective: Objective, plan: list[range], first: int, shape: PairShape, world: World
) -> Iterator[tuple[int, list[Batch], StepOptions]]:
    """From step `first` on: its number, this rank's micro-batches, and how to run the model."""
    pairs = (objective.pairs(share(rows, world)) for rows in plan[first:])
    for step, batches in enumerate(load(pairs, shape, world.device), first):
        yield step, batches, objective.options(step)


def validate(run: Run, flags: Train, validation: Validation) -> None:
    scores = validation.score(run.model, final=run.progress.step == run.num_steps)
    run.log_validation(**scores)
    if flags.load_best_model_at_end:
        run.keep_if_best(-scores["val_loss"], scores)


def train(
    run: Run,
    flags: Train,
    steps: Iterable[tuple[int, list[Batch], StepOptions]],
    validation: Validation,
    step_tokens: list[int],
) -> None:
    model, optimizer, world = run.model, run.optimizer, run.world
    if run.progress.step == 0 and run.validation_due:
        validate(run, flags, validation)
    with run.training():
        for step, batches, options in steps:
            seed_dropout(flags.seed, step, world)
            sums = torch.zeros(2, device=world.device)
            for batch in batches:
                loss = model(batch, options)  # a weighted sum, which the optimizer divides
                loss.backward()
                sums += torch.stack([loss.detach(), batch.target_weight.sum()])
            total_weight = run.sum_step(sums, step_tokens[step])
            optimizer.step(step, total_weight)
            if run.validation_due:
                with run.paused():
                    validate(run, flags, validation)
            run.save_if_due()
            if run.stopping:
                break


def pretrain(flags: Train, config: ModelConfig, world: World) -> int:
    """Returns the exit status."""
    refuse_foreign(flags.output_path, flags.overwrite_output_dir, flags.base_model)
    base, tokenizer = hf.load_model(flags.base_model) if flags.base_model else (None, None)
    corpus = load_corpus(
        flags, None if flags.epochs else flags.num_steps * flags.batch_size, tokenizer
    )
    objective = Objective(flags, corpus)
    plan = plan_steps(flags, objective.reader.rows_per_epoch)
    digests = corpus.digests | {"base model": checksum(base.state_dict()) if base else "none"}
    model = (base or new_model(config, objective)).to(world.device)
    model.task = None
    optimizer = Optimizer(model, flags, len(plan), world)
    settings = vars(flags) | vars(model.config) | {"dataset_path": None}  # data counts by digest

    with Run(flags, settings, digests, model, optimizer, world) as run:
        if run.finished:
            run.report_finished()
            return 0
        epochs = plan[-1].stop / objective.reader.rows_per_epoch if plan else 0.0
        say(corpus.description)
        run.announce(f"{epochs:.1%} of the corpus")
        shape = warm_up(optimizer, flags, flags, objective.shape, objective.options(0))
        rows = min(flags.eval_sample, -(-flags.valid_tokens // flags.row_length))
        validation = Validation(corpus, objective.mixture, flags.row_length, rows, shape, world)
        say(f"validation scores {validation.pairs[0].rows[-1] + 1:,} rows, drawn from all its text")
        validation.warm_up(model)
        run.resume()
        steps = training_steps(objective, plan, run.progress.step, shape, world)
        train(run, flags, steps, validation, [len(rows) * flags.row_length for rows in plan])
        if run.stopping:
            return run.report_stop()
        if run.folder:
            scores = run.restore_best() if flags.load_best_model_at_end else run.progress.metrics
            result = run.write_result(objective.flops_per_token(model), epochs=epochs, **scores)
            run.export(objective.tokenizer, result)
            print(json.dumps(result))
    return 0


def main(words: Sequence[str]) -> int:
    flags, config = configure(words)
    with start_world() as world:
        return pretrain(flags, config, world)


if __name__ == "__main__":
    with clean_exit():
        sys.exit(main(sys.argv[1:]))
