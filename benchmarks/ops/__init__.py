"""One op or loss at a time, beside its peers."""
