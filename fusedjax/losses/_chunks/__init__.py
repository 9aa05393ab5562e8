"""The loops that run a head over chunks of tokens, and what they do to each chunk."""
