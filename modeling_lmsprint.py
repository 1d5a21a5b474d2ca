"""The wrapper that exports carry: transformers' padded (batch, length) inputs on a packed model."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput

from model import ModelConfig, Transformer, unpadded_batch

# transformers copies only the files that this one imports itself.
from ops import attend  # noqa: F401


class LmsprintConfig(PretrainedConfig):
    model_type = "lmsprint"
    attribute_map = {"hidden_size": "model_dim", "num_hidden_layers": "num_layers"}  # noqa: RUF012


class LmsprintModel(PreTrainedModel):
    config_class: Any = LmsprintConfig

    def __init__(self, config: LmsprintConfig):
        super().__init__(config)
        names = [
            field.name for field in dataclasses.fields(ModelConfig) if hasattr(config, field.name)
        ]
        self.model = Transformer(ModelConfig(**{name: getattr(config, name) for name in names}))
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The modules initialise themselves."""

    def hidden_states(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Padding is left out by the mask, never by its id, and comes back as zeros."""
        real = (
            torch.ones_like(input_ids).bool() if attention_mask is None else attention_mask.bool()
        )
        batch = unpadded_batch(input_ids[real], real.sum(dim=1))
        self.model.compute_dtype = self.dtype
        packed = self.model.encode(batch, self.model.geometry(batch))
        hidden = packed.new_zeros(*input_ids.shape, packed.shape[1])
        hidden[real] = packed
        return hidden

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        return BaseModelOutput(last_hidden_state=self.hidden_states(input_ids, attention_mask))


class LmsprintForMaskedLM(LmsprintModel):
    accepts_loss_kwargs = False  # the loss is a mean, whatever else Trainer passes

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        logits = self.model.logits(self.hidden_states(input_ids, attention_mask))
        loss = (
            None
            if labels is None
            else F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        )
        return MaskedLMOutput(loss=loss, logits=logits)
