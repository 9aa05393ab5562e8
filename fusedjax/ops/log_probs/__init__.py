"""The softmax of logits that are already in memory."""
