"""The head's peers in PyTorch, and the float32 result that all must match."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import torch
from cut_cross_entropy import linear_cross_entropy as cut_cross_entropy
from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction

import torch_ref
from benchmarks.harness.measure import Contender
from benchmarks.harness.pytorch import Results, torch_contender

Peers = dict[str, Callable[..., torch.Tensor]]


def _liger(hidden: torch.Tensor, table: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return LigerFusedLinearCrossEntropyFunction.apply(hidden, table, labels)[0]


def _quack(hidden: torch.Tensor, table: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    quack = importlib.import_module("quack.linear_cross_entropy")
    # Its fastest chunks. It fails if a chunk has as many tokens as there are features.
    chunk_size = 8192 if hidden.shape[1] == 4096 else 4096
    return quack.chunked_linear_cross_entropy(hidden, table, labels, chunk_size=chunk_size)


def _liger_cute(hidden: torch.Tensor, table: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    from liger_kernel.ops.cutedsl.ops import LigerFusedScaledCrossEntropySM90Function as Head

    # The options are the temperature, the ignored label, an unused size, and `return_entropy`.
    losses, entropy = Head.apply(hidden, table, labels, 1.0, -100, 1, True)
    return (entropy.float() - losses).mean()


def _can_run_cute() -> bool:
    """Whether the card is a Hopper, and NVIDIA's CuTe DSL is installed."""
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return is_hopper and importlib.util.find_spec("cutlass") is not None


# Each with its defaults: Liger sums the table's gradient in bfloat16, and Cut Cross-Entropy skips
# blocks of small probabilities. Their exact settings are slower.
CROSS_ENTROPY_PEERS: Peers = {"Liger": _liger, "Cut Cross-Entropy": cut_cross_entropy}
# These return the mean of `log_prob_plus_entropy`.
LOG_PROBS_PEERS: Peers = {}
if _can_run_cute():
    CROSS_ENTROPY_PEERS["QuACK"] = _quack
    LOG_PROBS_PEERS["Liger CuTe"] = _liger_cute
PEERS = CROSS_ENTROPY_PEERS | LOG_PROBS_PEERS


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
