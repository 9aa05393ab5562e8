"""Attention, in cuDNN, Triton and XLA."""
