"""ROT5's flags, for train_ul2.py. It has Trainer's too."""

from dataclasses import dataclass
from typing import Any

from lmsprint.errors import say
from lmsprint.flags import Original, Values, build, refuse_together
from lmsprint.hf.configs import NOT_FLAGS
from lmsprint.text.paths import named_split

ALIASES = {
    "tokenizer_name": "tokenizer",
    "model_path": "base_model",
    "model_max_length": "row_length",
    "d_model": "model_dim",
    "d_ff": "intermediate_dim",
    "d_kv": "head_size",
    "num_heads": "num_attention_heads",
}
REFUSED = NOT_FLAGS | {"causal": "the decoder is always causal, and the encoder never"}
SPLITS = {"train_data": "train_name", "valid_data": "eval_name"}


@dataclass(frozen=True)
class DatasetFlags:
    dataset_path: str | None = None  # a save_to_disk folder of input_ids, in place of --train_data
    train_name: str = "train"  # the split of --dataset_path to train on
    eval_name: str = "eval"  # the split of --dataset_path to validate on


def translate(given: Values, values: Values) -> dict[str, Any]:
    """The splits of any --dataset_path are the data."""
    refuse_together(given, "dataset_path", *SPLITS)
    flags = vars(build(DatasetFlags, values))
    if folder := flags["dataset_path"]:
        return {data: (named_split(folder, flags[name], name),) for data, name in SPLITS.items()}
    for name in filter(given.get, SPLITS.values()):
        say(f"warning: --{name} has no effect without --dataset_path")
    return {}


ORIGINAL = Original("ROT5", ALIASES, REFUSED, translate=translate)
