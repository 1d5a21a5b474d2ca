"""Weights in safetensors files and under a family's names, one tensor at a time, so that no
process needs room for a whole model."""

import zlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lmsprint.errors import InputError
from lmsprint.files import read_json, save_tensors, write_json
from lmsprint.hf.configs import INDEX, ONE_FILE
from lmsprint.hub import model_file, required_file
from model import Transformer

SHARD_BYTES = 4 * 10**9
WRAPPED = "model."  # the wrapper's name for the Transformer
TWO_NORMS = {"input_layernorm": "ln_attn", "post_attention_layernorm": "ln_mlp"}  # Falcon's
ALSO_SPELLED = [  # in the first BERTs, and where transformers gave one of our models a new head
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
    *((f"{WRAPPED}head.weight", f"{head}.weight") for head in ("classifier", "qa_outputs")),
    *((f"{WRAPPED}head_bias", f"{head}.bias") for head in ("classifier", "qa_outputs")),
]

Weights = Iterator[tuple[str, Tensor]]


class WeightFiles(UserDict[str, Any]):
    """Holds each tensor's file, and reads the tensor when it is asked for."""

    def __init__(self, name: str):
        index = None if model_file(name, ONE_FILE) else model_file(name, INDEX)
        files = [ONE_FILE]
        if index:
            try:
                files = sorted(set(read_json(index)["weight_map"].values()))
                beside = all(Path(file).name == file != ".." for file in files)
            except (ValueError, KeyError, TypeError, AttributeError):
                beside = False
            if not (files and beside):
                raise InputError(f"{index} does not list files in its own folder; fetch it again")
        self.paths = [required_file(name, file) for file in files]
        super().__init__()
        for path in self.paths:
            try:
                with safe_open(path, "pt") as file:
                    self.data |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}); fetch or export it again") from None

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self.data[key], "pt") as file:
            return file.get_tensor(key)

    @property
    def digest(self) -> str:
        """A CRC of evenly spaced samples, as every rank computes it and the files may be huge."""
        crc = 0
        for path in self.paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(2**16, size // 64)):
                    file.seek(start)
                    crc = zlib.crc32(file.read(2**16), crc)
        return f"{crc:08x}"


def save_weights(folder: Path, weights: Weights, shapes: Weights) -> None:
    """`shapes` are the same tensors on the meta device. One file's tensors are held at a time."""
    from huggingface_hub import split_torch_state_dict_into_shards

    split = split_torch_state_dict_into_shards(dict(shapes), max_shard_size=SHARD_BYTES)
    waiting: dict[str, Tensor] = {}
    for name, tensor in weights:
        waiting[name], file = tensor, split.tensor_to_filename[name]
        if name == (names := split.filename_to_tensors[file])[-1]:
            save_tensors(folder / file, {key: waiting.pop(key) for key in names}, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / INDEX, index)


class Naming:
    """Maps a model's parameters to the tensors of its export and back. It needs only shapes."""

    def __init__(self, model: Transformer, native: bool = True):
        self.config, self.shapes = model.config, {k: v.shape for k, v in model.state_dict().items()}
        self.family: Any = None
        self.table = {WRAPPED + name: [name] for name in self.shapes}
        if native:
            self._use_family_names(model)

    def _use_family_names(self, model: Transformer) -> None:
        from lmsprint.hf.families import FAMILIES, family_of

        if (name := family_of(self.config)) is None:
            return
        self.family = family = FAMILIES[name]
        self.table = {}
        self.their_input_scale = self.config.model_dim**0.5 if name == "gemma" else 1.0
        heads = self.config.kv_heads or self.config.num_attention_heads
        self.groups = heads if family.by_groups else 1  # a QKV matrix interleaves this many
        modules = {family.body + theirs: ours for theirs, ours in family.modules.items()}
        for theirs, ours in (modules | family.head).items():
            stem, _, last = theirs.rpartition(".")
            if self.config.parallel_norms == 2 and last in TWO_NORMS:
                theirs = f"{stem}.{TWO_NORMS[last]}"
            if (task := model.task) and ours == ["head"]:
                theirs = family.task_heads.get("pooled" if task.pooled else task.kind, "classifier")
            for layer, part in product(range(self.config.num_layers), (".weight", ".bias")):
                names = [(n.format(layer) + part).replace("head.bias", "head_bias") for n in ours]
                if names[0] in self.shapes:
                    self.table[theirs.format(layer) + part] = names

    def stacked(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.unflatten(0, (self.groups, -1)) for part in parts], 1).flatten(0, 1)

    def _unstacked(self, whole: Tensor, rows: list[int]) -> list[Tensor]:
        parts = whole.unflatten(0, (self.groups, -1)).split([n // self.groups for n in rows], 1)
        return [part.flatten(0, 1) for part in parts]

    def _transposed(self, name: str) -> bool:
        matrix = name.startswith("blocks") and len(self.shapes[name]) == 2
        return bool(self.family and self.family.transposed and matrix)

    def _offset(self, name: str) -> float:
        return self.family.gain_offset if self.family and name.endswith("norm.weight") else 0.0

    def _multiplier(self, name: str) -> float:
        """transformers has no muP multipliers, so they are folded into the weights. The logits'
        multiplier goes into the final norm, as the head may be tied."""
        config, theirs = self.config, self.their_input_scale
        if name == "embedding.weight":
            return config.input_scale / theirs
        if name.startswith("final_norm"):
            return config.logit_scale / (config.input_scale / theirs if config.tie_head else 1.0)
        return 1.0

    def to_theirs(self, fetch: Callable[[str], Tensor], dtype: torch.dtype) -> Weights:
        for theirs, ours in self.table.items():
            parts = [fetch(name).detach() for name in ours]
            whole = self.stacked(parts) if parts[1:] else parts[0].clone()
            if self.family:
                whole = whole.mul_(self._multiplier(ours[0])).sub_(self._offset(ours[0]))
            whole = whole.T if self._transposed(ours[0]) else whole
            yield theirs, whole.to("meta" if whole.is_meta else "cpu", dtype).contiguous()

    def spellings(self, theirs: str) -> list[str]:
        """The names that a file may give a tensor. A headless model's lack the body's prefix."""
        names = [theirs, theirs.removeprefix(self.family.body) if self.family else theirs]
        return names + [name.replace(*pair) for name, pair in product(names, ALSO_SPELLED)]

    def from_theirs(self, stored: Mapping[str, Tensor], wanted: Any = None) -> Weights:
        """The stored values, in fp32, of the parameters `wanted` or of all."""
        for theirs, ours in self.table.items():
            key = next((name for name in self.spellings(theirs) if name in stored), None)
            if key is None or (wanted is not None and ours[0] not in wanted):
                continue
            whole, shapes = stored[key], [self.shapes[name] for name in ours]
            whole = whole.T if self._transposed(ours[0]) and whole.ndim == 2 else whole
            rows = [shape[0] for shape in shapes if shapes[1:]]
            if whole.shape != ((sum(rows), *shapes[0][1:]) if rows else shapes[0]):
                raise ValueError(f"{key} has the shape {tuple(whole.shape)}, against config.json")
            parts = self._unstacked(whole, rows) if rows else [whole]
            for name, part in zip(ours, parts, strict=True):
                own = part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
                yield name, own.add_(self._offset(name))
