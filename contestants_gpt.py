"""What bench.py measures for train_mup.py: our recipe, and transformers' GPT-2 of its shape."""

from collections.abc import Mapping
from typing import Any

import torch

import train_mup
from contestants import Recipe, as_words, interleaved, require_transformers, update_peer
from corpus import Corpus
from data import plan_steps, share
from errors import say
from optim import Optimizer
from runtime import World
from warmup import describe_path, warm_up

RATE = 1e-4


class OursGpt(Recipe):
    def __init__(self, settings: Mapping[str, Any], corpus: Corpus, world: World):
        self.flags, config = train_mup.configure(as_words(settings))
        self.objective = objective = train_mup.Objective(self.flags, corpus)
        self.model, self.world = train_mup.new_model(config, objective).to(world.device), world
        self.plan = plan_steps(self.flags, objective.reader.rows_per_epoch)
        self.num_steps = len(self.plan)
        self.optimizer = Optimizer(self.model, self.flags, self.num_steps, world)
        self.shape = warm_up(
            self.optimizer, self.flags, self.flags, objective.shape, objective.options(0)
        )
        self.path = describe_path(self.model)
        self.steps = train_mup.training_steps(objective, self.plan, 0, self.shape, world)

    def flops_per_token(self) -> float:
        return self.objective.flops_per_token(self.model)


class Gpt2:
    """On the same rows and micro-batches as ours, with fused AdamW and no dropout or cache."""

    def __init__(self, ours: OursGpt, attention: str, compiled: bool):
        transformers, shape = require_transformers(), ours.model.config
        self.ours, self.device, self.num_steps, self.taken = (
            ours,
            ours.world.device,
            ours.num_steps,
            0,
        )
        self.bf16 = ours.model.compute_dtype == torch.bfloat16
        config = transformers.GPT2Config(
            vocab_size=shape.vocab_size,
            n_positions=shape.learned_positions,
            n_embd=shape.model_dim,
            n_layer=shape.num_layers,
            n_head=shape.num_attention_heads,
            activation_function="gelu_pytorch_tanh",  # its fused spelling
            use_cache=False,
            **dict.fromkeys(["embd_pdrop", "resid_pdrop", "attn_pdrop"], 0.0),
            **dict.fromkeys(["bos_token_id", "eos_token_id"]),
        )
        auto = transformers.AutoModelForCausalLM
        self.model = auto.from_config(config, attn_implementation=attention).to(self.device)
        self.model.loss_type = "ForCausalLM"
        if compiled:
            self.model.compile(dynamic=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)
        how = "compiled" if compiled else "uncompiled"
        self.path = f"{'bf16' if self.bf16 else 'fp32'}, {how}, {attention} attention"
        self.step()  # warm-up

    def step(self) -> int:
        ours = self.ours
        rows = share(ours.plan[self.taken], ours.world)
        text = torch.from_numpy(ours.objective.reader.read(rows)[:, :-1])
        for ids in text.to(self.device, non_blocking=True).split(ours.shape.rows):
            with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
                loss = self.model(input_ids=ids, labels=ids).loss
            (loss * len(ids) / len(rows)).backward()
        update_peer(self.optimizer, RATE, self.taken, self.num_steps)
        self.taken += 1
        return text.numel()

    def held_bytes(self) -> int:
        return 3 * sum(p.nbytes for p in self.model.parameters())


def fastest_gpt2(ours: OursGpt, may_compile: bool) -> Gpt2:
    kinds = ["sdpa", "eager"] if ours.world.device.type == "cpu" else ["sdpa"]
    peers = [Gpt2(ours, kind, compiled) for kind in kinds for compiled in {False, may_compile}]
    times = interleaved({peer: peer.step for peer in peers}, ours.world, 2)
    for peer in peers:
        say(f"peer, {peer.path}: {min(times[peer]):.3f} s a step")
    return min(peers, key=lambda peer: min(times[peer]))
