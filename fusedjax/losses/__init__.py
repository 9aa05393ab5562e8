"""The head and the losses on top of it. The public ones are exported from `fusedjax`."""
