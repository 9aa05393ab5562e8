"""Attention from one new token in each slot to keys and values that lie in pages."""
