"""What each fusedjax function computes, in plain PyTorch and any dtype up to float64.

The functions take fusedjax's arguments, less those that only change how the work is done.
They hold whole logits and leave the gradients to autograd.
"""

from torch_ref.cross_entropy import cross_entropy, linear_cross_entropy
from torch_ref.head import Head
from torch_ref.labels import shift_labels
from torch_ref.linear_loss import linear_loss
from torch_ref.log_probs import linear_log_probs, log_probs

__all__ = [
    "Head",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_loss",
    "log_probs",
    "shift_labels",
]
