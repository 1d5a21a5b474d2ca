"""A run: its folder, clock, logs, checkpoints and warm-up."""
