"""Families as tables; import, export and transformers' wrapper."""
