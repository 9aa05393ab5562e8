"""Sample calls of the losses, and so of the ops that they are built on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax.ops._case import CARDS, ROWS, TOKENS, Case, HardSize

_VOCAB = 600
_LABELS = {"labels": np.random.default_rng(0).integers(-_VOCAB // 8, _VOCAB, TOKENS)}


def _on_head(name: str, loss: Any, **constants: np.ndarray) -> Case:
    """`loss` takes the library, the hidden states, the head and the constants."""

    def call(lib: Any, hidden: Any, kernel: Any, **constants: Any) -> Any:
        return loss(lib, hidden, kernel / 4, **constants)

    inputs = {"hidden": ROWS, "kernel": (ROWS[-1], _VOCAB)}
    return Case(name, inputs, call, _LABELS | constants, parity_dtypes=("float32",))


def _with_options(name: str, **options: Any) -> Case:
    op = name.partition(",")[0]
    return _on_head(name, lambda lib, *arrays, labels: getattr(lib, op)(*arrays, labels, **options))


def _own_loss(lib: Any, hidden: Any, head: Any, labels: Any) -> Any:
    logsumexp = jax.nn.logsumexp if lib.xp is jnp else lib.xp.logsumexp
    return lib.linear_loss(lambda logits: logsumexp(logits, -1), hidden, head)


def _policy(lib: Any, hidden: Any, head: Any, labels: Any, advantages: Any) -> Any:
    rollout = lib.Rollout(labels >= 0, advantages)
    return lib.linear_policy_loss(hidden, head, labels, rollout, lib.objectives.grpo())[0]


def _preference(lib: Any, hidden: Any, head: Any, labels: Any) -> Any:
    return lib.linear_preference_loss(hidden[None], head, labels[None], lib.objectives.simpo())[0]


def _distillation(lib: Any, hidden: Any, head: Any, labels: Any) -> Any:
    teacher, jsd = lib.Teacher(lib.xp.flip(hidden, (0,)), head), lib.objectives.jsd(hard_weight=0.1)
    return lib.linear_distillation_loss(hidden, head, teacher, labels, jsd)[0]


def _distillation_of_logits(lib: Any, logits: Any) -> Any:
    return lib.distillation_loss(logits, lib.xp.flip(logits, (0,)), None, lib.objectives.jsd())[0]


def _every_loss(is_plain: bool, lib: Any, hidden: Any, weights: Any, labels: Any) -> Any:
    if is_plain:
        head, terms = lib.Head(weights), {}
        teacher, objective = lib.Teacher(hidden, head), lib.objectives.jsd()
    else:
        head = lib.Head.tied(weights, weights[:, 0], scale=0.5, softcap=30.0)
        terms = {"label_smoothing": 0.1, "z_loss": 1e-4}
        # Other features, a narrower vocabulary and its own dtype
        teacher = lib.Teacher(hidden[:, ::2].astype(jnp.bfloat16), weights[:50_000, ::2].T)
        objective = lib.objectives.forward_kl(hard_weight=0.5, temperature=2.0)
    return (
        lib.linear_log_probs(hidden, head, labels, return_entropy=True),
        lib.linear_cross_entropy(hidden, head, labels, **terms),
        _own_loss(lib, hidden, head, labels),
        lib.cross_entropy(hidden, labels, softcap=head.softcap, **terms),
        lib.linear_distillation_loss(hidden, head, teacher, labels, objective)[0],
        lib.distillation_loss(hidden, teacher.hidden, labels, objective)[0],
    )


def every_loss(rows: int, features: int, vocab: int, *, is_plain: bool = True) -> Case:
    """Launches all the losses' kernels. Unless it is plain, the head has every option."""
    weights = (features, vocab) if is_plain else (vocab, features)
    inputs, labels = {"hidden": (rows, features), "weights": weights}, np.zeros(rows, np.int32)
    return Case("every loss", inputs, functools.partial(_every_loss, is_plain), {"labels": labels})


_LOGITS = {"logits": (*TOKENS, _VOCAB)}
CASES = [
    _with_options("linear_cross_entropy"),
    _with_options("linear_cross_entropy, smoothed", label_smoothing=0.1),
    _with_options("linear_log_probs", return_entropy=True),
    _on_head("linear_loss", _own_loss),
    _on_head("linear_policy_loss", _policy, advantages=np.array([1.0, 0.5], np.float32)),
    _on_head("linear_preference_loss", _preference),
    _on_head("linear_distillation_loss", _distillation),
    Case("cross_entropy", _LOGITS, constants=_LABELS, parity_dtypes=("float32",)),
    Case("distillation_loss", _LOGITS, _distillation_of_logits, parity_dtypes=("float32",)),
]
HARD_SIZES = [
    HardSize(CARDS, dtype, [case], builds_on=("lm_head", "matmul", "log_probs", "divergence"))
    for dtype, case in (
        ("bfloat16", every_loss(8192, 2048, 151_936)),
        ("bfloat16", every_loss(8192, 1000, 50_257, is_plain=False)),
        ("float16", every_loss(8192, 1001, 151_936)),
        ("float16", every_loss(8192, 576, 50_257, is_plain=False)),
        ("float32", every_loss(8192, 576, 151_936)),
    )
]
