"""The weight of a term that may be off."""

from torch import Tensor

from torch_ref.losses.head import Scalar


def unless_zero(weight: Scalar | None) -> Scalar | None:
    """Returns `None` for a Python 0. A tensor keeps its term, since it may want a gradient."""
    return weight if isinstance(weight, Tensor) or weight else None
