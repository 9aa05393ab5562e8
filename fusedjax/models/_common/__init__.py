"""The decoder, and what the families share. It imports no family."""
