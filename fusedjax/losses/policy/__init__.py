"""Policy-gradient losses: the GRPO family."""
