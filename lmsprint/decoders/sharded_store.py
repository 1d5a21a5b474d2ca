"""Checkpoints, the export and the PEFT adapter of a model that is sharded over ranks."""

import itertools
import shutil
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor

from data import BatchShape, Rows, share
from lmsprint.decoder_tokenizer import TEMPLATE_FILE
from lmsprint.decoders.lora import LoraLinear, gather_adapter
from lmsprint.decoders.sharded_adamw import ShardedAdamW
from lmsprint.decoders.stage import local
from lmsprint.devices import host_memory
from lmsprint.errors import InputError, refuse_newer, say
from lmsprint.files import cannot_write, read_json, save_tensors, write_json
from lmsprint.hf import exports, loading
from lmsprint.hf.weights import Naming
from lmsprint.tokenizer import Tokenizer
from lmsprint.training import checkpoint
from model import Transformer

FORMAT_VERSION = 1
SHARED_FOLDER_SECONDS = 60  # a network file system takes a moment to show a new file
FILE_BYTES = 2**30  # roughly; writing a file takes twice its size in memory
MANIFEST = "manifest.json"  # written last, so a folder without one is no checkpoint
ADAPTER = "adapter"
ALSO_IN_ADAPTER = "tokenizer.json", "tokenizer_config.json", TEMPLATE_FILE, "generation_config.json"
LEFT_TO_THE_USER = "vocab_size", "context_length"  # settings in which an adapter's base may differ


class ShardedStore:
    """The `run.Store` of decoder tuning. Each rank writes its shards to safetensors files, from
    which any layout of ranks reads what it needs. `model` is the whole, on the meta device."""

    def __init__(
        self, model: Transformer, optimizer: ShardedAdamW, dtype: torch.dtype, base: str | None
    ):
        self.model, self.optimizer = model, optimizer
        self.export_dtype, self.base_model = dtype, base
        self.engine, self.world = optimizer.engine, optimizer.engine.world

    def _checksums(self, folder: Path) -> dict[str, str]:
        files = self.world.gather(sorted(folder.glob("*.safetensors")))[0]
        mine = [files[i] for i in share(range(len(files)), self.world) if files[i].exists()]
        own = {file.name: f"{zlib.crc32(file.read_bytes()):08x}" for file in mine}
        return {name: crc for part in self.world.gather(own) for name, crc in part.items()}

    def _transfer(self, action: Callable[..., Any], **storage: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that a lone process has no group
            group, alone = self.world.host_group, self.world.size == 1
            action(self.optimizer.state(), **storage, process_group=group, no_dist=alone)

    def _file_numbers(self) -> dict[str, int]:
        state = self.optimizer.state()
        ends = itertools.accumulate(local(tensor).nbytes for tensor in state.values())
        own = {name: 1 + end // FILE_BYTES for name, end in zip(state, ends, strict=True)}
        return {name: number for part in self.world.gather(own) for name, number in part.items()}

    @staticmethod
    def _saved(home: Path) -> list[Path]:
        found = checkpoint.checkpoints(home, checkpoint.SHARDED_PATTERN)
        return [folder for folder in found if (folder / MANIFEST).exists()]

    def weights_are_finite(self) -> bool:
        params = self.optimizer.params.values()
        return self.world.all(all(bool(local(param).isfinite().all()) for param in params))

    def save(self, folder: Path, progress: dict[str, Any], keep: int) -> None:
        home, folder = folder, folder / f"step_{progress['step']:06}.sharded"
        if self.world.rank == 0:
            for other in home.glob(checkpoint.SHARDED_PATTERN):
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
        if self.world.rank == 0:
            manifest = {"format_version": FORMAT_VERSION, "progress": progress, "crc32": files}
            write_json(folder / MANIFEST, manifest)
            for old in checkpoint.outdated(self._saved(home), folder, keep):
                (old / MANIFEST).unlink()
                shutil.rmtree(old)

    def load(self, folder: Path) -> dict[str, Any] | None:
        for _ in range(SHARED_FOLDER_SECONDS):
            if shared := self.world.all((folder.parent / "run.json").exists()):
                break
            time.sleep(1)
        saved, *others = self.world.gather(self._saved(folder))
        if not shared or any(other != saved for other in others):
            raise InputError(
                f"the ranks see different files in {folder.parent}; put it on a shared file system"
            )
        return checkpoint.newest_undamaged(saved, self._read)

    def _read(self, folder: Path) -> dict[str, Any] | None:
        files, manifest = self._checksums(folder), read_json(folder / MANIFEST)
        refuse_newer(folder, manifest["format_version"], FORMAT_VERSION)
        if not (progress := manifest["crc32"] == files and manifest["progress"]):
            return None
        self._transfer(dcp.load, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
        return progress

    def export(
        self, folder: Path, tokenizer: Tokenizer, result: Any, source: Any, kept: Any
    ) -> None:
        """Rank 0 gathers and writes one tensor at a time."""
        naming = Naming(self.model, native=bool(exports.native_family(self.model)))

        def fetch(name: str) -> Tensor:
            self.world.gather(None)  # NCCL would not wait as long as writing may take
            return self.engine.fetch(name, naming.shapes[name])

        if self.world.rank == 0:
            dtype = self.export_dtype
            exports.write(folder, self.model, tokenizer, result, source, fetch, dtype, kept)
        else:
            for name in itertools.chain.from_iterable(naming.table.values()):
                fetch(name)
        self._check(folder, tokenizer)
        if any(isinstance(module, LoraLinear) for module in self.engine.stage.modules()):
            self._export_adapter(folder, naming)

    def _export_adapter(self, export: Path, naming: Naming) -> None:
        base, folder = str(self.base_model), export.with_name(ADAPTER)
        was, now = vars(loading.load_config(base)), vars(self.model.config)
        changed = [name for name in now if now[name] != was[name] and name not in LEFT_TO_THE_USER]
        if naming.family is None:
            say("there is no adapter for PEFT, as transformers has no class for this model")
        elif changed:
            say(f"there is no adapter for PEFT, as one cannot change its base's {changed[0]}")
        else:
            self.world.gather(None)  # NCCL would not wait as long as the check may take
            tensors, settings = gather_adapter(self.engine.stage, naming, self.engine.fetch)
            if self.world.rank > 0:
                return
            is_run = (Path(base).expanduser() / "run.json").exists()
            settings["base_model_name_or_path"] = str(Path(base, "model")) if is_run else base
            folder.mkdir(exist_ok=True)
            for path in (path for pattern in ALSO_IN_ADAPTER for path in export.glob(pattern)):
                shutil.copy(path, folder)
            save_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
            write_json(folder / "adapter_config.json", settings)
            say(f"wrote the same change as an adapter for PEFT, in {folder}")

    @property
    def fits_again(self) -> bool:
        """Whether rank 0 has the memory to load the export."""
        return 8 * sum(param.numel() for param in self.model.parameters()) <= host_memory()

    def _check(self, folder: Path, tokenizer: Tokenizer) -> None:
        """No rank has all the logits, so each token's loss is compared."""
        stage, tokens = self.engine.stage, exports.check_tokens(self.model, tokenizer)
        ids, length = tokens.numpy()[None], len(tokens) - 1
        rows = Rows(ids[:, :-1], ids[:, 1:] < 0, ids[:, 1:], np.ones((1, length)))
        # Activations in fp32. The weights may still be in bf16, here or in the export.
        tolerance = 1e-3 if stage.backend.dtype == torch.float32 else 0.2
        stage.backend = stage.backend._replace(dtype=torch.float32)
        live, _ = self.engine.scores(rows, BatchShape(1, length, (length,)))
        if not self.fits_again:
            say(f"exported to {folder}, unchecked, as it is too large to load again here")
        elif self.world.rank == 0:
            logits, through = exports.reloaded_logits(folder, self.model, tokens)
            reloaded = F.cross_entropy(logits[:-1], tokens[1:], reduction="none").numpy()
            exports.require_close(folder, np.abs(reloaded - live).mean(), tolerance, through)


def remove_adapter(run_folder: Path) -> None:
    """One from --exit_steps would pass for the final one. Its configuration goes first."""
    for name in ("adapter_config.json", "adapter_model.safetensors", *ALSO_IN_ADAPTER):
        (run_folder / ADAPTER / name).unlink(missing_ok=True)
    with suppress(OSError):  # there is none, or it holds the user's own files too
        (run_folder / ADAPTER).rmdir()
