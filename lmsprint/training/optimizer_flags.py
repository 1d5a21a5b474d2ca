"""The optimizer's flags on a command line: their conflicts, and defaults that follow the model."""

from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.flags import Values, refuse_together
from model import ModelConfig
from optim import OptimFlags

LRS = "lr_hidden", "lr_embed", "lr_head", "lr_scalar"  # the flags of the four learning rates
FOR_TUNING: dict[str, Any] = dict(
    optimizer="adamw", adam_beta1=0.9, adam_beta2=0.98, max_grad_norm=1.0, warmup_fraction=0.1
)


def check(given: Values, preset: Values) -> None:
    refuse_together(given, "warmup_steps", "warmup_fraction")
    refuse_together(given, "cooldown_steps", "cooldown_fraction")
    refuse_together(given, "muon_momentum_warmup_steps", "momentum_warmup_fraction")
    refuse_together(given, "learning_rate", *LRS)
    usual = preset.get("optimizer", OptimFlags.optimizer)
    chosen = given.get("optimizer", usual)
    if lr := given.get("learning_rate"):
        if given.get("optimizer") == "muon":
            raise InputError(
                "--learning_rate means AdamW; for Muon's learning rate, give --lr_hidden"
            )
        say(f"--learning_rate means AdamW at {lr} throughout, with no Muon")
    elif chosen != usual and not given.keys() & {"lr_hidden", "learning_rates"}:
        say(
            f"warning: the default --lr_hidden suits {usual}; give a learning rate for {chosen} too"
        )
    for name in given if lr or chosen == "adamw" else ():
        if "muon_" in name or name == "momentum_warmup_fraction":
            say(f"warning: --{name} has no effect under AdamW")


def widened_under_mup(preset: Values, given: Values) -> dict[str, int]:
    """muP's rules hold only if the number of heads and the MLP's width grow with the model."""
    usual = vars(ModelConfig()) | dict(preset)
    ratio = given.get("model_dim", 0) / usual["model_dim"] if given.get("use_mup") else 0
    names = {"num_attention_heads", "intermediate_dim"} - given.keys() if ratio else ()
    return {name: max(1, round(usual[name] * ratio)) for name in names}


def finetuning_lr(config: ModelConfig) -> float:
    """AdamW's learning rate: 5e-5 at ModernBERT-base's size, and more for a smaller model."""
    return float(f"{5e-5 * (22 * 768 / (config.num_layers * config.model_dim)) ** 0.5:.2g}")


def for_trained_weights(config: ModelConfig, given: Values) -> dict[str, Any]:
    """A preset's learning rates, sampled softmax and window ramp would wreck a trained model."""
    lrs = dict.fromkeys(["lr_hidden", "lr_embed", "lr_scalar"], finetuning_lr(config))
    settings = FOR_TUNING | lrs | dict(sampled_logits=0, lr_head=None, window_start=None)
    settings |= given
    if not given.get("learning_rate"):
        chosen = " ".join(f"--{name} {settings[name]}" for name in ("optimizer", *lrs))
        say(f"going on from trained weights with {chosen}")
    return settings
