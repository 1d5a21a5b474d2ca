"""Copies of a run's metrics for TensorBoard and Weights & Biases, where a flag asks for them."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmsprint.errors import RunError, without_secrets


class Trackers:
    """Only on rank 0. A resumed run goes on in the same curves."""

    def __init__(self, flags: Any, folder: Path, settings: Mapping[str, Any], step: int):
        self.board: Any = None
        self.wandb: Any = None
        if flags.tensorboard_dir:
            from torch.utils.tensorboard import SummaryWriter

            path = Path(flags.tensorboard_dir).expanduser()
            self.board = SummaryWriter(str(path), purge_step=step and step + 1)
        if flags.wandb_logger:
            import wandb

            began = folder.resolve(), (folder / "run.json").stat().st_mtime_ns
            try:
                self.wandb = wandb.init(
                    project=flags.wandb_project,
                    entity=flags.wandb_entity,
                    id=flags.wandb_id or f"{zlib.crc32(repr(began).encode()):08x}",
                    name=flags.wandb_name,
                    resume="allow",
                    config=json.loads(without_secrets(json.dumps(settings))),
                    dir=folder,
                )
            except wandb.Error as error:
                raise RunError(
                    f"cannot start Weights & Biases ({error}); run `wandb login`, or drop "
                    "--wandb_logger"
                ) from None

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items() if self.board else []:
            self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log(dict(metrics), step=step)

    def close(self) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()
