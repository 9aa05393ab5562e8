"""Projections: with adapters, from 4-bit weights, and for the few rows of a decoding step."""
