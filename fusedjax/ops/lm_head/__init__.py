"""The output projection and its softmax, a chunk of tokens at a time."""
