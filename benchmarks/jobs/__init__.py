"""Whole training steps, AdamW included, beside stock Flax and transformers."""
