"""What `python -m fusedjax` runs."""
