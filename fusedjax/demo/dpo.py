"""DPO: prefer chosen completions to rejected ones, more than the reference does. Copy this."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import fusedjax
from fusedjax import Packing, objectives

OBJECTIVE = objectives.dpo(beta=0.1)

Batch = tuple[Packing, Any]  # Packed pairs, and a mask of their completions
Metrics = dict[str, Any]
LossFn = Callable[[Any, Any, Batch], tuple[jax.Array, Metrics]]


def as_batch(tokens: Any, is_completion: Any, length: int) -> Batch:
    """Packs `[pairs, 2, tokens]`, chosen first. `length` must hold a prompt and both answers."""
    # Rows with padding would also need `segment_ids`.
    return fusedjax.pack(tokens, length=length, rows=len(tokens)), is_completion


def fused_loss(model: Any, reference: Any, batch: Batch) -> tuple[jax.Array, Metrics]:
    """Returns the loss and its metrics, without ever holding either model's logits."""
    packing, is_completion = batch
    labels = fusedjax.shift_labels(packing.unpack(packing.tokens), where=is_completion)
    ref_log_probs = fusedjax.linear_log_probs(reference(packing), reference.head, labels)
    return fusedjax.linear_preference_loss(
        model(packing), model.head, labels, OBJECTIVE, ref_log_probs=ref_log_probs
    )


# Donation lets the step update the weights in place, so the caller must use what it returns.
@functools.partial(jax.jit, static_argnames="loss_fn", donate_argnames=("model", "optimizer"))
def train_step(
    model: Any, optimizer: nnx.Optimizer, reference: Any, batch: Batch, loss_fn: LossFn
) -> tuple[Any, nnx.Optimizer, Metrics]:
    """Takes one step, and returns the new model and optimizer, and the metrics before it."""
    (loss, metrics), gradients = nnx.value_and_grad(loss_fn, has_aux=True)(model, reference, batch)
    optimizer.update(model, gradients)
    return model, optimizer, {"loss": loss, **metrics}


def train(
    model: Any, optimizer: nnx.Optimizer, batches: Iterable[Batch], loss_fn: LossFn = fused_loss
) -> Iterator[tuple[Any, Metrics]]:
    """Yields the model and the metrics after each batch of pairs."""
    # `nnx.clone` would share the arrays, which the first step donates.
    reference = jax.tree.map(jnp.copy, model)
    for batch in batches:
        model, optimizer, metrics = train_step(model, optimizer, reference, batch, loss_fn)
        yield model, metrics
