"""Large decoders: FSDP2, tensor and pipeline parallelism, LoRA, Megatron-LLM's flags."""
