"""Losses on preferred and rejected answers: DPO and its kin."""
