import os
import socket
import subprocess
import sys
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT

from lmsprint import devices
from lmsprint.devices import start_world
from lmsprint.errors import InputError, RunError


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_a_gpu_that_torch_cannot_use_is_an_error(tmp_path, monkeypatch):
    script(tmp_path / "nvidia-smi", "echo 'NVIDIA H100, 550.54'")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert devices.choose_device().type == "cpu"  # the tests hide all GPUs on purpose
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(InputError, match=r"NVIDIA H100, 550.54.*cannot use"):
        devices.choose_device()


def test_a_gpu_rank_sets_its_device_first_and_waits_outside_nccl(monkeypatch):
    calls = Mock()
    for name, value in dict(
        is_available=lambda: True, device_count=lambda: 4, set_device=calls.set_device
    ).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(devices, "dist", calls)
    for name, value in dict(RANK=7, LOCAL_RANK=3, WORLD_SIZE=8, LOCAL_WORLD_SIZE=4).items():
        monkeypatch.setenv(name, str(value))
    with devices.start_world() as world:
        world.gather("anything")
    device, (first, second, third, fourth, _) = torch.device("cuda", 3), calls.mock_calls
    assert first == ("set_device", (device,), {})
    assert second == ("init_process_group", ("nccl",), {"device_id": device})
    assert third.kwargs["backend"] == "gloo" and third.kwargs["timeout"] > timedelta(hours=12)
    assert fourth.kwargs["group"] is calls.new_group.return_value
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(InputError, match="--nproc_per_node=4"):
        devices.choose_device()


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_bf16_is_judged_by_compute_capability(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.has_fast_bf16(torch.device("cuda")) == expected


def test_the_compile_cache_is_not_under_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setattr(devices.tempfile, "tempdir", str(tmp_path))
    devices.keep_compile_caches_on_node()
    assert os.environ.pop("TRITON_CACHE_DIR").startswith(str(tmp_path))


def speedrun_on_pretended_gpus(folder, driver="580.65, 9.0", gpus=8, headers=True, **env):
    for name in ("speedrun.sh", "install.sh", "pyproject.toml"):
        (folder / name).write_bytes((ROOT / name).read_bytes())
        (folder / name).chmod(0o755)
    script(folder / "bin/nvidia-smi", f"echo '{driver}'")
    script(folder / "bin/gcc", "")
    script(folder / ".venv/bin/pip", 'echo pip "$@"')
    script(
        folder / ".venv/bin/python",
        f'case "$2" in "import torch") exit 1;; *device_count*) echo {gpus};; '
        '*sysconfig*) echo .;; *) echo "$@";; esac',
    )
    if headers:
        (folder / "Python.h").touch()
    path = f"{folder}/bin:{os.environ['PATH']}"
    env = os.environ | dict(PATH=path, PYTHON=sys.executable, CUDA_VISIBLE_DEVICES="0", CC="") | env
    line = ["./speedrun.sh", "--seed", "1"]
    return subprocess.run(line, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("lacking", "said"), [({"CC": "no-such-cc"}, "a C compiler"), ({"headers": False}, "Python.h")]
)
def test_a_gpu_without_what_triton_needs_is_refused_before_any_download(tmp_path, lacking, said):
    done = speedrun_on_pretended_gpus(tmp_path, **lacking)
    assert done.returncode == 2 and said in done.stderr and "pip" not in done.stderr
    assert speedrun_on_pretended_gpus(tmp_path, **lacking, CUDA_VISIBLE_DEVICES="").returncode == 0


@pytest.mark.parametrize(
    ("driver", "gpus", "build"),
    [
        ("550.54.15, 9.0", 8, "/cu126"),
        ("570.1, 12.0", 1, "/cu128"),
        ("580.65, 9.0", 1, "torch==2.13.0 triton==3.7.*; sys_platform == 'linux'"),
        ("580.65, 7.0", 1, "/cu126"),  # a V100
        ("580.65, 6.1", 1, "/cu126"),
        ("580.65, 8.0\n580.65, 7.0", 8, "/cu126"),
        ("580.65, 7.5", 1, "torch==2.13.0 triton==3.7.*; sys_platform == 'linux'"),
        ("580.65, 12.0", 1, "torch==2.13.0 triton==3.7.*; sys_platform == 'linux'"),
    ],
)
def test_speedrun_installs_a_torch_for_the_driver_and_uses_every_gpu(tmp_path, driver, gpus, build):
    done = speedrun_on_pretended_gpus(tmp_path, driver, gpus)
    assert done.returncode == 0 and f"{build}\n" in done.stderr
    assert ("--nproc_per_node=8" in done.stdout) == (gpus == 8) and done.stdout.endswith(
        "train_mlm.py --seed 1\n"
    )


def test_nodes_that_cannot_meet_over_gloo_are_told_the_cure(monkeypatch, capsys):
    def refused(*_, **__):
        raise RuntimeError("Gloo connectFullMesh failed with connect [127.0.1.1]:1: refused")

    for name, value in dict(WORLD_SIZE="4", LOCAL_WORLD_SIZE="2").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    monkeypatch.setattr(torch.distributed, "init_process_group", refused)
    with pytest.raises(RunError, match="set GLOO_SOCKET_IFNAME"), start_world():
        pass
    assert "loopback address; if nothing follows, set GLOO_SOCKET" in capsys.readouterr().err
