"""Megatron-LLM's validation metrics, as sums over all scored tokens and never means of means."""

import math
from collections.abc import Sequence

import torch

from data import BatchShape, Rows, share, to_device
from lmsprint.decoders.parallel import Engine
from lmsprint.tasks.next_token import perplexity


def evaluate(
    engine: Engine, rows: Rows, examples: int, shape: BatchShape, marks: Sequence[int]
) -> dict[str, float]:
    """The `instruct` figures leave out each of `marks`, and the two tokens after it."""
    world, own = engine.world, share(range(len(rows.tokens)), engine.copies)
    most = math.ceil(len(rows.tokens) / engine.copies.size)  # FSDP's ranks must all take each pass
    is_mark = torch.tensor(marks, dtype=torch.int64, device=world.device)
    sums = torch.zeros(5, dtype=torch.float64, device=world.device)
    for batch in shape.batches(rows.take(own.start, own.stop).filled_to(most)):
        batch = to_device(batch, world.device)
        if (scores := engine.scores(batch)) is not None:
            (losses, hits), index, scored = scores, batch.target_index, batch.target_weight > 0
            marked = torch.isin(batch.tokens, is_mark)
            near = torch.isin(batch.target_value, is_mark) | marked[index]
            near |= marked[index - 1] & (index > batch.doc_start[index])
            plain = scored & ~near
            each = losses * scored, scored, hits * scored, plain, hits * plain
            sums += torch.stack(each).sum(dim=1)
    engine.release()
    loss, count, correct, plain_count, plain_correct = world.sum(sums).tolist()
    return {
        "val_loss": loss / count,
        "perplexity": perplexity(loss / count),
        "accuracy": correct / count,
        "instruct_accuracy": plain_correct / max(1, plain_count),
        "count_loss_mask": count / examples,
        "count_instruct_mask": plain_count / examples,
    }
