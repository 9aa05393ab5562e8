"""Divergences between two arrays of logits."""
