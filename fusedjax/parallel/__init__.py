"""Work that spans the devices of a mesh."""

from fusedjax.parallel._ulysses import ulysses

__all__ = ["ulysses"]
