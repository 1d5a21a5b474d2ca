"""Resumable state: one safetensors file a checkpoint, keyed by parameter name and never by rank."""

import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lmsprint.devices import World
from lmsprint.errors import InputError, refuse_newer, say
from lmsprint.files import save_tensors
from lmsprint.hf import exports
from lmsprint.tokenizer import Tokenizer
from optim import Bucket, Optimizer

FORMAT_VERSION = 2
PATTERN = "step_*.safetensors"
SHARDED_PATTERN = "step_*.sharded"  # folders
# A safetensors header holds 100 MB at most, so version 2 keeps a long progress as a tensor.
PROGRESS, MAX_IN_HEADER = "/progress", 2**20
BEST = "best/"  # the prefix under which a checkpoint holds the best weights so far
Found = TypeVar("Found")


class SingleFileStore:
    """The `run.Store` of every recipe that trains with `optim.Optimizer`. Rank 0 writes."""

    def __init__(self, optimizer: Optimizer):
        self.optimizer, self.model, self.world = optimizer, optimizer.model, optimizer.world
        self._best: dict[str, Tensor] = {}

    def weights_are_finite(self) -> bool:
        return all(bool(bucket.weights.isfinite().all()) for bucket in self.optimizer.buckets)

    def save(self, folder: Path, progress: dict[str, Any], keep: int) -> None:
        tensors = optimizer_state(self.optimizer) | master_weights(self.optimizer) | self._best
        if self.world.rank == 0:
            save(folder, tensors, progress, keep)

    def load(self, folder: Path) -> dict[str, Any] | None:
        if (found := load_newest(folder)) is None:
            return None
        tensors, progress = found
        self.model.load_state_dict({name: tensors[name] for name in self.model.state_dict()})
        try:
            load_optimizer_state(self.optimizer, tensors)
        except KeyError as error:
            raise InputError(
                f"the checkpoint in {folder.parent} lacks the optimizer's state {error}; resume "
                "with the optim.py that began the run, or choose another --output_dir"
            ) from None
        self._best = {name: value for name, value in tensors.items() if name.startswith(BEST)}
        return progress

    def keep_as_best(self) -> None:
        self._best = {BEST + name: value for name, value in master_weights(self.optimizer).items()}

    def restore_best(self) -> None:
        self.optimizer.hold_matrices_as(None)
        if self.world.rank == 0:
            self.model.load_state_dict({k.removeprefix(BEST): v for k, v in self._best.items()})

    def export(
        self, folder: Path, tokenizer: Tokenizer, result: Any, source: Any, kept: Any
    ) -> None:
        self.optimizer.hold_matrices_as(None)  # the fp32 master weights, and not their bf16 copies
        if self.world.rank == 0:
            exports.write(folder, self.model, tokenizer, result, source, kept=kept)
            exports.check(folder, self.model, tokenizer)


def checksum(tensors: Mapping[str, Tensor], progress: str = "") -> str:
    crc = zlib.crc32(progress.encode())
    for name in sorted(tensors):
        raw = tensors[name].contiguous().view(-1).view(torch.uint8).numpy().data
        crc = zlib.crc32(raw, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


def checkpoints(folder: Path, pattern: str = PATTERN) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))


def outdated(saved: list[Path], newest: Path, keep: int) -> list[Path]:
    return saved[: saved.index(newest) + 1][:-keep]  # a damaged later one must not count as kept


def newest_undamaged(saved: list[Path], read: Callable[[Path], Found | None]) -> Found | None:
    """`read` gives None, or fails, for a checkpoint that is damaged."""
    for path in reversed(saved):
        with suppress(SafetensorError, KeyError, ValueError, TypeError):
            if found := read(path):
                return found
        say(f"warning: {path} is damaged; trying the checkpoint before it")
    if saved:
        raise InputError(
            f"every checkpoint in {path.parent} is damaged; delete them to start again"
        )
    return None


def save(folder: Path, tensors: dict[str, Tensor], progress: Mapping[str, Any], keep: int) -> Path:
    folder.mkdir(exist_ok=True)
    path, text = folder / f"step_{progress['step']:06}.safetensors", json.dumps(progress)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    metadata = {"format_version": "1", "progress": text, "crc32": checksum(tensors, text)}
    if len(text) > MAX_IN_HEADER:
        tensors[PROGRESS] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
        metadata |= {"format_version": "2", "progress": ""}
    for leftover in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # of a killed run
        leftover.unlink()
    save_tensors(path, tensors, metadata)
    for old in outdated(checkpoints(folder), path, keep):
        old.unlink()
    return path


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        refuse_newer(path, int(metadata["format_version"]), FORMAT_VERSION)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    text = metadata["progress"] or tensors.pop(PROGRESS).numpy().tobytes().decode()
    return (tensors, json.loads(text)) if metadata["crc32"] == checksum(tensors, text) else None


def load_newest(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """The tensors and progress of the newest undamaged checkpoint."""
    return newest_undamaged(checkpoints(folder), _read)


def master_weights(optimizer: Optimizer) -> dict[str, Tensor]:
    """The model's state in fp32, on the CPU. All ranks call this, and rank 0 gets the result."""
    weights = optimizer.model.state_dict()
    for bucket in (bucket for bucket in optimizer.buckets if bucket.has_bf16_copy):
        weights |= bucket.by_name(bucket.whole(bucket.own_weights))
    return _on_first_rank(weights, optimizer.world)


def optimizer_state(optimizer: Optimizer) -> dict[str, Tensor]:
    """All ranks' state as `parameter/slot`, on the CPU. All call this, and rank 0 gets it."""
    state: dict[str, Tensor] = {}
    for bucket, world in ((bucket, optimizer.world) for bucket in optimizer.buckets):
        for slot, shard in bucket.state.items():
            _require_sharded(slot, shard, bucket)
            pieces = _by_parameter(bucket.whole(shard), bucket)
            state |= _on_first_rank({f"{name}/{slot}": x for name, x in pieces.items()}, world)
        for slot, own in bucket.unsharded_state.items():
            state |= _on_first_rank({f"{min(bucket.params)}/{slot}": world.stack(own)}, world)
    return state


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Tensor]) -> None:
    """On any number of ranks. The weights in `state` become the master weights."""
    world = optimizer.world
    for bucket in optimizer.buckets:
        masters = bucket.weights.to(bucket.own_weights.dtype)
        for name, view in bucket.by_name(masters).items():
            view.copy_(state.get(name, view))
        bucket.own_weights.copy_(bucket.own(masters))
        for slot, shard in bucket.state.items():
            whole = shard.new_zeros(shard.numel() * world.size, device="cpu")
            for name, view in _by_parameter(whole, bucket).items():
                view.copy_(state[f"{name}/{slot}"].view_as(view))
            shard.copy_(bucket.own(whole).view(shard.shape))
        for slot, own in bucket.unsharded_state.items():
            by_rank = state[f"{min(bucket.params)}/{slot}"]
            own.copy_(by_rank[world.rank % len(by_rank)])


def _require_sharded(slot: str, shard: Tensor, bucket: Bucket) -> None:
    by_matrix = bucket.matrix_shape and shard.ndim and len(shard) % bucket.grid[0] == 0
    if not by_matrix and shard.numel() != len(bucket.own_weights):
        raise InputError(
            f"bucket.state[{slot!r}] has the shape {tuple(shard.shape)}, which does not follow the "
            "rank's weights by element or by matrix; keep it in bucket.unsharded_state"
        )


def _by_parameter(state: Tensor, bucket: Bucket) -> dict[str, Tensor]:
    """Each parameter's part of all ranks' flat state."""
    if len(state) == len(bucket.weights):
        return bucket.by_name(state)
    matrices = bucket.grid[0] * bucket.grid[1]  # the last ones may be padding
    return dict(zip(bucket.params, state.view(matrices, -1), strict=False))


def _on_first_rank(tensors: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    return {k: v.to("cpu", copy=True) for k, v in tensors.items()} if world.rank == 0 else {}
