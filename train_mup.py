"""Pretrain a GPT under muP, tune it while it is small, and predict a large one's loss.

python train_mup.py                          # a CPU: minutes, on text already on the machine
torchrun --nproc_per_node=8 train_mup.py     # GPUs, on FineWeb-Edu
python train_mup.py check                    # is the parametrisation right?
python train_mup.py sweep --output_dir runs/sweep  # which learning rate is best?
python train_mup.py fit runs/sweep --at 1e8  # what would a larger model score?
"""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import hf
import mup_check
import mup_fit
import mup_sweep
from architecture import NOT_FLAGS, ModelConfig
from checkpoint import checksum
from corpus import Corpus, DataFlags, load_corpus
from data import BatchShape, Rows, Shortlists, StepFlags, load, plan_steps, seed_dropout, share
from decoder_tokenizer import DecoderTokenizer
from errors import InputError, clean_exit, say
from families import FAMILIES
from flags import Command, build, refuse_together, require_positive
from folder import refuse_foreign
from layers import Dropout
from model import Batch, StepOptions, Transformer
from mu_scaling_flags import MuScalingFlags, from_mu_scaling
from next_token import TextReader, documents_apart, first_rows
from optim import OptimFlags, Optimizer, for_trained_weights, refuse_optimizer_conflicts
from run import Run, RunFlags
from runtime import World, start_world
from trainer_flags import (
    TRAINER_ALIASES,
    IdleTrainerFlags,
    TrainerFlags,
    from_trainer,
    without_trainers_blanks,
)
from validation import evaluate, validation_batches
from warmup import warm_up


@dataclass(frozen=True)
class Train(OptimFlags, StepFlags, DataFlags, RunFlags):
    size_per_head: int = 64  # heads keep their size, so a wider model has more of them
    mlp_ratio: float = 4.0  # the MLP's width, in model widths
    embd_pdrop: float = 0.0  # dropout of the embeddings
    resid_pdrop: float = 0.0  # of what attention and MLP add
    attn_pdrop: float = 0.0  # of attention's weights; on a GPU it needs a slower path
    sampled_logits: int = 0  # train against a sample of this many tokens; 0 is the whole vocabulary
    max_lm_train_samples: int | None = None  # train on the first this many rows only

    def __post_init__(self) -> None:
        for flags in Train.__bases__:
            flags.__post_init__(self)  # type: ignore[attr-defined]
        require_positive(self, "size_per_head", "mlp_ratio", "valid_tokens", "max_lm_train_samples")
        if max(self.embd_pdrop, self.resid_pdrop, self.attn_pdrop) >= 1 or self.sampled_logits == 1:
            raise InputError("dropout rates must be less than 1, and --sampled_logits not 1")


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
}
# fmt: on

COMMAND = Command(
    __doc__,
    groups={
        "train": Train,
        "model": ModelConfig,
        "trainer": TrainerFlags,
        "idle": IdleTrainerFlags,
        "mu": MuScalingFlags,
    },
    aliases={  # Mu-scaling's names
        "hp_tune_actual_width": "model_dim",
        "head_size": "size_per_head",
        "dropout": "unified_dropout",
        "attention_dropout": "attn_pdrop",
        "final_lm_dir": "train_data",
        "final_tokenize_dir": "tokenizer",
        **TRAINER_ALIASES,
    },
    refused={
        **NOT_FLAGS,
        "num_attention_heads": "--size_per_head sets it",
        "head_size": "--size_per_head is its name here",
        "intermediate_dim": "--mlp_ratio sets it, so that it follows the width",
        **dict.fromkeys(
            ["causal", "encoder_layers", "encoder_pattern", "num_experts", "topk_experts"],
            "it is for an encoder-decoder; see train_ul2.py",
        ),
        "neighbours": "a decoder cannot see its neighbours on both sides",
    },
)
TOOLS: dict[str, type] = {"check": mup_check.Check, "sweep": mup_sweep.Sweep}


def parse(words: Sequence[str], command: Command = COMMAND) -> dict[str, Any]:
    given = without_trainers_blanks(command, [w for w in words if w not in ("--help", "-h")])
    given.setdefault("preset", "gpu" if torch.cuda.is_available() else "cpu")
    command.exit_if_help(words, GPT2 | PRESETS[given["preset"]] | given)
    refuse_optimizer_conflicts(given)
    return given


def settle(given: dict[str, Any]) -> tuple[Train, ModelConfig]:
    """The preset, overridden by what the user gave."""
    refuse_together(given, "num_steps", "epochs")
    refuse_together(given, "train_bpe", "tokenizer", "base_model")
    shape = [field.name for field in dataclasses.fields(ModelConfig)]
    refuse_together(given, "base_model", *shape, "size_per_head", "mlp_ratio", "config_name")
    values = GPT2 | PRESETS[given["preset"]] | from_mu_scaling(given) | given
    if given.get("base_model"):
        config = hf.load_config(given["base_model"])
        if not config.is_decoder:
            raise InputError(f"this recipe needs a decoder, which {given['base_model']} is not")
        values |= for_trained_weights(config, given)
        return build(Train, values | from_trainer(given, values)), config
    flags = build(Train, values | from_trainer(given, values))
    heads, rest = divmod(values["model_dim"], flags.size_per_head)
    if rest:
        raise InputError(
            f"the width {values['model_dim']} is no multiple of --size_per_head "
            f"{flags.size_per_head}"
        )
    if flags.size_per_head % 4:
        raise InputError(f"--size_per_head must be a multiple of 4, not {flags.size_per_head}")
    if values["rope"] == "none":
        values.setdefault("learned_positions", flags.row_length)
    elif values.get("tie_head", True):  # else every input would be zero
        values["readout_zero_init"] = given.get("readout_zero_init", False)
    inner = round(flags.mlp_ratio * values["model_dim"])
    return flags, build(
        ModelConfig, values | {"num_attention_heads": heads, "intermediate_dim": inner}
    )


def configure(words: Sequence[str]) -> tuple[Train, ModelConfig]:
    return settle(parse(words))


class Objective:
    """Each token predicts the next, within its document."""

    def __init__(self, flags: Train, corpus: Corpus):
        self.flags, self.corpus, self.tokenizer, stream = (
            flags,
            corpus,
            corpus.tokenizer,
            corpus.train,
        )
        if flags.max_lm_train_samples:
            stream, _ = stream.split(
                min(len(stream), flags.max_lm_train_samples * flags.row_length + 1)
            )
        self.reader = TextReader(stream, self.tokenizer, flags.row_length, flags.seed)

    def rows(self, rows: range) -> Rows:
        return documents_apart(self.reader.read(rows), self.tokenizer)

    def validation_rows(self) -> Rows:
        flags, valid = self.flags, self.corpus.valid
        rows = first_rows(
            valid,
            flags.valid_tokens,
            flags.row_length,
            lambda x: documents_apart(x, self.tokenizer),
        )
        if not rows.weights.any():
            raise InputError(
                f"{valid.shards[0].path} has no text to validate on; give --valid_data"
            )
        return rows

    def shape(self, rows: int) -> BatchShape:
        return BatchShape(rows, self.flags.row_length, (self.flags.row_length,))

    @cached_property
    def _shortlists(self) -> Shortlists:
        counts, end = self.reader.token_counts[: self.tokenizer.size], self.tokenizer.separator
        return Shortlists(counts, end, self.flags.sampled_logits, self.flags.seed)

    def options(self, step: int) -> StepOptions:
        flags = self.flags
        sampled = 0 < flags.sampled_logits < len(self.tokenizer.ordinary_ids)
        return StepOptions(
            shortlist=self._shortlists.draw(step) if sampled else None,
            dropout=Dropout(flags.embd_pdrop, flags.resid_pdrop, attention=flags.attn_pdrop),
        )

    def flops_per_token(self, model: Transformer) -> float:
        length = min(self.flags.row_length, self.reader.document_length())
        return model.flops_per_token(1.0, length, self.options(0))


def load_text(flags: Train, tokenizer: Any = None) -> Corpus:
    corpus = load_corpus(
        flags, None if flags.epochs else flags.num_steps * flags.batch_size, tokenizer
    )
    return replace(corpus, tokenizer=tokenizer or DecoderTokenizer.for_new_model(corpus.tokenizer))


def new_model(config: ModelConfig, objective: Objective) -> Transformer:
    torch.manual_seed(objective.flags.seed)  # on the CPU, so that all ranks and devices start alike
    return Transformer(replace(config, vocab_size=objective.tokenizer.padded_size))


def training_steps(
    objective: Objective, plan: list[range], first: int, shape: BatchShape, world: World
) -> Iterator[tuple[int, list[Batch], StepOptions]]:
    """From step `first` on: its number, this rank's micro-batches, and how to run the model."""
    rows = (objective.rows(share(rows, world)) for rows in plan[first:])
    for step, batches in enumerate(load(rows, shape, world.device), first):
        yield step, batches, objective.options(step)


def train(
    run: Run,
    flags: Train,
    steps: Iterable[tuple[int, list[Batch], StepOptions]],
    valid: list[Batch],
    step_tokens: list[int],
) -> None:
    model, optimizer, world = run.model, run.optimizer, run.world
    if run.progress.step == 0 and run.validation_due:
        run.log_validation(evaluate(model, valid, world))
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
            if run.validation_due or step + 1 == flags.exit_steps:
                with run.paused():
                    run.log_validation(evaluate(model, valid, world))
            run.save_if_due()
            if run.stopping:
                break


def pretrain(flags: Train, config: ModelConfig, world: World) -> int:
    """Returns the exit status. Stopping at --exit_steps still gives a result and an export."""
    refuse_foreign(flags.output_path, flags.overwrite_output_dir, flags.base_model)
    base, tokenizer = hf.load_model(flags.base_model) if flags.base_model else (None, None)
    corpus = load_text(flags, tokenizer)
    objective = Objective(flags, corpus)
    valid_rows, plan = (
        objective.validation_rows(),
        plan_steps(flags, objective.reader.rows_per_epoch),
    )
    digests = corpus.digests | {"base model": checksum(base.state_dict()) if base else "none"}
    model = (base or new_model(config, objective)).to(world.device)
    optimizer = Optimizer(model, flags, len(plan), world)

    with Run(flags, vars(flags) | vars(model.config), digests, model, optimizer, world) as run:
        if run.finished:
            run.report_finished()
            return 0
        epochs = [rows.stop / objective.reader.rows_per_epoch for rows in [range(0), *plan]]
        say(corpus.description)
        scaled = (
            f"muP at {config.width_ratio:g} times the base width of {config.hp_tune_base_width}"
            if config.use_mup
            else "no muP"
        )
        run.announce(f"{epochs[-1]:.1%} of the corpus, {scaled}")
        shape = warm_up(optimizer, flags, flags, objective.shape, objective.options(0))
        valid = validation_batches(valid_rows, shape.rows * shape.row_length, world)
        evaluate(model, valid[:1], world)  # compiles it
        run.resume()
        steps = training_steps(objective, plan, run.progress.step, shape, world)
        train(run, flags, steps, valid, [len(rows) * flags.row_length for rows in plan])
        if run.folder and not run.interrupted:
            perplexity = math.exp(min(700.0, run.progress.val_loss or 0.0))
            flops = objective.flops_per_token(model)
            result = run.write_result(
                flops, epochs=epochs[run.progress.step], perplexity=perplexity
            )
            run.export(corpus.tokenizer, result)
            print(json.dumps(result))
        return run.report_stop() if run.stopping else 0


def run_tool(name: str, words: Sequence[str], world: World) -> int:
    """`check` and `sweep` take the flags of training, and their own."""
    if world.size > 1:
        raise InputError(f"run `train_mup.py {name}` without torchrun; a sweep uses every GPU")
    module: Any = mup_check if name == "check" else mup_sweep
    command = replace(COMMAND, about=module.__doc__, groups={name: TOOLS[name], **COMMAND.groups})
    given = parse(words, command)
    own: Any = build(TOOLS[name], given)
    given = {flag: value for flag, value in given.items() if flag not in vars(own)}
    for flag in sorted(given.keys() & module.REFUSED.keys()):
        raise InputError(f"--{flag} has no meaning in `{name}`: {module.REFUSED[flag]}")
    if given.pop("model_dim", None):
        say(f"`{name}` makes models of its --widths, and not of the one width that was given")
    if name == "check" and "config_name" not in given:
        given.setdefault("num_layers", 2)  # depth shows nothing more, and wide layers are large
    base = (PRESETS[given["preset"]] | given).get(
        "hp_tune_base_width", ModelConfig.hp_tune_base_width
    )
    widths = own.widths or [base * 2**i for i in range(module.DEFAULT_WIDTHS)]
    flags, *_ = settle(given | {"model_dim": widths[0]})
    configs = [settle(given | {"model_dim": width})[1] for width in sorted(set(widths))]
    if name == "sweep":
        digests = load_text(flags).digests
        return mup_sweep.sweep(own, flags, given, configs, digests, Path(__file__))
    objective = Objective(flags, load_text(replace(flags, num_steps=1)))
    count = max(1, own.check_tokens // flags.row_length)
    batches = objective.shape(count).batches(objective.rows(range(count * (own.check_steps + 1))))
    models = (new_model(config, objective) for config in configs)
    return mup_check.check(own, flags, flags.output_path, models, batches, world)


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
