import pytest
import torch
from helpers import kbert_config
from torch.testing import assert_close

from lmsprint.tasks.initial_values import initialised


@pytest.mark.parametrize("init", ["uniform", "t5", "gpt2", "torch"])
@pytest.mark.parametrize("use_mup", [False, True])
def test_copying_adds_half_the_identity_to_any_initial_values(init, use_mup):
    sizes = dict(vocab_size=64, num_layers=1, model_dim=32, num_attention_heads=2)
    settings = sizes | dict(causal=True, encoder_layers=1, init=init, use_mup=use_mup)
    blocks = []
    for copies in (False, True):
        torch.manual_seed(0)
        blocks += initialised(kbert_config(**settings, copy_tokens=copies)).blocks
    for name in ("attention.output.weight", "cross.output.weight"):
        plain, copying = (block.get_parameter(name) for block in blocks)
        assert_close(copying - plain, torch.eye(32) / 2)
