"""The run that a command is about to resume. What it began with must stay as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError
from lmsprint.files import read_json

MISREAD_BY_0_1 = (
    "Release 0.1 began this run. If the data is as it was, that release misread it (see "
    "docs/upgrading.md): finish the run with 0.1, or start again in another --output_dir"
)

# fmt: off
MLM_PRESETS_0_1: dict[str, dict[str, Any]] = {  # those of train_mlm.py's that have changed since
    "cpu": dict(
        num_layers=1, model_dim=128, num_attention_heads=4, intermediate_dim=192, mlp="geglu",
        layer_pattern="L", local_window=5, neighbours=1, head_bias=True,
        logit_softcap=0.0, unet=False, value_residual=False,
        num_steps=4000, row_length=128, batch_size=2048, sampled_logits=1024,
        lr_hidden=0.015, lr_embed=0.007, lr_scalar=0.007, muon_momentum=0.85, muon_iterations=3,
        adam_beta1=0.7, adam_beta2=0.99, warmup_fraction=0.0, cooldown_fraction=0.4,
        mask_prob=0.4, mask_prob_end=0.4, keep_replace_prob=0.0, keep_replace_prob_end=0.0,
        valid_length=128, valid_tails=False, valid_loss_every=1000,
    ),
    "gpu": dict(
        layer_pattern="GLL", global_window=1024, window_start=128, head_bias=True,
        default_data="fineweb-edu", num_steps=2000, row_length=1024, batch_size=262_144,
        lr_hidden=0.01, momentum_warmup_fraction=0.1, cooldown_fraction=0.6,
        mask_prob=0.3, mask_prob_end=0.15, keep_replace_prob=0.015,
        valid_loss_every=250,
    ),
}
# fmt: on


def kept_run(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """A run.json, or nothing if there is none or these flags replace that run."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # opening the folder reports damage
        run = dict(read_json(path))
        if not (flags.get("overwrite_output_dir") and (run["finished"] or not run["overwrite"])):
            return run
    return {}


def resumes_0_1(flags: Mapping[str, Any]) -> bool:
    """Whether the run or the sweep in --output_dir is 0.1's, which had corpus.py at its root."""
    if not (name := flags.get("output_dir")) or not (folder := Path(name).expanduser()).is_dir():
        return False
    sweeps = [home for home in (folder, folder.parent) if (home / "sweep.json").exists()]
    runs = [folder / "run.json", *(run for home in sweeps for run in home.glob("*/run.json"))]
    return any("corpus.py" in kept_run(path, flags).get("source", ()) for path in runs)


@contextmanager
def reading_for(flags: Mapping[str, Any]) -> Iterator[bool]:
    """Gives `resumes_0_1`. To such a run, a refusal's usual advice is no help, so more is added."""
    resumes = resumes_0_1(flags)
    try:
        yield resumes
    except InputError as error:
        raise (InputError(f"{error}. {MISREAD_BY_0_1}") if resumes else error) from None
