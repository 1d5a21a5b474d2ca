"""What bench.py measures for train_mup.py: our recipe, and transformers' GPT-2 of its shape."""

import torch

import train_mup
from data import share
from lmsprint.bench.contestants import Recipe, fastest_of, require_transformers, update_peer

RATE = 1e-4


class OursGpt(Recipe):
    script = train_mup


class Gpt2:
    """On the same rows and micro-batches as ours, with fused AdamW and no dropout or cache."""

    def __init__(self, ours: OursGpt, attention: str, compiled: bool):
        transformers, shape = require_transformers(), ours.model.config
        self.ours, self.device = ours, ours.world.device
        self.num_steps, self.taken = ours.num_steps, 0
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
    return fastest_of(peers, ours.world)
