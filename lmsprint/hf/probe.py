"""Recognises an export's code by what it computes. config.json keeps a probe: some tokens, and what
the exported weights give for them in fp32. Loading runs the probe again on this copy's model.py."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import fields
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

import model as model_py
from lmsprint.tasks.heads import document_logits
from lmsprint.tokenizer import Tokenizer
from model import Transformer

SHORT, LONG = 24, 1100  # tokens in the two documents; the long one passes a window of 1,024
MULTIPLY_ADDS = 10**11  # a model whose blocks would need more gets a shorter long document


class _Upcast(nn.Module):
    """Casts a weight to fp32 each time it is used, so a large model stays in its mapped files."""

    scale = 1.0

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float() * self.scale


def _upcast_on_use(model: Transformer) -> _Upcast:
    upcast = _Upcast()
    for name, _ in list(model.eval().named_parameters()):
        owner, _, attribute = name.rpartition(".")
        register_parametrization(model.get_submodule(owner), attribute, upcast, unsafe=True)
    return upcast


def _sketch(values: Tensor) -> list[float]:
    """Random projections of 24 consecutive parts. NumPy keeps RandomState's stream fixed."""
    terms = values.flatten().numpy() * np.random.RandomState(0).standard_normal(values.numel())
    return [float(part.sum()) for part in np.array_split(terms, min(24, len(terms)))]


@torch.no_grad()
def _outputs(model: Any, tokens: list[int], length: int, code: Any = model_py) -> dict[str, Any]:
    """The short document tests the head too. The long one repeats its tokens in random order.
    `code` is the model.py that built the model: this copy's, or an earlier release's."""

    def hidden(ids: Tensor) -> Tensor:
        batch = code.unpadded_batch(ids, torch.tensor([len(ids)]))
        batch = code.with_source(batch, batch, ids * 0) if model.encoder else batch
        return model(batch) if code is model_py else model.encode(batch, model.geometry(batch))

    short = torch.tensor(tokens)
    logits = document_logits(model, short) if model.task else model.logits(hidden(short))
    long = torch.from_numpy(np.random.RandomState(0).choice(tokens, length))
    return {"logits": _sketch(logits), "hidden": _sketch(hidden(long))}


def _sizes(model: Transformer) -> tuple[int, int]:
    """The lengths of the two documents."""
    limit = model.config.learned_positions or LONG
    affordable = MULTIPLY_ADDS // sum(param.numel() for param in model.blocks.parameters())
    return min(SHORT, limit), min(LONG, limit, affordable + 1)


def _errors(model: Transformer, probe: Mapping[str, Any]) -> dict[str, float]:
    """Of each output, relative to its RMS."""
    errors = {}
    for name, found in _outputs(model, probe["tokens"], probe["length"]).items():
        expected = np.array(probe[name])
        error = np.abs(found - expected) / (np.sqrt(np.mean(expected**2)) or 1.0)
        # Among so many tokens, another CPU's rounding may send one to another expert.
        routed = name == "hidden" and model.config.num_experts > 1
        errors[name] = float(np.median(error) / 10 if routed else error.max())
    return errors


def _checksum(weights: Mapping[str, Tensor], stored: Mapping[str, Any], settings: str) -> str:
    values = [stored.get(name) for name in (*settings.split(), "lmsprint_task")]
    crc = zlib.crc32(json.dumps(values, sort_keys=True).encode())
    for name in sorted(weights):
        crc = zlib.crc32(weights[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def record(
    model: Transformer,
    tokenizer: Tokenizer,
    weights: Mapping[str, Tensor],
    stored: Mapping[str, Any],
) -> dict[str, Any]:
    """`model` holds the exported `weights`, and cannot be used again. `stored` is config.json."""
    special: Any = [tokenizer.inner.token_to_id(token) for token in tokenizer.special.values()]
    ordinary = np.random.default_rng(0).choice(tokenizer.ordinary_ids, SHORT).tolist()
    (short, length), upcast = _sizes(model), _upcast_on_use(model)
    tokens, settings = [*special, *ordinary][:short], " ".join(x.name for x in fields(model.config))
    probe = {"tokens": tokens, "length": length} | _outputs(model, tokens, length)
    upcast.scale += 2**-22  # changes every rounding, as another CPU might
    tolerance = {name: max(1e-5, 10 * error) for name, error in _errors(model, probe).items()}
    checksum = _checksum(weights, stored, settings)
    return probe | {"tolerance": tolerance, "settings": settings, "checksum": checksum}


def of_release(code: ModuleType, weights: Mapping[str, Tensor], stored: Mapping[str, Any]) -> Any:
    """The probe that an earlier release's model.py, `code`, would have recorded without a task."""
    names = [field.name for field in fields(code.ModelConfig) if field.name in stored]
    with torch.random.fork_rng(devices=[]):
        model = code.Transformer(code.ModelConfig(**{name: stored[name] for name in names}))
    model.load_state_dict(weights, assign=True, strict=False)
    (short, length), _ = _sizes(model), _upcast_on_use(model)
    tokens = list(range(short))
    # Since then, sums are taken in other orders. A task's head is not compared.
    tolerance = {"hidden": 1e-4, "logits": np.inf if stored.get("lmsprint_task") else 1e-4}
    probe = {"tokens": tokens, "length": length, "tolerance": tolerance}
    return probe | _outputs(model, tokens, length, code)


def is_current(probe: Any, weights: Mapping[str, Tensor], stored: Mapping[str, Any]) -> bool:
    """False once the weights or the settings have changed, as when transformers tunes them."""
    return bool(probe) and probe["checksum"] == _checksum(weights, stored, probe["settings"])


def mismatch(model: Transformer, probe: Mapping[str, Any]) -> str | None:
    """How the model fails the probe, if it does. The model cannot be used again."""
    _upcast_on_use(model)
    try:
        errors = _errors(model, probe)
        if all(error <= probe["tolerance"][name] for name, error in errors.items()):
            return None
    except Exception as failure:  # an edit can raise anything
        return f"its probe fails with {failure!r:.200}"
    return f"the outputs of its probe have a relative error of {max(errors.values()):.1e}"
