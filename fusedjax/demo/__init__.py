"""Short training runs that show the package at work. Run `python -m fusedjax.demo`."""
