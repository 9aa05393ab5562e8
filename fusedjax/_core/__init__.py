"""Argument checks, dtypes, masks, shared formulas and the choice of implementation."""
