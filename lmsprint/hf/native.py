"""Whether model.py, which may have been edited, still computes what a family's class does."""

import importlib.util
from dataclasses import replace

import torch

from lmsprint.hf.added import added_names, listed
from lmsprint.hf.configs import head_class, task_fields
from lmsprint.hf.families import to_theirs
from lmsprint.hf.reload import transformers_logits
from lmsprint.hf.weights import Naming
from lmsprint.tasks.heads import document_logits, with_head
from model import Transformer
from ops import Backend


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def objection(model: Transformer, family: str) -> str | None:
    """Why the model cannot be exported as this family, if it cannot. An edit need not add a
    parameter, so model.py and transformers both run a narrow copy with random weights."""
    if not importlib.util.find_spec("transformers"):
        return f"transformers is not installed, so model.py cannot be compared with its {family}"
    c, head = model.config, head_class(model)
    tokens = torch.arange(24) + c.position_offset  # RoBERTa's padding id lies below the offset
    narrow = replace(
        c, vocab_size=24 + c.position_offset, model_dim=32, intermediate_dim=48,
        num_attention_heads=4, head_size=c.head_size and 8, local_window=5,
        kv_heads=c.kv_heads and min(2, c.kv_heads), learned_positions=c.learned_positions and 24,
        separator_id=int(tokens[9]),
    )  # fmt: skip
    stored = dict.fromkeys(["bos_token_id", "eos_token_id"]) | task_fields(model.task)
    stored |= to_theirs(narrow, family, head, dict(pad=0, cls=1, sep=2))
    edited = f"model.py is no longer transformers' {family}"
    try:
        import transformers

        torch.default_generator.manual_seed(0)
        ours = with_head(Transformer(narrow), model.task).double()
        ours.backend = Backend(torch.float64)
        if added := added_names(ours):
            return f"{edited}: it adds {listed(added)}"
        for param in ours.parameters():
            param.add_(torch.randn_like(param), alpha=0.2)
        config = transformers.AutoConfig.for_model(**stored)
        theirs = getattr(transformers, f"AutoModel{head}").from_config(config).double().eval()
        weights = Naming(ours).to_theirs(ours.get_parameter, torch.float64)
        theirs.load_state_dict(dict(weights), strict=False)  # tied weights are named only once
        types = {"token_type_ids": (tokens > narrow.separator_id).long()} if c.segments > 1 else {}
        expected = transformers_logits(theirs, tokens, **types)
        error = (document_logits(ours, tokens) - expected).norm() / expected.norm()
    except Exception as failure:  # an edit may fix a size or drop a weight; transformers may be old
        return f"comparing a narrow copy with transformers' {family} fails with {failure!r:.300}"
    return None if error < 1e-5 else f"{edited}: it computes other logits"
