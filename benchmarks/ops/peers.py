"""The head's peers, Liger and Cut Cross-Entropy, and the float32 result that all must match."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
from cut_cross_entropy import linear_cross_entropy as cut_cross_entropy
from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction

import torch_ref
from benchmarks.harness.measure import Contender
from benchmarks.harness.pytorch import Results, torch_contender


def _liger(hidden: torch.Tensor, table: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return LigerFusedLinearCrossEntropyFunction.apply(hidden, table, labels)[0]


# Each with its defaults: Liger sums the table's gradient in bfloat16, and the other skips
# blocks of small probabilities. Their exact settings are slower.
PEERS: dict[str, Callable[..., torch.Tensor]] = {
    "Liger": _liger,
    "Cut Cross-Entropy": cut_cross_entropy,
}


def peer_contender(name: str, hidden: jax.Array, table: jax.Array, labels: jax.Array) -> Contender:
    """Returns a peer's forward and backward pass over the same buffers."""
    targets = torch.from_dlpack(labels).long()
    return torch_contender(name, lambda *leaves: PEERS[name](*leaves, targets), hidden, table)


def float32_results(
    loss: Callable[..., torch.Tensor], hidden: jax.Array, table: jax.Array, labels: jax.Array
) -> Results:
    """Returns the mean of a `torch_ref` loss and its gradients in float32, without TF32."""
    rows, weights = (torch.from_dlpack(each).float().requires_grad_() for each in (hidden, table))
    targets, total = torch.from_dlpack(labels), 0.0
    for start in range(0, len(rows), 2048):
        part = slice(start, start + 2048)
        share = loss(rows[part], torch_ref.Head.tied(weights), targets[part]).sum() / len(rows)
        share.backward()
        total += share.item()
    torch.cuda.empty_cache()
    return torch.tensor(total), rows.grad, weights.grad


def log_prob_plus_entropy(*arguments: Any) -> torch.Tensor:
    """The per-token sum whose mean the `linear_log_probs` benchmark differentiates."""
    return torch.add(*torch_ref.linear_log_probs(*arguments, return_entropy=True))


summed_cross_entropy = functools.partial(torch_ref.linear_cross_entropy, reduction="sum")
