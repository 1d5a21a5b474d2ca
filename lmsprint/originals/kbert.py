"""KBERT's flags, for train_mlm.py and finetune.py."""

from lmsprint.flags import Original
from lmsprint.hf.configs import NOT_FLAGS
from lmsprint.training.pretraining import FOR_UL2
from model import ModelConfig

ALIASES = {
    "input_bin": "train_data",
    "input_valid_bin": "valid_data",
    "tokenizer_uri": "tokenizer",
    "lr": "learning_rate",
    "max_steps": "num_steps",
}
CLASSIFIER_ONLY = dict.fromkeys(
    ["objective", "head_dropout", "num_labels", "label_smoothing", "class_weights"],
    "it is a setting of KBERT's classifier; see finetune.py",
) | {"softcap": "it is a setting of KBERT's classifier; pretraining has --logit_softcap"}
NOT_FOR_FINETUNING = {
    **dict.fromkeys(vars(ModelConfig()), "the architecture comes from --base_model"),
    "objective": "--task says what to learn",
    "softcap": "a classifier's logits are not capped",
}
PRETRAINING = Original(
    "KBERT", ALIASES | {"max_length": "global_window"}, NOT_FLAGS | FOR_UL2 | CLASSIFIER_ONLY
)
FINETUNING = Original("KBERT", ALIASES, NOT_FOR_FINETUNING)
