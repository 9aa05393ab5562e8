"""What the examples share: their flags, their data, and saving a run as it goes."""
