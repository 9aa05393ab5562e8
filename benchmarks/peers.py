"""The PyTorch side: Liger, Cut Cross-Entropy, and the float32 result that all must agree with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from cut_cross_entropy import linear_cross_entropy as cut_cross_entropy
from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction

import torch_ref
from benchmarks.measure import GIB, Contender

Results = Sequence[Any]  # The loss, and the gradients of the hidden states and of a [V, H] table.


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
    leaves = [torch.from_dlpack(array).requires_grad_() for array in (hidden, table)]
    targets = torch.from_dlpack(labels).long()

    def run() -> Results:
        loss = PEERS[name](*leaves, targets)
        results = loss.detach(), *torch.autograd.grad(loss, leaves)
        torch.cuda.synchronize()
        return results

    run()
    torch.cuda.reset_peak_memory_stats()
    results = run()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return Contender(name, run, {"gib": scratch / GIB})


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


def relative_error(actual: Any, expected: Any) -> float:
    """Returns the relative norm of the difference of two arrays from either library."""
    got, want = (torch.from_dlpack(each).to("cuda", torch.float32) for each in (actual, expected))
    return ((got - want).norm() / want.norm()).item()
