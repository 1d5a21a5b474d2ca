"""Parameters that an edit to model.py adds, and that no released file can hold."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook as on_parameter

from lmsprint.tasks.initial_values import initialised
from model import ModelConfig, Transformer

RELEASED = re.compile(  # the names of docs/formats.md
    r"(encoder\.)?(embedding(_norm)?|positions|segments|final_norm|skip_weights|neighbour_mix\.maps"
    r"|head(_norm|_projection|_pooler|_bias)?|blocks\.\d+\.(input_mix|(attention|cross|mlp)_norm"
    r"|previous_mix|(attention|cross)\.(query|key|value|output|value_mix|(query|key)_norm)"
    r"|mlp\.(router|(experts\.\d+\.)?(up|gate|down))))(\.weight|\.bias)?"
)


def added_names(model: Transformer) -> list[str]:
    config = model.config

    def is_set(name: str) -> bool:
        """Whether the settings call for it. An edit may add, say, a bias without --bias."""
        if not config.qk_gain and re.search(r"(query|key)_norm", name):
            return False
        biased = config.bias or (config.qkv_bias and re.search(r"\.(query|key|value)\.", name))
        return not name.endswith(".bias") or bool(config.norm_bias if "_norm." in name else biased)

    return [name for name in model.state_dict() if not (RELEASED.fullmatch(name) and is_set(name))]


def listed(names: Collection[str]) -> str:
    """For a message, with N in place of each layer's number."""
    return ", ".join(sorted({re.sub(r"\.\d+\.", ".N.", name) for name in names}))


def partly_built(config: ModelConfig, names: Collection[str], seed: int = 0) -> Transformer:
    """A model in which only the parameters `names` have values. The others may not fit in memory,
    and move to the meta device as they are created. A dry run finds the order of creation."""
    made: list[tuple[nn.Module, str]] = []
    with on_parameter(lambda module, name, _: made.append((module, name))), torch.device("meta"):
        paths = {module: path for path, module in Transformer(config).named_modules()}
    stays = (f"{paths.get(module)}.{name}".lstrip(".") in names for module, name in made)

    def keep_or_move(module: nn.Module, name: str, param: Any) -> Any:
        return param if next(stays) else nn.Parameter(param.to("meta"))

    with on_parameter(keep_or_move), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return initialised(config)
