"""Exports that transformers loads, and reading those and released models back."""

import dataclasses
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

import families
import hub
from checkpoint import save_tensors, write_json
from denoisers import Control
from errors import InputError, RunError, say
from layers import ModelConfig
from model import TaskHead, Transformer, unpadded_batch, with_source
from model_card import model_card
from tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
CODE_FILES = ["model.py", "layers.py", "ops.py", "modeling_lmsprint.py"]
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
EXPORT_FILES = [
    *MODEL_FILES,
    "tokenizer_config.json",
    "generation_config.json",
    "README.md",
    *CODE_FILES,
]
PREFIX = "model."  # the wrapper's name for the Transformer
HEAD_CLASSES = {
    None: "ForMaskedLM",
    "classify": "ForSequenceClassification",
    "qa": "ForQuestionAnswering",
    "seq2seq": "ForSeq2SeqLM",
}


def _head_class(model: Transformer) -> str:
    return HEAD_CLASSES["seq2seq" if model.encoder else model.task.kind if model.task else None]


def _generation_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    control, pad = Control(tokenizer), tokenizer.inner.token_to_id(tokenizer.special["pad"])
    return {
        "decoder_start_token_id": control.start,
        "eos_token_id": control.end,
        "pad_token_id": pad,
    }


def _config_json(model: Transformer, tokenizer: Tokenizer) -> dict[str, Any]:
    head, task = _head_class(model), model.task
    if families.is_modernbert(model.config):
        config = families.config_to_theirs(model.config, tokenizer)
        config["architectures"] = [f"ModernBert{head}"]
    else:
        classes = {"AutoConfig": "Config", "AutoModel": "Model", f"AutoModel{head}": head}
        config = {
            "model_type": "lmsprint",
            "architectures": [f"Lmsprint{head}"],
            "auto_map": {auto: f"modeling_lmsprint.Lmsprint{own}" for auto, own in classes.items()},
            **dataclasses.asdict(model.config),
        }
    if model.encoder:
        del config["auto_map"]["AutoModel"]
        config |= {"is_encoder_decoder": True, **_generation_ids(tokenizer)}
    if task:
        config["lmsprint_task"] = dataclasses.asdict(task)
    if task and task.kind == "classify":
        config["id2label"] = dict(enumerate(task.labels))
        config["label2id"] = {label: i for i, label in enumerate(task.labels)}
        config["classifier_pooling"] = task.pooling
    return config | {"format_version": FORMAT_VERSION}


def export(
    folder: Path,
    model: Transformer,
    tokenizer: Tokenizer,
    result: Mapping[str, Any],
    source: Mapping[str, str],
) -> None:
    """`source` is the code as it was when the run began: the files may have been edited since."""
    folder.mkdir(exist_ok=True)
    native = families.is_modernbert(model.config)
    if native:
        weights = families.weights_to_theirs(model)
    else:
        weights = {PREFIX + name: p.to("cpu", copy=True) for name, p in model.state_dict().items()}
    save_tensors(folder / "model.safetensors", weights, {"format": "pt"})
    write_json(folder / "config.json", _config_json(model, tokenizer))
    if model.encoder:
        unused = list(range(tokenizer.size, model.config.vocab_size)) or None
        most = model.task.max_answer_length if model.task else 64
        generation = {"use_cache": False, "max_length": most + 1, "suppress_tokens": unused}
        write_json(folder / "generation_config.json", generation | _generation_ids(tokenizer))
    tokenizer.save(folder)
    tokenizer_config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        **{f"{role}_token": token for role, token in tokenizer.special.items()},
    }
    if model.task:  # a user's text stays text, unless it must spell a mask or a mode's prefix
        prefixed = model.encoder is not None and Control(tokenizer).prefixes
        tokenizer_config |= {
            "model_max_length": model.task.max_length,
            "split_special_tokens": not prefixed,
        }
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    card = model_card(model, tokenizer, result, native)
    (folder / "README.md").write_text(card, encoding="utf-8")
    for name in [] if native else CODE_FILES:
        code = source.get(name) or Path(__file__).with_name(name).read_text(encoding="utf-8")
        relative = re.sub(
            r"^from (ops|layers|model) import", r"from .\1 import", code, flags=re.MULTILINE
        )
        (folder / name).write_text(relative, encoding="utf-8")


def document_logits(model: Transformer, tokens: Tensor) -> Tensor:
    """Whatever the head predicts for one framed document, which an encoder reads too."""
    batch = unpadded_batch(tokens, torch.tensor([len(tokens)]))
    if model.encoder:
        batch = with_source(batch, batch, torch.zeros_like(tokens))
    elif model.task:
        return model.task_logits(batch, model.geometry(batch), torch.tensor([0]))
    return model.logits(model.encode(batch, model.geometry(batch)))


@torch.no_grad()
def check_export(folder: Path, model: Transformer, tokenizer: Tokenizer) -> None:
    """Reload the export and compare its logits with the live model's, which moves to the CPU."""
    model.cpu().compute_dtype, model.flex = torch.float32, False
    length = min(150, max(1, model.config.global_window - 2))
    ids = np.random.default_rng(0).choice(tokenizer.ordinary_ids, length)
    tokens = torch.from_numpy(tokenizer.frame(ids))
    if importlib.util.find_spec("transformers") is None:
        through = "lmsprint, as transformers is not installed"
        reloaded = document_logits(load_model(str(folder))[0], tokens)
    else:
        import transformers

        transformers.logging.disable_progress_bar()
        more = {"decoder_input_ids": tokens[None]} if model.encoder else {}
        auto = getattr(transformers, f"AutoModel{_head_class(model)}")
        outputs = auto.from_pretrained(folder, trust_remote_code=True)(tokens[None], **more)
        through = "transformers"
        reloaded = outputs.logits[0] if "logits" in outputs else torch.cat(outputs[:2]).T
    live = document_logits(model, tokens)
    error = (reloaded - live).abs().max().item()
    if not error < 1e-3 * max(1.0, live.abs().max().item() / 10):
        raise RunError(
            f"the export in {folder} is off by {error:.2g} in its logits; the checkpoints are safe"
        )
    say(f"exported to {folder}, and checked through {through}")


def _find_file(name: str, file: str) -> Path:
    """A file of an export, given that, a run's folder or a Hub id."""
    path = Path(name).expanduser()
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise InputError(
            f"{name} is a pickle, which is never opened. Save its weights as model.safetensors "
            "under the names in docs/formats.md"
        )
    is_local = path.exists() or (path.parent.name and path.parent.exists())
    if not is_local and hub.looks_like_repo(name):
        return hub.download(name, file, "Give a run's folder or an export")
    folder = path / "model" if (path / "model" / "config.json").exists() else path
    if not (folder / file).is_file():
        raise InputError(f"{name} holds no {file}; give a finished run's folder or an export")
    return folder / file


@contextmanager
def _config_of(name: str) -> Iterator[tuple[dict[str, Any], ModelConfig]]:
    """config.json as stored, and its architecture. A fault in using them is blamed on the file."""
    path = _find_file(name, "config.json")
    try:
        stored = json.loads(path.read_bytes())
        if stored.get("model_type") not in ("lmsprint", "modernbert"):
            raise InputError(
                f"{path} describes a {stored.get('model_type')} model; give a ModernBERT, or one "
                "that lmsprint exported"
            )
        if stored.get("format_version", 1) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer lmsprint; update to read it")
        if stored["model_type"] == "modernbert":
            config = families.config_from_theirs(stored, str(path))
        else:
            names = [field.name for field in dataclasses.fields(ModelConfig)]
            config = ModelConfig(**{name: stored[name] for name in names if name in stored})
        yield stored, config
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}); export the model again") from None


def load_config(name: str) -> ModelConfig:
    with _config_of(name) as (_, config):
        return config


def _own_task(stored: Mapping[str, Any]) -> TaskHead | None:
    """transformers may have renamed the classes since, or tuned another head."""
    own = stored.get("lmsprint_task")
    if not own or not stored["architectures"][0].endswith(HEAD_CLASSES[own["kind"]]):
        return None
    names = stored.get("id2label") or dict(zip("01", own["labels"], strict=False))
    labels = tuple(names[str(i)] for i in range(len(names))) if own["kind"] == "classify" else ()
    return TaskHead(**own | {"labels": labels, "fields": tuple(own["fields"])})


def load_task(name: str) -> TaskHead | None:
    with _config_of(name) as (stored, _):
        return _own_task(stored)


def load_model(name: str, needs_head: bool = True) -> tuple[Transformer, Tokenizer]:
    """Builds the model from this checkout's model.py. No code in the folder is run."""
    with _config_of(name) as (stored, config), torch.random.fork_rng(devices=[]):
        native, task = stored["model_type"] == "modernbert", _own_task(stored)
        if native and task is None:
            task = families.task_from_theirs(stored, config)
        torch.default_generator.manual_seed(0)  # a head that the file lacks is the same each time
        model = Transformer(config, task)
    tokenizer = load_tokenizer(str(_find_file(name, "tokenizer.json")))
    tokenizer.name = name
    if tokenizer.size > config.vocab_size:
        raise InputError(
            f"the tokenizer of {name} has {tokenizer.size:,} entries with its special tokens, but "
            f"the model only {config.vocab_size:,}; put its own tokenizer.json beside it"
        )
    path = _find_file(name, "model.safetensors")
    try:
        if native:
            families.warn_of_dropout(stored, name)
            weights = families.weights_from_theirs(load_file(path), model)
            _fill_missing_head(weights, model, name, needs_head)
        else:
            weights = {key.removeprefix(PREFIX): value for key, value in load_file(path).items()}
        model.load_state_dict(weights)
    except (SafetensorError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path} is damaged, or was trained with another model.py ({reason})"
        ) from None
    return model, tokenizer


def _fill_missing_head(
    weights: dict[str, Tensor], model: Transformer, name: str, needs_head: bool
) -> None:
    """An embedding model, or one for a task that we lack, can still be fine-tuned."""
    own = model.state_dict()
    missing = {key: own[key] for key in own if key.startswith("head") and key not in weights}
    if missing and (needs_head or model.task):
        raise InputError(f"{name} has no head that lmsprint can use; finetune.py can train one")
    weights |= missing
