"""A run whose model is spread over ranks: its checkpoints, and its export."""

import itertools
import shutil
import time
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor

from data import BatchShape, Rows, share, to_device
from lmsprint.decoders.adapter import gather_adapter, write_adapter
from lmsprint.decoders.lora import LoraLinear
from lmsprint.decoders.memory import host_memory
from lmsprint.decoders.sharded_adamw import ShardedAdamW
from lmsprint.decoders.stage import local
from lmsprint.errors import InputError, refuse_newer, say
from lmsprint.files import cannot_write, read_json, write_json
from lmsprint.hf import exports
from lmsprint.hf.weights import Naming
from lmsprint.tokenizer import Tokenizer
from lmsprint.training import checkpoint
from lmsprint.training.run import Run

FORMAT_VERSION = 1
PATIENCE = 60  # seconds
FILE_BYTES = 2**30  # about; a file is put together in memory, twice over
MANIFEST = "manifest.json"  # written last, so a folder without one is no checkpoint


class ShardedRun(Run):
    """Its `model` is on the meta device, and only describes the whole. Each rank writes its parts
    to safetensors files, and any grid reads what it needs from those."""

    optimizer: ShardedAdamW
    export_dtype = torch.float32

    def _checksums(self, folder: Path) -> dict[str, str]:
        files = self.world.gather(sorted(folder.glob("*.safetensors")))[0]
        mine = [files[i] for i in share(range(len(files)), self.world) if files[i].exists()]
        own = {file.name: f"{zlib.crc32(file.read_bytes()):08x}" for file in mine}
        return {name: crc for part in self.world.gather(own) for name, crc in part.items()}

    def _transfer(self, action: Callable[..., Any], **storage: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that one process has no process group
            group, alone = self.world.host_group, self.world.size == 1
            action(self.optimizer.state(), **storage, process_group=group, no_dist=alone)

    def _file_numbers(self) -> dict[str, int]:
        state = self.optimizer.state()
        ends = itertools.accumulate(local(tensor).nbytes for tensor in state.values())
        own = {name: 1 + end // FILE_BYTES for name, end in zip(state, ends, strict=True)}
        return {name: number for part in self.world.gather(own) for name, number in part.items()}

    def _saved(self) -> list[Path]:
        found = checkpoint.checkpoints(self.path / "checkpoints", checkpoint.SHARDED_PATTERN)
        return [folder for folder in found if (folder / MANIFEST).exists()]

    def _save(self, progress: dict[str, Any]) -> None:
        finite = all(bool(local(p).isfinite().all()) for p in self.optimizer.params.values())
        self._require_finite(self.world.all(finite), "weights", progress["step"])
        folder = self.path / "checkpoints" / f"step_{progress['step']:06}.sharded"
        if self.folder:
            for other in folder.parent.glob(checkpoint.SHARDED_PATTERN):
                if other == folder or not (other / MANIFEST).exists():  # damaged, or a killed run's
                    shutil.rmtree(other)
        self.world.gather(None)
        writer = dcp.HuggingFaceStorageWriter(
            str(folder), self._file_numbers(), save_distributed=True
        )
        try:
            self._transfer(dcp.save, storage_writer=writer)
        except dcp.CheckpointException as error:
            raise cannot_write(folder, next(iter(error.failures.values()))[0]) from None
        self.world.gather(None)
        files = self._checksums(folder)
        if self.folder:
            manifest = {"format_version": FORMAT_VERSION, "progress": progress, "crc32": files}
            write_json(folder / MANIFEST, manifest)
            for old in checkpoint.outdated(self._saved(), folder, self.flags.keep_checkpoints):
                (old / MANIFEST).unlink()
                shutil.rmtree(old)

    def rehearse_saving(self) -> None:
        """After `start_or_resume`, which finds out whether the ranks share the folder."""
        if self.progress.step == 0 < self.num_steps:
            self._save(vars(self.progress))
            for folder in self._saved() if self.folder else ():
                (folder / MANIFEST).unlink()
                shutil.rmtree(folder)
            self.world.gather(None)

    def _load(self) -> dict[str, Any] | None:
        for _ in range(PATIENCE):  # a network file system takes a moment to show a new file
            if shared := self.world.all((self.path / "run.json").exists()):
                break
            time.sleep(1)
        saved, *others = self.world.gather(self._saved())
        if not shared or any(other != saved for other in others):
            raise InputError(
                f"the ranks see different files in {self.path}; put it on a shared file system"
            )
        return checkpoint.newest_whole(saved, self._read)

    def _read(self, folder: Path) -> dict[str, Any] | None:
        files, manifest = self._checksums(folder), read_json(folder / MANIFEST)
        refuse_newer(folder, manifest["format_version"], FORMAT_VERSION)
        if not (progress := manifest["crc32"] == files and manifest["progress"]):
            return None
        self._transfer(dcp.load, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
        return progress

    def _export(self, tokenizer: Tokenizer, result: Mapping[str, Any]) -> None:
        """The first rank gathers and writes one tensor at a time."""
        engine, folder = self.optimizer.engine, self.path / "model"
        naming = Naming(self.model, native=bool(exports.native_family(self.model)))

        def fetch(name: str) -> Tensor:
            self.world.gather(None)  # NCCL would not wait as long as writing may take
            return engine.fetch(name, naming.shapes[name])

        if self.folder:
            how = self.folder.source, fetch, self.export_dtype, self.kept
            exports.write(folder, self.model, tokenizer, result, *how)
        else:
            for name in itertools.chain.from_iterable(naming.table.values()):
                fetch(name)
        self._check(folder, tokenizer)
        if any(isinstance(module, LoraLinear) for module in engine.stage.modules()):
            self._leave_adapter(naming)

    def _leave_adapter(self, naming: Naming) -> None:
        if naming.family is None:
            say("there is no adapter for PEFT, as transformers has no class for this model")
            return
        engine, folder = self.optimizer.engine, self.path / "adapter"
        self.world.gather(None)  # NCCL would not wait as long as the check may take
        adapter = gather_adapter(engine.stage, naming, engine.fetch)
        if self.folder:
            write_adapter(folder, self.flags.base_model or "", *adapter)
            say(f"wrote the same change as an adapter for PEFT, in {folder}")

    def _check(self, folder: Path, tokenizer: Tokenizer) -> None:
        """No rank has all the logits, so each token's loss is compared."""
        engine, tokens = self.optimizer.engine, exports.check_tokens(self.model, tokenizer)
        ids, rounded = tokens.numpy()[None], engine.stage.backend.dtype != torch.float32
        rows = Rows(ids[:, :-1], ids[:, 1:] < 0, ids[:, 1:], np.ones(ids[:, 1:].shape))
        (batch,) = BatchShape(1, len(tokens) - 1, (len(tokens) - 1,)).batches(rows)
        # The weights may still be rounded, on either side.
        engine.stage.backend = engine.stage.backend._replace(dtype=torch.float32)
        scores = engine.scores(to_device(batch, self.world.device))
        found = self.world.gather(None if scores is None else scores[0, : len(tokens) - 1].cpu())
        if not self.folder:
            return
        if 8 * self.parameters > host_memory():
            say(f"exported to {folder}, unchecked, as it is too large to load again here")
            return
        logits, through = exports.reloaded_logits(folder, self.model, tokens)
        reloaded = F.cross_entropy(logits[:-1], tokens[1:], reduction="none")
        error = (reloaded - next(live for live in found if live is not None)).abs().mean().item()
        exports.require_close(folder, error, 0.2 if rounded else 1e-3, through)
