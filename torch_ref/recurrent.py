"""The gated delta rule and its convolution, a token at a time."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torch_ref.packing import Packing
from torch_ref.precision import widen

# From a row's index, a token's and the state before it, to its output and the state after it.
_Step = Callable[[tuple[int, ...], int, Tensor], tuple[Tensor, Tensor]]


def causal_conv1d(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    segment_ids: Tensor | None = None,
    state: Tensor | None = None,
    packing: Packing | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the depthwise convolution of each sequence, and its last `width - 1` inputs."""
    wide = widen(x, kernel, bias, state)

    def step(row: tuple[int, ...], t: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([earlier, wide[row][t, None]])
        y = (window * kernel[:, 0]).sum(0) + (0 if bias is None else bias)
        return (functional.silu(y) if activation == "silu" else y), window[1:]

    if state is None:
        state = x.new_zeros((*x.shape[:-2], len(kernel) - 1, x.shape[-1]))
    if packing is not None:
        return _walk_trees(step, torch.zeros_like(wide), state.to(wide.dtype), packing).to(
            x.dtype
        ), None
    y, last = _walk(step, torch.zeros_like(wide), state.to(wide.dtype), x.shape[:-1], segment_ids)
    return y.to(x.dtype), last.to(torch.promote_types(x.dtype, state.dtype))


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = True,
    segment_ids: Tensor | None = None,
    state: Tensor | None = None,
    packing: Packing | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns each token's output, and the state after each row's last sequence."""
    wide = widen(value, query, key, log_decay, beta, state)
    heads, key_dim = value.shape[-2], key.shape[-1]
    factor = 1 / math.sqrt(key_dim) if scale is None else scale

    def for_each_value_head(x: Tensor) -> Tensor:
        x = x.to(wide.dtype).repeat_interleave(heads // len(x), 0)[..., None]
        return x / torch.sqrt(x.square().sum(1, keepdim=True) + 1e-6) if normalize_qk else x

    def step(row: tuple[int, ...], t: int, memory: Tensor) -> tuple[Tensor, Tensor]:
        q, k = for_each_value_head(query[row][t]), for_each_value_head(key[row][t])
        memory = memory * log_decay[row][t].to(wide.dtype).exp()[:, None, None]
        error = wide[row][t] - (k * memory).sum(1)
        memory = memory + k * (beta[row][t][:, None] * error)[:, None]
        return factor * (q * memory).sum(1), memory

    if state is None:
        state = wide.new_zeros((*value.shape[:-3], heads, key_dim, value.shape[-1]))
    dtype = torch.promote_types(torch.result_type(query, key), value.dtype)
    if packing is not None:
        return _walk_trees(step, torch.zeros_like(wide), state.to(wide.dtype), packing).to(
            dtype
        ), None
    output, last = _walk(
        step, torch.zeros_like(wide), state.to(wide.dtype), value.shape[:-2], segment_ids
    )
    return output.to(dtype), last


def _walk_trees(step: _Step, outputs: Tensor, zeros: Tensor, packing: Packing) -> Tensor:
    """Fills `outputs`. Each token goes on from the state that its parent left."""
    for row, parents in enumerate(packing.parents.tolist()):
        states = {-1: zeros[row]}
        for t in (t for t, end in enumerate(packing.ends[row].tolist()) if end >= 0):
            outputs[row, t], states[t] = step((row,), t, states[parents[t]])
    return outputs


def _walk(
    step: _Step, outputs: Tensor, first: Tensor, tokens: tuple[int, ...], segment_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Fills `outputs`, skipping padding. Each sequence but a row's first starts from zeros."""
    last = first.clone()
    for row in itertools.product(*map(range, tokens[:-1])):
        ids = [1] * tokens[-1] if segment_ids is None else segment_ids[row].tolist()
        state, has_begun = first[row], False
        for t in (t for t, segment in enumerate(ids) if segment):
            if has_begun and ids[t] != ids[t - 1]:
                state = torch.zeros_like(state)
            outputs[(*row, t)], state = step(row, t, state)
            has_begun = True
        last[row] = state
    return outputs, last
