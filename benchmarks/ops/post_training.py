"""The post-training losses beside their floors and Liger. A wrong result stops the run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from liger_kernel import chunked_loss as liger
from torch.utils.checkpoint import checkpoint

import fusedjax
import torch_ref
from benchmarks.harness import workloads
from benchmarks.harness.measure import Contender, jax_contender, race
from benchmarks.harness.pytorch import (
    MOST_PEER_ERROR,
    Results,
    checked,
    require_close,
    torch_contender,
)
from benchmarks.harness.workloads import Shape, with_gradients

_KL_WEIGHT = 0.04
_REFERENCE_ROWS = 2048


class Sizes(NamedTuple):
    """A head, and the rows that its tokens are cut into. A long row fits no default chunk."""

    head: Shape = workloads.SHAPES[1]
    teacher_features: int = 4096
    length: int = 2048
    long_length: int = 8192


class Data(NamedTuple):
    """What the losses read besides the student. Each but the teacher's kernel has a row a token."""

    labels: Any
    advantages: Any
    old_log_probs: Any
    ref_log_probs: Any
    log_probs: Any
    teacher_hidden: Any
    teacher_kernel: Any


class Case(NamedTuple):
    """A loss that fusedjax and `torch_ref` both have.

    Attributes:
        make_objective: Takes either library's `objectives`.
        shape: The token axes. Pairs have three, and distillation has one.
        peer: Returns Liger's same loss, of the hidden states, a `[V, H]` table and the `Data`.
    """

    make_objective: Callable[[Any], Any]
    shape: tuple[int, ...]
    peer: Callable[[torch.Tensor, torch.Tensor, Data], torch.Tensor] | None = None


def measure(sizes: Sizes) -> dict[str, dict[str, float]]:
    """Races every case. Liger's figures are under the case's name, after `Liger `."""
    hidden, kernel, labels = workloads.make_inputs(sizes.head, workloads.INITIAL_DEVIATION)
    data, table = _make_data(sizes, hidden, kernel, labels), kernel.T
    tensors = Data(*map(torch.from_dlpack, data))
    # Liger takes `[V, H]` tables and 64-bit labels.
    for_liger = tensors._replace(
        labels=tensors.labels.long(), teacher_kernel=tensors.teacher_kernel.T.contiguous()
    )
    contenders: list[Contender] = [
        jax_contender("floor", workloads.floor, hidden, kernel, labels),
        jax_contender("distillation floor", _distillation_floor, hidden, kernel, data),
    ]
    for name, case in _cases(sizes).items():
        expected = _float32_results(case, hidden, table, tensors)
        train = with_gradients(functools.partial(_fused_loss, case), 2)
        contenders.append(checked(jax_contender(name, train, hidden, kernel, data), expected))
        if case.peer is not None:
            loss = functools.partial(_call_peer, case, for_liger)
            peer = torch_contender(f"Liger {name}", loss, hidden, table)
            contenders.append(checked(peer, expected, is_tied=True, limit=MOST_PEER_ERROR))
    return race(contenders)


def _cases(sizes: Sizes) -> dict[str, Case]:
    tokens = sizes.head.tokens
    rows, long_rows = ((tokens // each, each) for each in (sizes.length, sizes.long_length))
    pairs, long_pairs = ((count // 2, 2, length) for count, length in (rows, long_rows))
    return {
        "GRPO": Case(lambda lib: lib.grpo(beta=_KL_WEIGHT), rows, _liger_grpo),
        "GSPO": Case(lambda lib: lib.gspo(beta=_KL_WEIGHT), rows),
        "VESPO": Case(lambda lib: lib.vespo(beta=_KL_WEIGHT), rows),
        "DPO": Case(lambda lib: lib.dpo(), pairs, _liger_dpo),
        "GSPO, long rows": Case(lambda lib: lib.gspo(beta=_KL_WEIGHT), long_rows),
        "VESPO, long rows": Case(lambda lib: lib.vespo(beta=_KL_WEIGHT), long_rows),
        "DPO, long rows": Case(lambda lib: lib.dpo(), long_pairs),
        "JSD": Case(lambda lib: lib.jsd(), (tokens,), _liger_jsd),
        "JSD with a hard term": Case(lambda lib: lib.jsd(hard_weight=1.0), (tokens,)),
    }


def _make_data(sizes: Sizes, hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> Data:
    keys = jax.random.split(jax.random.key(1, impl="rbg"), 5)
    log_probs = fusedjax.linear_log_probs(hidden, kernel, labels)
    # A long row's product of ratios must stay near 1, or VESPO would have no gradient to check.
    old = log_probs + 0.002 * jax.random.normal(keys[0], labels.shape)
    reference = log_probs + 0.1 * jax.random.normal(keys[1], labels.shape)
    # Not centred, or the loss would be rounding noise.
    advantages = 1 + jax.random.normal(keys[2], labels.shape)
    features, (_, vocab, tokens) = sizes.teacher_features, sizes.head
    teacher_hidden = workloads.normal(keys[3], (tokens, features), 1.0)
    teacher_kernel = workloads.normal(keys[4], (features, vocab), workloads.INITIAL_DEVIATION)
    return Data(labels, advantages, old, reference, log_probs, teacher_hidden, teacher_kernel)


def _distillation_floor(hidden: jax.Array, kernel: jax.Array, data: Data) -> Any:
    """Cross-entropy's three matmuls, and the teacher's."""
    return workloads.floor(hidden, kernel, data.labels), data.teacher_hidden @ data.teacher_kernel


def _rollout(lib: Any, data: Data, shape: tuple[int, ...]) -> Any:
    labels, advantages, old, reference = (each.reshape(shape) for each in data[:4])
    return lib.Rollout(labels >= 0, advantages[:, 0], old, reference)


def _no_reference(data: Data, shape: tuple[int, ...]) -> Any:
    """Liger's DPO takes no stored reference, so that of both libraries is 0."""
    return 0 * data.ref_log_probs.reshape(shape)


def _fused_loss(case: Case, hidden: jax.Array, kernel: jax.Array, data: Data) -> jax.Array:
    objective, shape = case.make_objective(fusedjax.objectives), case.shape
    hidden, labels = jnp.reshape(hidden, (*shape, -1)), data.labels.reshape(shape)
    if len(shape) == 1:
        teacher = fusedjax.Teacher(data.teacher_hidden, data.teacher_kernel)
        return fusedjax.linear_distillation_loss(hidden, kernel, teacher, labels, objective)[0]
    if len(shape) == 2:
        rollout = _rollout(fusedjax, data, shape)
        return fusedjax.linear_policy_loss(hidden, kernel, labels, rollout, objective)[0]
    return fusedjax.linear_preference_loss(
        hidden, kernel, labels, objective, ref_log_probs=_no_reference(data, shape)
    )[0]


def _float32_results(case: Case, hidden: jax.Array, table: jax.Array, data: Data) -> Results:
    """Returns `torch_ref`'s loss and gradients, holding one slice's logits at a time."""
    rows, weights = (torch.from_dlpack(each).float().requires_grad_() for each in (hidden, table))
    head, objective = torch_ref.Head.tied(weights), case.make_objective(torch_ref.objectives)

    def distilled(part: slice) -> torch.Tensor:
        teacher = torch_ref.Teacher(data.teacher_hidden[part].float(), data.teacher_kernel.float())
        return torch_ref.linear_distillation_loss(
            rows[part], head, teacher, data.labels[part], objective, denominator=len(rows)
        )[0][None]

    def scored(part: slice) -> Any:
        return torch_ref.linear_log_probs(rows[part], head, data.labels[part])

    shape, starts = case.shape, range(0, len(rows), _REFERENCE_ROWS)
    of_part = functools.partial(
        checkpoint, distilled if len(shape) == 1 else scored, use_reentrant=False
    )
    found = torch.cat([of_part(slice(start, start + _REFERENCE_ROWS)) for start in starts])
    if len(shape) == 1:
        loss = found.sum()
    elif len(shape) == 2:
        # A row's ratio adds up thousands of tokens' rounding. So, as in training, each library's
        # old log-probabilities come from its own head, and the two heads are compared here.
        require_close("the log-probabilities", data.log_probs, found.detach(), 1e-5)
        old = data.old_log_probs + (found.detach() - data.log_probs)
        rollout = _rollout(torch_ref, data._replace(old_log_probs=old), shape)
        loss, _ = torch_ref.policy_loss(found.reshape(shape), rollout, objective)
    else:
        mask, reference = data.labels.reshape(shape) >= 0, _no_reference(data, shape)
        loss, _ = torch_ref.preference_loss(
            found.reshape(shape), mask, objective, ref_log_probs=reference
        )
    results = loss.detach(), *torch.autograd.grad(loss, (rows, weights))
    torch.cuda.empty_cache()
    return results


def _call_peer(case: Case, data: Data, hidden: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    assert case.peer is not None
    return case.peer(hidden.reshape(*case.shape, -1), table, data)


def _liger_grpo(hidden: torch.Tensor, table: torch.Tensor, data: Data) -> torch.Tensor:
    shape = hidden.shape[:-1]
    rollout = _rollout(torch_ref, data, shape)
    loss = liger.LigerFusedLinearGRPOLoss(_KL_WEIGHT, loss_type="grpo", compiled=hidden.is_cuda)
    return loss(
        hidden,
        table,
        data.labels.reshape(shape),
        rollout.mask.long(),
        rollout.advantages,
        old_per_token_logps=rollout.old_log_probs,
        ref_per_token_logps=rollout.ref_log_probs,
    )[0]


def _liger_dpo(hidden: torch.Tensor, table: torch.Tensor, data: Data) -> torch.Tensor:
    # Liger has all the chosen rows first, so its figures include one copy of the hidden states.
    labels = data.labels.reshape(hidden.shape[:-1])
    hidden, labels = (each.transpose(0, 1).flatten(0, 1) for each in (hidden, labels))
    loss = liger.LigerFusedLinearDPOLoss(use_ref_model=False, compiled=hidden.is_cuda)
    return loss(table, hidden, labels)[0]


def _liger_jsd(hidden: torch.Tensor, table: torch.Tensor, data: Data) -> torch.Tensor:
    loss = liger.LigerFusedLinearJSDLoss(0.0, 1.0, compiled=hidden.is_cuda)
    return loss(hidden, table, data.teacher_hidden, data.teacher_kernel, data.labels)
