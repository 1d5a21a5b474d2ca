"""Whether model.py, which may have been edited, still computes what it should.

An export of our own architecture keeps a probe in config.json: some tokens, and what the exported
weights give for them in fp32. Loading runs the probe again. A model of a family is compared with
transformers' class for it."""

import importlib.util
import json
import zlib
from collections.abc import Mapping
from dataclasses import fields, replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

import model as model_py
from lmsprint.errors import InputError, say
from lmsprint.hf import source
from lmsprint.hf.added import added_names, listed
from lmsprint.hf.configs import head_class, task_fields
from lmsprint.hf.loading import config_of, untrained
from lmsprint.hf.reload import transformers_logits
from lmsprint.hf.weights import WRAPPED, Naming, WeightFiles
from lmsprint.tasks.heads import TaskHead, document_logits, with_head
from lmsprint.tokenizer import Tokenizer
from model import Transformer
from ops import Backend

KEY = "lmsprint_probe"  # in config.json
SHORT, LONG = 24, 1100  # tokens in the two documents; the long one passes a window of 1,024
MULTIPLY_ADDS = 10**11  # a model whose blocks would need more gets a shorter long document


class _Upcast(nn.Module):
    """Casts a weight to fp32 each time it is used, so a large model stays in its mapped files."""

    scale = 1.0

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float() * self.scale


def _mapped(model: Any, weights: Mapping[str, Tensor]) -> _Upcast:
    """Puts a new model on an export's `weights`, which are neither copied nor cast."""
    own, upcast = {key.removeprefix(WRAPPED): x for key, x in weights.items()}, _Upcast()
    model.eval().load_state_dict(own, assign=True, strict=False)
    for name, _ in list(model.named_parameters()):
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


def _first_run(model: Any, tokens: list[int], code: Any = model_py) -> dict[str, Any]:
    limit = model.config.learned_positions or LONG
    affordable = MULTIPLY_ADDS // sum(param.numel() for param in model.blocks.parameters())
    tokens, length = tokens[: min(SHORT, limit)], min(LONG, limit, affordable + 1)
    return {"tokens": tokens, "length": length} | _outputs(model, tokens, length, code)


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


def record(name: str, live: Transformer, tokenizer: Tokenizer, stored: Mapping[str, Any]) -> Any:
    """For the weights that `live` has exported to the folder `name`. `stored` is config.json."""
    model, weights = untrained(live.config, live.task), WeightFiles(name)
    special: Any = [tokenizer.inner.token_to_id(token) for token in tokenizer.special.values()]
    ordinary = np.random.default_rng(0).choice(tokenizer.ordinary_ids, SHORT).tolist()
    upcast, settings = _mapped(model, weights), " ".join(x.name for x in fields(model.config))
    probe = _first_run(model, [*special, *ordinary])
    upcast.scale += 2**-22  # changes every rounding, as another CPU might
    tolerance = {name: max(1e-5, 10 * error) for name, error in _errors(model, probe).items()}
    checksum = _checksum(weights, stored, settings)
    return probe | {"tolerance": tolerance, "settings": settings, "checksum": checksum}


@torch.random.fork_rng(devices=[])
def _of_release(code: ModuleType, weights: Mapping[str, Tensor], stored: Mapping[str, Any]) -> Any:
    """The probe that an earlier release's model.py, `code`, would have recorded without a task."""
    names = [field.name for field in fields(code.ModelConfig) if field.name in stored]
    model = code.Transformer(code.ModelConfig(**{name: stored[name] for name in names}))
    _mapped(model, weights)
    # Since then, sums are taken in other orders. A task's head is not compared.
    tolerance = {"hidden": 1e-4, "logits": np.inf if stored.get("lmsprint_task") else 1e-4}
    return _first_run(model, list(range(SHORT)), code) | {"tolerance": tolerance}


def _mismatch(model: Transformer, weights: Mapping[str, Tensor], probe: Any) -> str | None:
    _mapped(model, weights)
    try:
        errors = _errors(model, probe)
    except Exception as failure:  # an edit can raise anything
        return f"its probe fails with {failure!r:.200}"
    if all(error <= probe["tolerance"][name] for name, error in errors.items()):
        return None
    return f"the outputs of its probe have a relative error of {max(errors.values()):.1e}"


def require_same_code(name: str, may_differ: bool) -> None:
    """Refuses one of our exports if this copy's code computes something else for its weights."""
    with config_of(name) as (stored, config):
        if stored["model_type"] != "lmsprint" or (probe := stored.get(KEY)) is False:
            return
        weights, task = WeightFiles(name), (own := stored.get("lmsprint_task")) and TaskHead(**own)
        # The weights or the settings may have changed since, as when transformers tunes them.
        is_current = probe and probe["checksum"] == _checksum(weights, stored, probe["settings"])
    verb = "computes"
    if is_current:
        mismatch = _mismatch(untrained(config, task), weights, probe)
    elif code := source.released_model_py(name):
        body = {key: x for key, x in weights.items() if not (task and ".head" in key)}
        mismatch = _mismatch(untrained(config, None), body, _of_release(code, body, stored))
    else:
        verb, changed = "may compute", " and ".join(source.differing_files(name))
        mismatch = changed and f"it has another {changed}, and no probe for its present weights"
    fault = f"this copy's code {verb} something else than the code that trained {name}: {mismatch}"
    if mismatch and may_differ:
        say(f"warning: with the added parameters, {fault}")
    elif mismatch:
        raise InputError(
            f"{fault}.{source.how_to_run_its_code(name)} To use the weights with this copy's code "
            f'anyway, set "{KEY}": false in the export\'s config.json'
        )


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def objection(model: Transformer, family: str) -> str | None:
    """Why the model cannot be exported as this family, if it cannot. An edit need not add a
    parameter, so model.py and transformers both run a narrow copy with random weights."""
    from lmsprint.hf.families import to_theirs

    if not importlib.util.find_spec("transformers"):
        return f"transformers is not installed, so model.py cannot be compared with its {family}"
    c, head = model.config, head_class(model)
    tokens = torch.arange(24) + c.position_offset  # RoBERTa's padding id lies below the offset
    narrow = replace(
        c, vocab_size=24 + c.position_offset, model_dim=32, intermediate_dim=48,
        num_attention_heads=4, head_size=c.head_size and 8, local_window=5,
        kv_heads=c.kv_heads and min(2, c.kv_heads), learned_positions=c.learned_positions and 24,
        separator_id=int(tokens[9]),
    )  # fmt: skip
    stored = dict.fromkeys(["bos_token_id", "eos_token_id"]) | task_fields(model.task)
    stored |= to_theirs(narrow, family, head, dict(pad=0, cls=1, sep=2))
    edited = f"model.py is no longer transformers' {family}"
    try:
        import transformers

        torch.default_generator.manual_seed(0)
        ours = with_head(Transformer(narrow), model.task).double()
        ours.backend = Backend(torch.float64)
        if added := added_names(ours):
            return f"{edited}: it adds {listed(added)}"
        for param in ours.parameters():
            param.add_(torch.randn_like(param), alpha=0.2)
        config = transformers.AutoConfig.for_model(**stored)
        theirs = getattr(transformers, f"AutoModel{head}").from_config(config).double().eval()
        weights = Naming(ours).to_theirs(ours.get_parameter, torch.float64)
        theirs.load_state_dict(dict(weights), strict=False)  # tied weights are named only once
        types = {"token_type_ids": (tokens > narrow.separator_id).long()} if c.segments > 1 else {}
        expected = transformers_logits(theirs, tokens, **types)
        error = (document_logits(ours, tokens) - expected).norm() / expected.norm()
    except Exception as failure:  # an edit may fix a size or drop a weight; transformers may be old
        return f"comparing a narrow copy with transformers' {family} fails with {failure!r:.300}"
    return None if error < 1e-5 else f"{edited}: it computes other logits"
