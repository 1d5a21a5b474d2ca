"""KBERT's names for flags, and the checks of train_mlm.py's."""

from collections.abc import Collection, Mapping
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.flags import refuse_together, require_fraction, require_positive
from lmsprint.hf.configs import NOT_FLAGS
from lmsprint.training.pretraining import FOR_UL2, check_flags

EVERYWHERE = {  # in its classifier too, with two common names
    "input_bin": "train_data",
    "input_valid_bin": "valid_data",
    "tokenizer_uri": "tokenizer",
    "lr": "learning_rate",
    "max_steps": "num_steps",
}
ALIASES = EVERYWHERE | {"max_length": "global_window"}
OF_THE_CLASSIFIER = dict.fromkeys(
    ["objective", "head_dropout", "num_labels", "label_smoothing", "class_weights"],
    "it is a setting of KBERT's classifier; see finetune.py",
) | {"softcap": "it is KBERT's classifier's. Pretraining has --logit_softcap"}
REFUSED = NOT_FLAGS | FOR_UL2 | OF_THE_CLASSIFIER


def check(given: Mapping[str, Any], preset: Mapping[str, Any], spelled: Collection[str]) -> None:
    """`spelled` are the flags' names as the user wrote them."""
    check_flags(given, preset)
    refuse_together(given, "depth", "num_layers", "base_model")
    if "max_length" in spelled:
        say("--max_length is KBERT's name for --global_window; --row_length cuts the text")


def check_values(flags: Any) -> None:
    require_positive(flags, "depth", "window_start", "ramp_fraction")
    require_fraction(flags, "ramp_fraction")
    if flags.valid_length < 3:
        raise InputError("--valid_length must be at least 3, to hold a token between BOS and EOS")
    for end in ("", "_end"):
        scored = getattr(flags, f"mask_prob{end}") + 2 * getattr(flags, f"keep_replace_prob{end}")
        if not 0 < scored <= 1:
            raise InputError(
                f"--mask_prob{end} plus twice --keep_replace_prob{end} must be above 0 and at "
                f"most 1, not {scored:g}"
            )
