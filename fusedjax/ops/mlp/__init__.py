"""A gated MLP as one op."""
