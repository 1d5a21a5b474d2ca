"""Small models of every family, saved by transformers as released ones are."""

import json

import tokenizers
import torch

from lmsprint.decoder_tokenizer import DecoderTokenizer

BERT_PAIR, ROBERTA_PAIR = "[CLS] $A [SEP] $B:1 [SEP]:1", "[CLS] $A [SEP] [SEP] $B [SEP]"
SIZES = dict(num_hidden_layers=3, hidden_size=32, num_attention_heads=4)
GATED = dict(SIZES, intermediate_size=44, num_key_value_heads=2)
LLAMA3 = dict(
    rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
DECODERS = {
    "gpt": ("gpt2", dict(n_layer=3, n_embd=32, n_head=4, n_positions=160)),
    "llama": ("llama", GATED),
    "llama3": ("llama", dict(GATED, rope_parameters=LLAMA3, head_dim=16)),
    "codellama": (
        "llama",
        dict(GATED, rope_parameters=dict(rope_type="linear", rope_theta=1e6, factor=2.0)),
    ),
    "mistral": ("mistral", dict(GATED, sliding_window=4)),
    "gemma": ("gemma", dict(GATED, head_dim=12)),
    "qwen2": ("qwen2", GATED),
    "qwen3": ("qwen3", dict(GATED, head_dim=12, rms_norm_eps=0.01)),
    "falcon-7b": ("falcon", SIZES),
    "falcon-40b": ("falcon", dict(SIZES, new_decoder_architecture=True, num_kv_heads=2)),
    "falcon-11b": (
        "falcon",
        dict(SIZES, new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1),
    ),
    "falcon-serial": ("falcon", dict(SIZES, multi_query=False, parallel_attn=False, bias=True)),
}


def save_decoder(folder, name, tokenizer, dtype=torch.float32, **settings):
    """Every weight is large and random, the norms' gains too. It is saved in several files."""
    import transformers

    kind, own = DECODERS[name]
    ids = dict(vocab_size=tokenizer.size, bos_token_id=1, eos_token_id=2, pad_token_id=None)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ids | own | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for param in model.parameters():
        param.data += 0.15 * torch.randn_like(param)
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB")
    DecoderTokenizer.for_new_model(tokenizer).save(folder)
    return folder


def save_encoder(folder, family, tokenizer, head="ForMaskedLM", **settings):
    """A BERT or a RoBERTa of 40 positions, with large random weights. Returns the model."""
    import transformers

    own = dict(vocab_size=tokenizer.size, intermediate_size=44, max_position_embeddings=40)
    if family != "bert":
        own |= dict(type_vocab_size=1, max_position_embeddings=41)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | own | settings, pad_token_id=0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for param in model.parameters():
        param.data += 0.15 * torch.randn_like(param)
    model.save_pretrained(folder)
    save_framed(folder, tokenizer, BERT_PAIR if family == "bert" else ROBERTA_PAIR)
    return model.eval()


def save_framed(folder, tokenizer, pair):
    """Our made-up tokenizer, under the class of transformers that takes a file as it stands."""
    inner = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", pair, [(x, inner.token_to_id(x)) for x in ("[CLS]", "[SEP]")]
    )
    inner.save(str(folder / "tokenizer.json"))
    names = ["input_ids", *["token_type_ids"] * (":1" in pair), "attention_mask"]
    settings = {f"{role}_token": token for role, token in tokenizer.special.items()}
    settings |= dict(tokenizer_class="PreTrainedTokenizerFast", model_input_names=names)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def in_transformers(folder):
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, trust_remote_code=True).eval()
