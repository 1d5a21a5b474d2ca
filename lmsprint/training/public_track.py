"""modded-nanogpt's track: what its record 12 published, and that recipe at other sizes."""

import math
from collections.abc import Sequence
from typing import Any

from lmsprint.errors import say
from lmsprint.flags import Values
from lmsprint.text.corpus import HUB_CORPORA, Corpus
from lmsprint.training.optimizer_flags import LRS
from lmsprint.training.run import run_identity

# Validation losses by step, from the record's one log: see docs/gpt-speedrun.md.
PUBLISHED = {0: 10.8258, 125: 4.4503, 250: 4.0085, 375: 3.8399, 500: 3.7415, 1875: 3.2783}
ROWS_A_STEP = 8
TINY_BATCH = 8192


def resized(preset: Values, given: Values) -> dict[str, Any]:
    """The preset's settings that change with the batch size, the width and the data given."""
    batch, width = (given.get(name, preset[name]) for name in ("batch_size", "model_dim"))
    share = batch / preset["batch_size"]
    values: dict[str, Any] = {name: preset[name] * share ** (1 / 6) for name in LRS}
    if batch <= TINY_BATCH:  # as the masked LM's cpu preset finds too
        values |= {"adam_beta1": 0.7, "adam_beta2": 0.99}
    values["row_length"] = min(preset["row_length"], batch // math.gcd(batch, ROWS_A_STEP))
    values["size_per_head"] = math.gcd(width, preset["size_per_head"])
    if given.get("train_data") or share < 1:  # in order, a step might see only a few documents
        values |= {"shuffle": True, "target_loss": None}
    return values


def published_losses(corpus: Corpus, ours: Sequence[Any], usual: Sequence[Any]) -> dict[int, float]:
    """The record's validation losses, if the files' names show that this is the track's data.
    `ours` and `usual` are the flags and the configuration of this run, and of the preset."""
    track = HUB_CORPORA["fineweb"]
    first_files = [stream.shards[0].path.name for stream in (corpus.train, corpus.valid)]
    if first_files != [track.train.format(1), track.valid]:
        return {}
    own, theirs = (run_identity(vars(flags) | vars(config), {}) for flags, config in (ours, usual))
    if changed := [f"{k} {v}" for k, v in theirs.items() if own[k] != v and k != "--seed"]:
        say(f"warning: the published losses are of other settings: {' '.join(changed)}")
    return PUBLISHED
