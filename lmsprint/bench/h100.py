"""Makes this process believe that it has an H100, so that torch.compile writes real CUDA code.

It patches private names for good, and must run before torch is imported.
"""

import ctypes
import importlib.util
import os
import subprocess
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Autograd asks C++ whether CUDA is there, and for a guard that switches between devices.
STAND_IN = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
namespace at {
struct Pretended : CUDAHooksInterface {
  Pretended(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, Pretended)
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<kCUDA>)
}
"""
PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    total_memory=81_559 * 2**20,
    L2_cache_size=50 * 2**20,
    regs_per_multiprocessor=65_536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block_optin=232_448,
    shared_memory_per_multiprocessor=233_472,
)


def always(answer: Any) -> Any:
    return lambda *_, **__: answer


def build_stand_in(folder: Path) -> Path:
    """Once for each version of torch."""
    library = folder / f"pretend-cuda-{metadata.version('torch')}.so"
    if not library.exists():
        spec = importlib.util.find_spec("torch")
        assert spec and spec.origin
        home, partial = Path(spec.origin).parent, library.with_suffix(f".{os.getpid()}")
        places = f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-o", str(partial)
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", *places]
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(command, input=STAND_IN, text=True, check=True)
        partial.replace(library)
    return library


def pretend(stand_in: str) -> None:
    """LD_LIBRARY_PATH must lead to torch's libraries."""
    ctypes.CDLL(stand_in)
    import torch
    import triton

    answers = {
        "is_available": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_properties": PROPERTIES,
        "get_rng_state": torch.zeros(16),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "set_rng_state", "synchronize"], None),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, always(answer))
    driver = SimpleNamespace(
        get_current_target=always(triton.backends.compiler.GPUTarget("cuda", 90, 32)),
        get_current_device=always(0),
        get_current_stream=always(0),
    )
    triton.runtime.driver.set_active(driver)
    torch.autograd.set_multithreading_enabled(False)
    _run_generated_code_on_fake_tensors()


def _run_generated_code_on_fake_tensors() -> None:
    import torch
    from torch._inductor import config
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.runtime import triton_helpers
    from torch._subclasses import fake_tensor

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, call: Any, _: Any, args: Any = (), named: Any = None) -> Any:
            moved = {"device": torch.device("cpu")} if "device" in (named or {}) else {}
            return call(*args, **(named or {}) | moved)

    def fold_on_cpu(graph: Any, fold: Any = joint_graph.constant_fold_uniform_value) -> None:
        with OnCpu():  # this pass computes real values
            fold(graph)

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    def reinterpret(x: torch.Tensor, size: Any, stride: Any, offset: int = 0) -> torch.Tensor:
        return x.as_strided(size, stride, x.storage_offset() + offset)

    guards = torch._C._dynamo.guards
    for owner, name, value in [
        (config, "compile_threads", 1),
        (config, "fx_graph_cache", False),  # every kernel must be seen as it is written
        (config, "autotune_local_cache", False),
        (config, "shape_padding", False),  # which is chosen by timing
        (joint_graph, "constant_fold_uniform_value", fold_on_cpu),
        (fake_tensor.FakeTensorMode, "avoid_device_init", True),
        (fake_tensor, "init_gpu_context", always(None)),
        (triton_helpers, "set_driver_to_gpu", always(None)),
        (torch.Tensor, "pin_memory", lambda x: x),
        (torch._C, "_cuda_getCurrentRawStream", always(0)),
        (guards, "_empty_strided_cuda", allocate),
        (guards, "_reinterpret_tensor", reinterpret),
        (guards, "copy_if_misaligned", lambda x: x),
    ]:
        setattr(owner, name, value)
