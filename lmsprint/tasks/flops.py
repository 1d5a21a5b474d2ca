"""The FLOPs of a model's matmuls, forward and backward, for MFU. Attention scores that are masked
out, and logits that a sampled softmax skips, do not count."""

from model import Linear, StepOptions, Transformer


def _in_blocks(stack: Transformer, length: float, windows: dict[str, int] | None = None) -> float:
    """Multiply-adds for each token, in documents of this length. Of cross-attention, only its
    queries and its output count here."""
    config, count = stack.config, 0.0
    for name, module in stack.blocks.named_modules():
        if isinstance(module, Linear) and not name.endswith(("cross.key", "cross.value")):
            visits = config.topk_experts / config.num_experts if ".experts." in name else 1
            count += visits * module.weight.numel()
    for kind in config.layer_kinds:
        window = min(config.window(kind, windows), length)
        pairs = 2 * window - 1 - window * (window - 1) / length
        pairs = (pairs + 1) / 2 if config.causal else pairs
        count += 2 * config.num_attention_heads * config.head_dim * pairs
    return count + (stack.neighbour_mix.maps.weight.numel() if stack.neighbour_mix else 0)


def _in_head(model: Transformer, options: StepOptions) -> int:
    """Multiply-adds for each target."""
    sample, width = options.vocab_sample, model.config.model_dim
    logits = len(sample.ids if sample else (model.head or model.embedding).weight)
    return width * (logits + width * model.config.head_projection)


def flops_per_token(
    model: Transformer, target_share: float, document_length: float, options: StepOptions
) -> float:
    """For an encoder or a decoder. After the last attention, only targets are computed."""
    last = model.blocks[-1]
    at_targets = sum(p.numel() for p in (last.attention.output.weight, *last.mlp.parameters()))
    everywhere = _in_blocks(model, document_length, options.windows) - at_targets
    return 6 * (everywhere + target_share * (at_targets + _in_head(model, options)))


def flops_per_pair(
    model: Transformer, source_length: float, target_length: float, options: StepOptions
) -> float:
    """For one example of an encoder-decoder."""
    assert model.encoder is not None
    config, heads = model.config, model.config.num_attention_heads
    keys = config.model_dim * (config.kv_heads or heads) + heads * target_length
    layers = sum(block.cross is not None for block in model.blocks)
    cross_attention = 2 * layers * config.head_dim * keys
    source = _in_blocks(model.encoder, source_length) + cross_attention
    target = _in_blocks(model, target_length) + _in_head(model, options)
    return 6 * (source_length * source + target_length * target)
