"""What a decoder's tuning starts from: a tokenizer, and weights that come one tensor at a time."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lmsprint.decoder_tokenizer import DecoderTokenizer, load_decoder_tokenizer
from lmsprint.decoders.base import DecoderDataFlags
from lmsprint.decoders.stage import VOCAB_ROWS
from lmsprint.errors import InputError, say
from lmsprint.hf import loading
from lmsprint.hf.added import added_names, partly_built
from lmsprint.hf.weights import Weights
from lmsprint.text.corpus import default_tokenizer
from lmsprint.text.megatron import prefix_of, weighted_sources
from lmsprint.text.sources import find_corpus_files
from model import ModelConfig, Transformer, gpt2_values


def first_tokenizer(
    flags: DecoderDataFlags, base_model: str | None, config: ModelConfig, raw_text: bool
) -> DecoderTokenizer:
    """Before any token is added."""
    name = flags.tokenizer
    if name and name.endswith(".model"):  # SentencePiece's own format, which is not read
        beside = Path(name).expanduser().with_name("tokenizer.json")
        if base_model or beside.is_file():
            say(f"in place of {name}, reading the tokenizer.json of {base_model or beside.parent}")
            name = None if base_model else str(beside)
    given = load_decoder_tokenizer(name, flags.merge_file) if name else None
    if base_model:
        own = loading.load_own_tokenizer(base_model, config)
        own.require_same(given or own)
        assert isinstance(own, DecoderTokenizer)
        return own
    if given:
        return given
    paths = [path for _, some in weighted_sources(flags.train_data) for path in some]
    if not raw_text or any(map(prefix_of, paths)):
        raise InputError("a new model needs a --tokenizer (or --vocab_file) for this data")
    files = find_corpus_files(paths, "train", flags)
    return DecoderTokenizer.for_new_model(default_tokenizer(files, flags))


def skeleton(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)


def tensors_of(model: Transformer) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def first_weights(
    base_model: str | None,
    model: Transformer,
    wanted: dict[str, torch.Size],
    known_tokens: int,
    added: Sequence[int],
    heirs: Mapping[int, int],
    seed: int,
) -> Weights:
    """An added token's rows start as the mean of the others, so it disturbs no prediction. Each of
    `heirs` starts as a copy of another token."""
    whole, left = tensors_of(model), dict(wanted)
    if base_model:
        base = skeleton(loading.load_config(base_model))
        stored = wanted.keys() & base.state_dict()
        for name, value in loading.stream_weights(base_model, base, stored):
            by_token = name in VOCAB_ROWS or value.shape != whole[name].shape
            if by_token and added:
                mean = value[:known_tokens].mean(dim=0)
                value = torch.cat([value, mean.expand(len(whole[name]) - len(value), -1)])
                value[list(added)] = mean
            if by_token and heirs:
                value[list(heirs)] = value[list(heirs.values())]
            del left[name]
            yield name, value
    # model.py makes what is small or added. The matrices are drawn one at a time.
    small = [name for name, tensor in whole.items() if tensor.ndim < 2]
    made = tensors_of(partly_built(model.config, {*small, *added_names(model)}, seed))
    for name, shape in left.items():
        torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))  # whichever others this rank has
        if name in made:
            value = made[name]
            yield name, gpt2_values(model, name, value.shape) if value.is_meta else value
        else:  # LoRA's, which start by changing nothing
            yield name, torch.randn(shape) * shape[1] ** -0.5 * name.endswith("lora_in")
