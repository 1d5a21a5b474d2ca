"""Devices, ranks and the collectives between them."""

import ctypes
import gc
import getpass
import os
import platform
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lmsprint.errors import InputError, RunError, say

Value = TypeVar("Value")
IMPORTED_AT = time.monotonic()

# Dense bf16 TFLOP/s from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


@dataclass(frozen=True)
class World:
    """This process's place in a run. With no launcher it is rank 0 of 1, and needs no group."""

    device: torch.device
    rank: int = 0
    size: int = 1
    # Collectives on the host go over gloo, with a timeout that outlasts downloads and compilation.
    host_group: Any = None

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It doubles as a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def all(self, condition: bool) -> bool:
        return all(self.gather(condition))

    def vote(self, *conditions: bool) -> Callable[[], list[bool]]:
        """Starts an asynchronous OR of each condition over the ranks. The returned function waits
        for the result on the host, so it never synchronises with the GPU."""
        if self.size == 1:
            return lambda: list(conditions)
        votes = torch.tensor(conditions, dtype=torch.int32, device="cpu")
        handle: Any = dist.all_reduce(votes, group=self.host_group, async_op=True)

        def result() -> list[bool]:
            handle.wait()
            return [count > 0 for count in votes.tolist()]

        return result

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce in place. On a GPU the host does not wait for the result."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Any:
        """Starts summing `whole` over ranks into each rank's `part`. Returns a handle."""
        # Here and in `all_gather`, torch 2.11 has only the second name.
        start = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return start(part, whole, async_op=True)

    def all_gather(self, whole: Tensor, part: Tensor) -> Any:
        start = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return start(whole, part, async_op=True)

    def reduce(self, tensor: Tensor, owner: int) -> Any:
        """Starts summing `tensor` over ranks, in place on the rank `owner`. Returns a handle."""
        return dist.reduce(tensor, owner, async_op=True)

    def broadcast(self, tensor: Tensor, owner: int) -> Any:
        return dist.broadcast(tensor, owner, async_op=True)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self.all_gather(stacked.view(-1), tensor.contiguous().view(-1)).wait()
        return stacked

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.gather(None)


@contextmanager
def start_world() -> Iterator[World]:
    """Choose this rank's device and, under torchrun, join the other ranks."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    keep_compile_caches_on_node()
    device = choose_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # before NCCL starts, or every rank opens GPU 0
    else:
        tune_cpu()
    if size == 1:
        yield World(device)
        return
    with _reaching_other_nodes():
        if device.type == "cuda":
            dist.init_process_group("nccl", device_id=device)
        else:
            dist.init_process_group("gloo")
        host_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    yield World(device, rank, size, host_group)
    dist.destroy_process_group()  # not after an error: it would wait for the other ranks


@contextmanager
def _reaching_other_nodes() -> Iterator[None]:
    """gloo listens at the address that the host's name resolves to, which may be a loopback one."""
    advice = "set GLOO_SOCKET_IFNAME on every node to the interface that joins them, such as eth0"
    several_nodes = os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ["WORLD_SIZE"])
    if several_nodes and "GLOO_SOCKET_IFNAME" not in os.environ:
        with suppress(OSError):  # warn beforehand, since an unreachable rank just hangs
            if socket.gethostbyname(socket.gethostname()).startswith("127."):
                say(
                    f"warning: this host's name is a loopback address; if nothing follows, {advice}"
                )
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise RunError(f"the ranks cannot reach each other ({error}); {advice}") from None


def choose_device() -> torch.device:
    if torch.cuda.is_available():
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if ranks > gpus:
            raise InputError(
                f"{ranks} ranks on this node but {gpus} GPUs; use --nproc_per_node={gpus}"
            )
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (gpu := nvidia_gpu()):
        raise InputError(
            f"this machine has a GPU ({gpu}) that torch {torch.__version__} cannot use. Install a "
            "build that fits the driver, as ./speedrun.sh does, or set CUDA_VISIBLE_DEVICES= to "
            "train on the CPU"
        )
    return torch.device("cpu")


def nvidia_gpu() -> str | None:
    """The first GPU's name and driver, from nvidia-smi and not from torch."""
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.stdout.partition("\n")[0] if answer.returncode == 0 else None


def keep_compile_caches_on_node() -> None:
    """Triton's default is under the home folder, where nodes race on a network file system."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        user = str(os.getuid())
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(tempfile.gettempdir(), f"triton_{user}")))


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """The compiler makes millions of objects, and Python's garbage collector would add a third
    to its time by scanning them."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def usable_cores() -> int:
    """Slurm or taskset may allow this process fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def host_memory() -> int:
    """The machine's memory in bytes, or the container's if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def device_memory(device: torch.device) -> float:
    """What a rank may use. A tenth of a GPU's goes to CUDA's context, NCCL and fragmentation."""
    if device.type == "cuda":
        return 0.9 * torch.cuda.get_device_properties(device).total_memory
    return host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def tune_cpu() -> None:
    torch.set_flush_denormal(True)
    # Else compiled code sums an embedding's gradient in any order, and a resume is not exact.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Or each step page-faults anew."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)


def has_fast_bf16(device: torch.device) -> bool:
    """By the hardware: torch's own check also counts emulation, which is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def process_seconds() -> float:
    """Since this process began, imports included. Without /proc, since this file was imported."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return time.monotonic() - IMPORTED_AT
    began = int(stat.read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - began


def peak_flops(device: torch.device) -> float | None:
    name = device_name(device)
    return next((1e12 * peak for card, peak in PEAK_TFLOPS.items() if card in name), None)
