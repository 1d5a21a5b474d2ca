"""What a decoder's tuning starts from: a tokenizer, and weights that come one tensor at a time."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lmsprint.decoder_tokenizer import DecoderTokenizer, load_decoder_tokenizer
from lmsprint.decoders.base import DecoderDataFlags
from lmsprint.decoders.stage import VOCAB_ROWS
from lmsprint.errors import InputError, say
from lmsprint.hf import loading
from lmsprint.hf.weights import Weights
from lmsprint.text.corpus import default_tokenizer, find_corpus_files
from lmsprint.text.megatron import prefix_of, weighted_sources
from model import ModelConfig, Transformer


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
    return DecoderTokenizer.for_new_model(default_tokenizer(find_corpus_files(paths), flags))


def skeleton(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)


def _drawn(name: str, shape: torch.Size, model: Transformer, seed: int) -> Tensor:
    """The same on every rank, whichever other tensors it has."""
    torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if name.endswith("lora_in"):
        return torch.randn(shape) * shape[1] ** -0.5
    if name.endswith("lora_out") or name.startswith("tuned_rows") or name.endswith("bias"):
        return torch.zeros(shape)
    return torch.ones(shape) if len(shape) == 1 else model.gpt2_values(name, shape)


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
    shapes = {name: param.shape for name, param in model.named_parameters()}
    stored: Collection[str] = wanted.keys() & shapes.keys() if base_model else ()
    if base_model:
        for name, value in loading.stream_weights(
            base_model, skeleton(loading.load_config(base_model)), stored
        ):
            if name in VOCAB_ROWS and added:
                mean = value[:known_tokens].mean(dim=0)
                value = torch.cat([value, mean.expand(shapes[name][0] - len(value), -1)])
                value[list(added)] = mean
            if name in VOCAB_ROWS and heirs:
                value[list(heirs)] = value[list(heirs.values())]
            yield name, value
    for name, shape in wanted.items():
        if name not in stored:
            yield name, _drawn(name, shapes.get(name, shape), model, seed)
