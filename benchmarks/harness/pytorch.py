"""PyTorch contenders over JAX's buffers, and the check that all results agree."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from benchmarks.harness.measure import GIB, Contender

Results = Sequence[Any]  # The loss, and the gradients of the hidden states and of a [V, H] table.

ERROR_NAMES = ("loss_error", "hidden_error", "kernel_error")
# Cut Cross-Entropy is approximate by design, so the second only rules out timing the wrong thing.
MOST_ERROR, MOST_PEER_ERROR = 1e-2, 0.5


def torch_contender(
    name: str, loss_fn: Callable[..., torch.Tensor], hidden: jax.Array, table: jax.Array
) -> Contender:
    """Returns the forward and backward pass of `loss_fn(hidden, table)`."""
    leaves = [torch.from_dlpack(array).requires_grad_() for array in (hidden, table)]
    is_cuda = leaves[0].is_cuda

    def run() -> Results:
        loss = loss_fn(*leaves)
        results = loss.detach(), *torch.autograd.grad(loss, leaves)
        if is_cuda:
            torch.cuda.synchronize()
        return results

    run()
    return Contender(name, run, {"gib": scratch_bytes(run) / GIB if is_cuda else math.nan})


def scratch_bytes(run: Callable[[], Results]) -> int:
    """Returns PyTorch's peak memory in a run, beyond its inputs and results."""
    gc.collect()  # Or an earlier run's tensors could be freed during this one, and count for it.
    torch.cuda.reset_peak_memory_stats()
    results = run()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return scratch


def checked(
    contender: Contender, expected: Results, is_tied: bool = False, limit: float = MOST_ERROR
) -> Contender:
    """Adds the errors of the loss and of whichever gradients the contender returns."""
    results = contender.run()
    loss, *gradients = results if isinstance(results, tuple) else (results,)
    if isinstance(loss, tuple):
        loss = sum(each.mean() for each in loss)
    if len(gradients) == 2 and not is_tied:
        gradients[1] = gradients[1].T
    for name, actual, wanted in zip(ERROR_NAMES, (loss, *gradients), expected, strict=False):
        contender.figures[name] = require_close(f"{contender.name}, {name}", actual, wanted, limit)
    return contender


def require_close(what: str, actual: Any, expected: Any, limit: float = MOST_ERROR) -> float:
    """Returns the relative norm of two arrays' difference, and stops the run if it is too large."""
    got, want = (torch.from_dlpack(each).float() for each in (actual, expected))
    error = ((got - want.to(got.device)).norm() / want.norm().item()).item()
    if not error <= limit:
        raise SystemExit(f"The results disagree: {what} is {error:.1e}, and the limit is {limit}.")
    return error
