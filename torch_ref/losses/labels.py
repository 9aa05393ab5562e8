"""Next-token labels."""

import torch
from torch import Tensor


def shift_labels(
    tokens: Tensor, *, segment_ids: Tensor | None = None, where: Tensor | None = None
) -> Tensor:
    """Returns each position's next token, and -100 where there is none that counts."""
    labels = torch.full_like(tokens, -100, dtype=torch.long)
    for position in range(tokens.shape[-1] - 1):
        counted = torch.ones_like(tokens[..., position], dtype=torch.bool)
        if segment_ids is not None:
            here, following = segment_ids[..., position], segment_ids[..., position + 1]
            counted &= (here == following) & (here != 0)
        if where is not None:
            counted &= where[..., position + 1] != 0
        labels[..., position] = torch.where(counted, tokens[..., position + 1].long(), -100)
    return labels
