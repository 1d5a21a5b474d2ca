"""--init and muP: initial values other than the speedrun's, with which model.py's layers start."""

import torch
from torch import Tensor, nn

from model import Attention, Embedding, Linear, ModelConfig, Transformer


def initialised(config: ModelConfig) -> Transformer:
    """A model to train from scratch."""
    model = Transformer(config)
    if config.init == "uniform" and not config.use_mup:
        return model
    copying = [layer for layer in model.modules() if isinstance(layer, Attention) and layer.copies]
    for layer in copying:  # copying goes on top of the new values, which must not rescale it
        layer.init_copying(-0.5)
    _redraw(model)
    for layer in copying:
        layer.init_copying()
    return model


def _redraw(model: Transformer) -> None:
    """Hidden matrices shrink with the root of their inputs; under muP no others do. A plain torch
    module that an edit adds keeps the values that it was made with."""
    config = model.config
    for name, module in model.named_modules():
        own_linear = isinstance(module, Linear) and "role" in vars(module)
        if not (own_linear or isinstance(module, Embedding)) or (weight := module.weight).is_meta:
            continue
        hidden = module.role == "hidden"
        if config.init == "gpt2":
            weight.data = gpt2_values(model, f"{name}.weight", weight.shape)
        elif config.init == "t5":
            inputs = weight.shape[1] * (config.head_dim if "query" in name else 1)
            nn.init.normal_(weight, std=inputs**-0.5 if hidden else 1)
        elif config.init == "torch" and module.role == "embedding":
            nn.init.normal_(weight)
        elif config.init == "torch":
            weight.data *= (4 / 3) ** 0.5  # to a variance of 1 / (3 * inputs)
        elif not hidden:
            weight.data *= config.width_ratio**0.5


def gpt2_values(model: Transformer, name: str, shape: torch.Size) -> Tensor:
    """Of one matrix, so that a model too large for a process can be drawn piece by piece."""
    config, owner = model.config, model.get_submodule(name.rpartition(".")[0])
    deviation = config.initializer_range
    if owner.role == "hidden":
        deviation /= (config.width_ratio * (2 * config.num_layers if owner.zero else 1)) ** 0.5
    zero_head = config.readout_zero_init and owner is (model.head or model.embedding)
    if zero_head or (config.query_zero_init and name.endswith("query.weight")):
        return torch.zeros(shape)
    values = torch.randn(shape)
    return values.sub_(values.mean()).mul_(deviation / values.std())
