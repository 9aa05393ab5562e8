"""Mixtures of experts: their matmuls, and the loss that balances them."""
