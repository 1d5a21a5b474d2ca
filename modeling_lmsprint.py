"""The wrapper that exports carry: transformers' padded (batch, length) inputs on a packed model."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, modeling_outputs

from layers import ModelConfig
from model import Batch, TaskHead, Transformer, unpadded_batch

# transformers copies only the files that this one imports itself.
from ops import attend  # noqa: F401


class LmsprintConfig(PretrainedConfig):
    model_type = "lmsprint"
    attribute_map = {"hidden_size": "model_dim", "num_hidden_layers": "num_layers"}  # noqa: RUF012


def padded(packed: Tensor, real: Tensor, fill: float = 0.0) -> Tensor:
    rows = packed.new_full((*real.shape, packed.shape[1]), fill)
    rows[real] = packed
    return rows


class LmsprintModel(PreTrainedModel):
    config_class: Any = LmsprintConfig
    accepts_loss_kwargs = False  # a loss is a mean, whatever else Trainer passes

    def __init__(self, config: LmsprintConfig):
        super().__init__(config)
        names = [f.name for f in dataclasses.fields(ModelConfig) if hasattr(config, f.name)]
        task = getattr(config, "lmsprint_task", None)
        self.model = Transformer(
            ModelConfig(**{name: getattr(config, name) for name in names}),
            TaskHead(**task) if task else None,
        )
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The modules initialise themselves."""

    def pack(self, input_ids: Tensor, attention_mask: Tensor | None) -> tuple[Batch, Tensor]:
        """Padding is left out by the mask, never by its id."""
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        self.model.compute_dtype = self.dtype
        return unpadded_batch(input_ids[real], real.sum(dim=1)), real

    def hidden_states(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        batch, real = self.pack(input_ids, attention_mask)
        return padded(self.model.encode(batch, self.model.geometry(batch)), real)

    def task_logits(self, batch: Batch) -> Tensor:
        starts = (batch.positions == 0).nonzero()[:, 0]
        return self.model.task_logits(batch, self.model.geometry(batch), starts)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        hidden: Any = self.hidden_states(input_ids, attention_mask)
        return modeling_outputs.BaseModelOutput(last_hidden_state=hidden)


def mean_loss(logits: Tensor, labels: Tensor | None) -> Any:
    if labels is None:
        return None
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class LmsprintForMaskedLM(LmsprintModel):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        logits: Any = self.model.logits(self.hidden_states(input_ids, attention_mask))
        return modeling_outputs.MaskedLMOutput(mean_loss(logits, labels), logits)


class LmsprintForSequenceClassification(LmsprintModel):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        logits: Any = self.task_logits(self.pack(input_ids, attention_mask)[0])
        return modeling_outputs.SequenceClassifierOutput(mean_loss(logits, labels), logits)


class LmsprintForQuestionAnswering(LmsprintModel):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **_: Any,
    ) -> Any:
        batch, real = self.pack(input_ids, attention_mask)
        ends: Any = padded(self.task_logits(batch), real, -1e4).unbind(2)
        loss = None
        if start_positions is not None and end_positions is not None:
            loss = (mean_loss(ends[0], start_positions) + mean_loss(ends[1], end_positions)) / 2
        return modeling_outputs.QuestionAnsweringModelOutput(loss, *ends)
