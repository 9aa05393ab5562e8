"""Softmax attention, with all of a row's scores at once."""

import itertools
import math

import torch
from torch import Tensor

from torch_ref.packing import Packing
from torch_ref.precision import widen


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    segment_ids: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    packing: Packing | None = None,
) -> Tensor:
    """Returns each query's mean of the values that it sees, weighted by the softmax."""
    *batch, length, heads, head_dim = query.shape
    wide = widen(query, key, value, sinks).dtype
    distance = query.new_full((*batch, length, length), math.inf, dtype=torch.float32)
    for row in itertools.product(*map(range, batch)):
        if packing is not None:
            _along_paths(distance[row], packing.parents[row].tolist(), packing.ends[row].tolist())
        else:
            ids = [1] * length if segment_ids is None else segment_ids[row].tolist()
            _within_runs(distance[row], ids)
    is_seen = (distance.abs() < (window or math.inf)) & ((distance >= 0) | (not causal))
    is_real = is_seen.any(-1)[..., None, None]
    q, k, v = (
        torch.where(is_real, x, 0).to(wide).repeat_interleave(heads // x.shape[-2], -2)
        for x in (query, key, value)
    )
    scores = torch.einsum("...qnd,...knd->...qnk", q, k) * (scale or 1 / math.sqrt(head_dim))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    # Padding sees everything, so that its softmax is defined, and is then zeroed.
    scores = torch.where(is_seen[..., None, :] | ~is_real, scores, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None].to(wide).expand(*scores.shape[:-1], 1)], -1)
    output = torch.einsum("...qnk,...knd->...qnd", scores.softmax(-1)[..., :length], v)
    dtype = torch.promote_types(torch.result_type(query, key), value.dtype)
    return torch.where(is_real, output, 0).to(dtype)


def _within_runs(distance: Tensor, ids: list[int]) -> None:
    """Fills in how far each key lies before each query of its sequence."""
    start = 0
    for segment, run in itertools.groupby(ids):
        stop = start + len(list(run))
        if segment != 0:
            index = torch.arange(stop - start, device=distance.device)
            distance[start:stop, start:stop] = index[:, None] - index
        start = stop


def _along_paths(distance: Tensor, parents: list[int], ends: list[int]) -> None:
    """Fills in how many steps lead from each query up to each of its ancestors."""
    for token, (parent, end) in enumerate(zip(parents, ends, strict=True)):
        if parent >= 0:
            distance[token] = distance[parent] + 1
        if end >= 0:
            distance[token, token] = 0
