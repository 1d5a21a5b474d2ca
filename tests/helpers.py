import json
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

import forks
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

import ops
import predict
import train_mlm
import train_ul2
from data import BatchShape, Rows
from lmsprint.devices import World
from lmsprint.errors import clean_exit
from lmsprint.hf.configs import KBERT, checked
from lmsprint.tasks.initial_values import initialised
from model import ModelConfig, StepOptions

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
ROUNDING = 2e-4  # of a loss near 5, once a few steps of Muon have magnified fp32's errors
CPU = World(torch.device("cpu"))
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="../shared/data is absent")

PAIRS = ["red fox", "old mill", "deep river", "green field", "stone bridge", "winter night"]
VERBS = ["crosses", "watches", "follows", "hides", "remembers"]


def documents(count, seed=0):
    """Prose in which a word's neighbour gives it away."""
    rng = random.Random(seed)

    def sentence():
        return f"The {rng.choice(PAIRS)} {rng.choice(VERBS)} the {rng.choice(PAIRS)}."

    return [" ".join(sentence() for _ in range(rng.choice([1, 2, 5, 25]))) for _ in range(count)]


def reviews(count, seed=0):
    """(text, label) rows, whose label is the one that goes with the last word."""
    rng, ends = random.Random(seed), {"calm": "mill", "wild": "fox", "wet": "river"}
    labels = [rng.choice(list(ends)) for _ in range(count)]
    return [
        (" ".join([*rng.choices(VERBS, k=rng.randint(3, 9)), ends[label]]), label)
        for label in labels
    ]


def write_tsv(path, rows, header=("text", "label")):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def write_squad(path, count, seed=0, impossible=True):
    """The answer is the deep river, wherever the context has one."""
    rng, paragraphs = random.Random(seed), []
    for i in range(count):
        words = rng.choices([*VERBS, "old mill", "red fox"], k=rng.randint(4, 30))
        if not impossible or rng.random() < 0.6:
            words.insert(rng.randrange(len(words)), "deep river")
        context = " ".join(["The", *words]) + "."
        at = context.find("deep river")
        answers = [{"text": "deep river", "answer_start": at}] if at >= 0 else []
        qa = {"id": f"q{i}", "question": "The fox?", "answers": answers, "is_impossible": at < 0}
        paragraphs.append({"context": context, "qas": [qa]})
    path.write_text(
        json.dumps({"version": "v2.0", "data": [{"title": "t", "paragraphs": paragraphs}]})
    )
    return path


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_shard(path, tokens, magic=20240520, version=1, dtype="<u2"):
    """As modded-nanogpt's format is described, independently of our writer."""
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return path


def run_main(script, *words):
    return script.main([str(word) for word in words])


def predicted(capsys, *flags):
    capsys.readouterr()
    run_main(predict, *flags)
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def refusal(capsys, script, *words):
    """The one message with which a script ends with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop, clean_exit():
        run_main(script, *words)
    out, err = capsys.readouterr()
    assert (stop.value.code, out) == (2, ""), err
    (message,) = [line for line in err.splitlines() if line.startswith("error: ")]
    return message


def command(script, *words, ranks=None):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(launcher if ranks else []), str(ROOT / script), *map(str, words)]


def launch(script, *words, ranks=None, env=None, status=0, cwd=None, torchrun=False, fresh=False):
    """Without `torchrun` or `fresh`, the script and its ranks are forks, which start at once."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    line = command(script, *words, ranks=ranks)
    if ranks and not torchrun:
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
        env |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        line = command("tests/forked_ranks.py", ranks, ROOT / script, *words)
    if torchrun or fresh:
        done = subprocess.run(line, capture_output=True, text=True, env=env, cwd=cwd, timeout=600)
    else:
        done = forks.run(line[1:], env, cwd, timeout=600)
    assert done.returncode == status, done.stderr[-9000:]
    return done


def compile_afresh_with(backend, monkeypatch):
    """Empties torch.compile's caches and counters, and gives it a backend that is quick to run."""
    torch.compiler.reset()
    counters.clear()
    usual = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **more: usual(f, backend=backend, **more))


def losses(folder, name="train_loss"):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[name]) for line in lines if name in line]


def exported_weights(folder):
    return load_file(folder / "model" / "model.safetensors")


def random_model(dtype=torch.float32, **settings):
    """No weight is zero or one, so that every part shows in the output."""
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=64, num_layers=4, model_dim=32, num_attention_heads=2, intermediate_dim=48
    )
    model = initialised(kbert_config(**sizes | settings)).to(dtype)
    with_backend(model, dtype=dtype)
    for param in model.parameters():
        param.data += 0.15 * torch.randn_like(param)
    return model


def random_rows(scored_per_row, length=48, vocab=64):
    rng = np.random.default_rng(0)
    tokens, labels = rng.integers(vocab, size=(2, len(scored_per_row), length))
    weights = np.arange(length) < np.array(scored_per_row)[:, None]
    return Rows(tokens, rng.random(tokens.shape) < 0.05, labels, weights.astype(np.float32))


def as_batches(rows, rows_per_batch):
    length = rows.tokens.shape[1]
    return BatchShape(rows_per_batch, length, (length,)).batches(rows)


def bounds(lengths):
    """doc_start and doc_stop."""
    lengths = torch.tensor(lengths)
    stop = lengths.cumsum(0)
    return (stop - lengths).repeat_interleave(lengths).int(), stop.repeat_interleave(lengths).int()


def allowed_pairs(lengths, window, causal=False):
    """The definition of the attention mask, as a dense matrix."""
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(len(document))[:, None] - torch.arange(len(document))
    allowed = (document[:, None] == document) & (distance.abs() < (window or len(document)))
    return allowed & (distance >= 0) if causal else allowed


def dense_attention(q, k, v, allowed):
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, allowed).transpose(0, 1)


def with_grads(function, *inputs):
    """The output, and the gradients of a fixed random projection of it."""
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    out = function(*inputs)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return [x.detach().double() for x in (out, *torch.autograd.grad(out, inputs, upstream))]


def chats(count, seed=0):
    """The reply to a pair's first word is its second. Some have a second turn, or a system's."""
    rng, made = random.Random(seed), []
    for i in range(count):
        messages = [{"role": "system", "content": "The mill watches."}] * (i % 5 == 0)
        for _ in range(1 + (i % 3 == 0)):
            first, second = rng.choice(PAIRS).split()
            asked = " ".join([*rng.choices(VERBS, k=rng.randint(1, 6)), first])
            messages += [
                {"role": "user", "content": asked},
                {"role": "assistant", "content": second},
            ]
        made.append({"messages": messages})
    return made


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_indexed(prefix, sequences, dtype="<u2", code=8):
    """As Megatron's format is described, independently of our reader."""
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    borders = np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(
        header + lengths.tobytes() + offsets.tobytes() + borders.tobytes()
    )
    Path(f"{prefix}.bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return prefix


def kbert_config(**settings):
    """KBERT's model has most of the switches on."""
    return checked(ModelConfig(**KBERT | settings))


def with_backend(model, **changes):
    model.backend = model.backend._replace(**changes)
    return model


def loss_of(model, batch, options=None, aux_weight=0.0):
    """The recipes' own training loss."""
    if model.encoder:
        return train_ul2.training_loss(model, batch, options or StepOptions(), aux_weight)
    return train_mlm.training_loss(model, batch, options or StepOptions())


def layout_of(doc_start, doc_stop, window, max_window=None, causal=False, flex=False):
    window = window or 10**6
    if flex:
        return ops.flex_layout(doc_start, doc_stop, window, causal)
    return ops.blocked_layout(doc_start, doc_stop, window, max_window or window, causal)
