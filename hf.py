"""Exports that transformers loads, and reading them back."""

import dataclasses
import importlib.util
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

import hub
from checkpoint import save_tensors, write_json
from errors import InputError, RunError, say
from model import ModelConfig, Transformer, unpadded_batch
from tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1
CODE_FILES = ["model.py", "ops.py", "modeling_lmsprint.py"]
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
EXPORT_FILES = [*MODEL_FILES, "tokenizer_config.json", "README.md", *CODE_FILES]
PREFIX = "model."  # the wrapper's name for the Transformer
MODEL_CARD = """---
library_name: transformers
pipeline_tag: fill-mask
tags:
- lmsprint
---

# A masked language model trained with lmsprint

{parameters:,} parameters, trained on {tokens:,} tokens to a validation loss of {val_loss:.4f}
(mean cross-entropy with 15% of the tokens masked).

```python
from transformers import pipeline

fill = pipeline("fill-mask", model="FOLDER_OR_HUB_ID", trust_remote_code=True)
print(fill("The capital of France is {mask}."))
```

The architecture is in `model.py` and `ops.py`, and its settings are in `config.json`.
"""


def export(
    folder: Path,
    model: Transformer,
    tokenizer: Tokenizer,
    result: Mapping[str, Any],
    source: Mapping[str, str],
) -> None:
    """`source` is the code as it was when the run began: the files may have been edited since."""
    folder.mkdir(exist_ok=True)
    weights = {PREFIX + name: p.to("cpu", copy=True) for name, p in model.state_dict().items()}
    save_tensors(folder / "model.safetensors", weights, {"format": "pt"})
    config = {
        "model_type": "lmsprint",
        "format_version": FORMAT_VERSION,
        "architectures": ["LmsprintForMaskedLM"],
        "auto_map": {
            "AutoConfig": "modeling_lmsprint.LmsprintConfig",
            "AutoModel": "modeling_lmsprint.LmsprintModel",
            "AutoModelForMaskedLM": "modeling_lmsprint.LmsprintForMaskedLM",
        },
        **dataclasses.asdict(model.config),
    }
    write_json(folder / "config.json", config)
    tokenizer.save(folder)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        **{f"{role}_token": token for role, token in tokenizer.special.items()},
    }
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    card = MODEL_CARD.format(mask=tokenizer.special["mask"], **result)
    (folder / "README.md").write_text(card, encoding="utf-8")
    for name in CODE_FILES:
        code = source.get(name) or Path(__file__).with_name(name).read_text(encoding="utf-8")
        relative = re.sub(r"^from (ops|model) import", r"from .\1 import", code, flags=re.MULTILINE)
        (folder / name).write_text(relative, encoding="utf-8")


@torch.no_grad()
def check_export(folder: Path, model: Transformer, tokenizer: Tokenizer) -> None:
    """Reload the export and compare its logits with the live model's, which moves to the CPU."""
    model.cpu().compute_dtype, model.flex = torch.float32, False
    tokens = torch.from_numpy(
        tokenizer.frame(np.random.default_rng(0).choice(tokenizer.ordinary_ids, 150))
    )

    def logits(model: Transformer) -> Tensor:
        batch = unpadded_batch(tokens, torch.tensor([len(tokens)]))
        return model.logits(model.encode(batch, model.geometry(batch)))

    if importlib.util.find_spec("transformers") is None:
        through, reloaded = (
            "lmsprint, as transformers is not installed",
            logits(load_model(str(folder))[0]),
        )
    else:
        import transformers

        transformers.logging.disable_progress_bar()
        loaded = transformers.AutoModelForMaskedLM.from_pretrained(folder, trust_remote_code=True)
        through, reloaded = "transformers", loaded(tokens[None]).logits[0]
    error = (reloaded - logits(model)).abs().max().item()
    if not error < 1e-3:
        raise RunError(
            f"the export in {folder} is off by {error:.2g} in its logits; the checkpoints are safe"
        )
    say(f"exported to {folder}, and checked through {through}")


def find_model(name: str) -> Path:
    """The folder of an export, given that, a run's folder or a Hub id."""
    path = Path(name).expanduser()
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        raise InputError(
            f"{name} is a pickle, which is never opened. Save its weights as model.safetensors "
            "under the names in docs/formats.md"
        )
    if (
        not path.exists()
        and hub.looks_like_repo(name)
        and not (path.parent.name and path.parent.exists())
    ):
        cure = "Give a run's folder or an export"
        _read_config(hub.download(name, "config.json", cure))  # refuse before the large download
        return [hub.download(name, file, cure) for file in MODEL_FILES][-1].parent
    folder = path / "model" if (path / "model" / "config.json").exists() else path
    for file in MODEL_FILES:
        if not (folder / file).is_file():
            raise InputError(f"{name} holds no {file}; give a finished run's folder or an export")
    return folder


def _read_config(path: Path) -> ModelConfig:
    try:
        stored = json.loads(path.read_bytes())
        if stored.get("model_type") != "lmsprint":
            raise InputError(
                f"{path} describes a {stored.get('model_type')} model; give one that lmsprint "
                "exported"
            )
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer lmsprint; update to read it")
        return ModelConfig(
            **{f.name: stored[f.name] for f in dataclasses.fields(ModelConfig) if f.name in stored}
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}); export the model again") from None


def load_model(name: str) -> tuple[Transformer, Tokenizer]:
    """Builds the model from this checkout's model.py. No code in the folder is run."""
    folder = find_model(name)
    model, weights = Transformer(_read_config(folder / "config.json")), folder / "model.safetensors"
    try:
        model.load_state_dict(
            {key.removeprefix(PREFIX): value for key, value in load_file(weights).items()}
        )
    except (SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{weights} is damaged, or was trained with another model.py ({reason})"
        ) from None
    return model, load_tokenizer(str(folder))
