"""Distillation: bring a student's next-token distributions near a teacher's. Copy this."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

import fusedjax
from fusedjax import objectives

OBJECTIVE = objectives.forward_kl(hard_weight=0.1, soft_weight=0.9)

Metrics = dict[str, Any]
LossFn = Callable[[Any, Any, jax.Array], tuple[jax.Array, Metrics]]


def fused_loss(student: Any, teacher: Any, tokens: jax.Array) -> tuple[jax.Array, Metrics]:
    """Returns the loss and its metrics, without ever holding either model's logits."""
    # The two models must share a tokenizer, but not a hidden size.
    target = fusedjax.Teacher(teacher(tokens), teacher.head)
    return fusedjax.linear_distillation_loss(
        student(tokens), student.head, target, fusedjax.shift_labels(tokens), OBJECTIVE
    )


# Donation lets the step update the weights in place, so the caller must use what it returns.
@functools.partial(jax.jit, static_argnames="loss_fn", donate_argnames=("student", "optimizer"))
def train_step(
    student: Any, optimizer: nnx.Optimizer, teacher: Any, tokens: jax.Array, loss_fn: LossFn
) -> tuple[Any, nnx.Optimizer, Metrics]:
    """Takes one step, and returns the new student and optimizer, and the metrics before it."""
    (loss, metrics), gradients = nnx.value_and_grad(loss_fn, has_aux=True)(student, teacher, tokens)
    optimizer.update(student, gradients)
    return student, optimizer, {"loss": loss, **metrics}


def train(
    student: Any,
    optimizer: nnx.Optimizer,
    teacher: Any,
    batches: Iterable[ArrayLike],
    loss_fn: LossFn = fused_loss,
) -> Iterator[tuple[Any, Metrics]]:
    """Yields the student and the metrics after each batch of tokens."""
    for tokens in batches:
        student, optimizer, metrics = train_step(student, optimizer, teacher, tokens, loss_fn)
        yield student, metrics
