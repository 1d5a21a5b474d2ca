"""Each task's examples and metrics; validation; generation."""
