"""Runs a script in a fork of a process that has imported the libraries, which takes longer than
most runs do. None of our own modules is among them, so a script imports its own copies."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "torch._inductor.compile_fx",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
    ]
)


def run(words, env, cwd, timeout):
    """As subprocess.run of Python and `words`, with the output captured."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        fork = FORKS.Process(target=become, args=(words, env, cwd or os.getcwd(), outputs))
        fork.start()
        fork.join(timeout)
        fork.kill()
        said = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(words, fork.exitcode, *said)


def become(words, env, cwd, outputs):
    assert "model" not in sys.modules, "the fork server holds our modules"
    gc.freeze()  # or the collector would look over, and so copy, all that was imported
    gc.set_threshold(100_000)  # as in warm-up
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    if any(name.startswith("HF_") and env[name] != os.environ.get(name) for name in env):
        for name in list(sys.modules):  # these read their settings when they are imported
            if name.startswith(("huggingface_hub", "transformers")):
                del sys.modules[name]
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv = words
    sys.path.insert(0, str(Path(words[0]).parent))
    runpy.run_path(words[0], run_name="__main__")
