"""Qwen3.5, with its vision tower."""
