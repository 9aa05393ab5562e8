"""The head and the losses."""
