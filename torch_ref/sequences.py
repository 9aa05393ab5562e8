"""Sums over each sequence of a batch, packed or not."""

import itertools

import torch
from torch import Tensor

from torch_ref.tokens import divide


class Sequences:
    """The rows of a mask or, given `segment_ids`, each run of one id that is not 0."""

    def __init__(self, mask: Tensor, segment_ids: Tensor | None) -> None:
        ids = torch.ones_like(mask) if segment_ids is None else segment_ids
        self.counted = (mask != 0) & (ids != 0)
        self.spans: list[tuple[int | slice, ...]] = []
        for row in itertools.product(*map(range, mask.shape[:-1])):
            if segment_ids is None:
                self.spans.append((*row, slice(None)))
                continue
            start = 0
            for segment, run in itertools.groupby(ids[row].tolist()):
                stop = start + len(list(run))
                if segment != 0:
                    self.spans.append((*row, slice(start, stop)))
                start = stop

    def sum(self, values: Tensor) -> Tensor:
        """Gives each token the sum over its sequence's counted tokens, and padding 0."""
        values = torch.where(self.counted, values, 0)
        sums = values.clone()
        for span in self.spans:
            sums[span] = values[span].sum()
        return sums

    def mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean over its sequence's counted tokens."""
        return divide(self.sum(values), self.sum(torch.ones_like(values)))
