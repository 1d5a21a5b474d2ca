"""KBERT's names for flags, and how those of train_mlm.py bear on one another."""

from collections.abc import Collection, Mapping
from typing import Any

from lmsprint.errors import say
from lmsprint.flags import refuse_together
from lmsprint.old_runs import resumes_0_1
from lmsprint.training.optimizer_flags import widened_under_mup
from lmsprint.training.pretraining import FOR_UL2, check_flags, scaled_to_depth
from model import NOT_FLAGS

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


def implied(preset: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that follow from those that were given, such as a width from --depth."""
    depth = given.get("depth")
    values = scaled_to_depth(preset, depth, given.get("use_mup", False)) if depth else {}
    values |= widened_under_mup(preset | values, given)
    for name in {"mask_prob", "keep_replace_prob"} & set(given):  # a constant rate stays constant
        if preset.get(name, -1) == preset.get(f"{name}_end"):
            values[f"{name}_end"] = given[name]
    return values | ({"ramp_fraction": 1.0} if resumes_0_1(given) else {})


def check(given: Mapping[str, Any], preset: Mapping[str, Any], spelled: Collection[str]) -> None:
    """`spelled` are the flags' names as the user wrote them."""
    check_flags(given, preset)
    refuse_together(given, "depth", "num_layers", "base_model")
    if "max_length" in spelled:
        say("--max_length is KBERT's name for --global_window; --row_length cuts the text")
