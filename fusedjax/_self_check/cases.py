"""Small calls that between them launch every kernel, with a partial block on most axes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fusedjax
from fusedjax import objectives
from fusedjax._base.sequences import sequence_starts
from fusedjax.ops.attention.api import choose_attention, packed_attention

_TOKENS, _FEATURES, _VOCAB = (2, 75), 72, 600
_HEADS, _HEAD_DIM = 2, 128
_RNG = np.random.default_rng(0)
_LABELS = _RNG.integers(-_VOCAB // 8, _VOCAB, _TOKENS)
_SEGMENT_IDS = np.repeat([[1, 2, 0], [1, 1, 2]], [30, 40, 5], axis=1)


class Case(NamedTuple):
    """`call` takes normal arrays of these shapes, and the keyword `implementation`."""

    call: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]


def _on_head(loss: Callable[..., Any], **fixed: Any) -> Case:
    def call(hidden: jax.Array, kernel: jax.Array, **options: Any) -> Any:
        return loss(hidden, kernel / 4, _LABELS, **fixed, **options)

    return Case(call, (_ROWS, (_FEATURES, _VOCAB)))


def _linear_loss(hidden: jax.Array, kernel: jax.Array, labels: Any, **options: Any) -> jax.Array:
    return fusedjax.linear_loss(lambda z: jax.nn.logsumexp(z, -1), hidden, kernel, **options)


def _policy(hidden: jax.Array, kernel: jax.Array, labels: Any, **options: Any) -> jax.Array:
    rollout = fusedjax.Rollout(labels >= 0, jnp.array([1.0, 0.5]))
    grpo = objectives.grpo()
    return fusedjax.linear_policy_loss(hidden, kernel, labels, rollout, grpo, **options)[0]


def _preference(hidden: jax.Array, kernel: jax.Array, labels: Any, **options: Any) -> jax.Array:
    simpo = objectives.simpo()
    return fusedjax.linear_preference_loss(hidden[None], kernel, labels[None], simpo, **options)[0]


def _distillation(hidden: jax.Array, kernel: jax.Array, labels: Any, **options: Any) -> jax.Array:
    teacher, jsd = fusedjax.Teacher(hidden[::-1], kernel), objectives.jsd(hard_weight=0.1)
    return fusedjax.linear_distillation_loss(hidden, kernel, teacher, labels, jsd, **options)[0]


def _distillation_of_logits(logits: jax.Array, **options: Any) -> jax.Array:
    return fusedjax.distillation_loss(logits, logits[::-1], None, objectives.jsd(), **options)[0]


def _cross_entropy(logits: jax.Array, **options: Any) -> jax.Array:
    return fusedjax.cross_entropy(logits, _LABELS, **options)


def _group_norm(*arrays: jax.Array, **options: Any) -> jax.Array:
    return fusedjax.group_norm(*arrays, num_groups=3, **options)


def _rope(x: jax.Array, **options: Any) -> jax.Array:
    return fusedjax.rope(x, jnp.arange(_TOKENS[1]), **options)


def _convolution(*arrays: jax.Array, **options: Any) -> Any:
    return fusedjax.causal_conv1d(*arrays, activation="silu", segment_ids=_SEGMENT_IDS, **options)


def _delta_rule(*arrays: jax.Array, **options: Any) -> Any:
    """A packed call, and one more token, as in decoding."""
    query, key, value, gate = arrays
    arrays = query, key, value, -jax.nn.softplus(gate) / 16, jax.nn.sigmoid(gate)
    output, state = fusedjax.gated_delta_rule(*arrays, segment_ids=_SEGMENT_IDS, **options)
    first = (each[:, :1] for each in arrays)
    decoded = fusedjax.gated_delta_rule(*first, state=state, **options)
    # Its gradient would only compile the chunked kernels again.
    return output, jax.lax.stop_gradient(decoded)


def _attention(query: jax.Array, key: jax.Array, value: jax.Array, implementation: Any) -> Any:
    choice = choose_attention(implementation, None, query)
    starts = sequence_starts(jnp.asarray(_SEGMENT_IDS))
    return packed_attention(query, key, value, starts, None, _TOKENS[1], choice)


_ROWS, _LOGITS, _SCALE = (*_TOKENS, _FEATURES), (*_TOKENS, _VOCAB), (_FEATURES,)
_PER_HEAD = (*_TOKENS, _HEADS, _HEAD_DIM)
CASES = {
    "linear_cross_entropy": _on_head(fusedjax.linear_cross_entropy),
    "  with label smoothing": _on_head(fusedjax.linear_cross_entropy, label_smoothing=0.1),
    "linear_log_probs": _on_head(fusedjax.linear_log_probs, return_entropy=True),
    "linear_loss": _on_head(_linear_loss),
    "linear_policy_loss": _on_head(_policy),
    "linear_preference_loss": _on_head(_preference),
    "linear_distillation_loss": _on_head(_distillation),
    "cross_entropy": Case(_cross_entropy, (_LOGITS,)),
    "distillation_loss": Case(_distillation_of_logits, (_LOGITS,)),
    "geglu": Case(fusedjax.geglu, (_ROWS, _ROWS)),
    "swiglu": Case(fusedjax.swiglu, (_ROWS, _ROWS)),
    "rms_norm": Case(fusedjax.rms_norm, (_ROWS, _SCALE)),
    "add_rms_norm": Case(fusedjax.add_rms_norm, (_ROWS, _ROWS, _SCALE)),
    "gated_rms_norm": Case(fusedjax.gated_rms_norm, (_ROWS, _ROWS, _SCALE)),
    "layer_norm": Case(fusedjax.layer_norm, (_ROWS, _SCALE, _SCALE)),
    "group_norm": Case(_group_norm, (_ROWS, _SCALE, _SCALE)),
    "rope": Case(_rope, (_PER_HEAD,)),
    "causal_conv1d": Case(_convolution, (_ROWS, (4, 1, _FEATURES))),
    "gated_delta_rule": Case(_delta_rule, (*3 * [_PER_HEAD], _PER_HEAD[:-1])),
    "packed_attention": Case(_attention, (_PER_HEAD, *2 * [(*_TOKENS, 1, _HEAD_DIM)])),
}
