"""Olmo 3."""
