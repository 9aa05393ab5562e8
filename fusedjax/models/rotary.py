"""Where a pickled model or config may look for `Rotary`."""

from fusedjax._core.rotary import Rotary

__all__ = ["Rotary"]
