"""The head's benchmarks. A contender whose result is wrong stops the run."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

import fusedjax
from benchmarks.harness import workloads
from benchmarks.harness.measure import Contender, compile_only, jax_contender, race
from benchmarks.harness.pytorch import (
    ERROR_NAMES,
    MOST_ERROR,
    MOST_PEER_ERROR,
    Results,
    checked,
    require_close,
)
from benchmarks.harness.workloads import (
    INITIAL_DEVIATION,
    TRAINED_SPREAD,
    Shape,
    on_head,
    with_gradients,
)
from benchmarks.ops import peers

Figures = dict[str, dict[str, float]]


def linear_losses(shape: Shape) -> Figures:
    """Measures everything at one shape of head."""
    hidden, kernel, labels = workloads.make_inputs(shape, INITIAL_DEVIATION)
    table = kernel.T
    every_other = jnp.where(jnp.arange(shape.tokens) % 2 == 0, labels, -100)
    expected = peers.float32_results(peers.summed_cross_entropy, hidden, table, labels)
    expected_per_token = peers.float32_results(peers.log_prob_plus_entropy, hidden, table, labels)

    contenders = [jax_contender("floor", workloads.floor, hidden, kernel, labels)]
    for prefix, weights in (("", kernel), ("tied ", table)):
        is_tied, arrays = bool(prefix), (hidden, weights, labels)
        loss = on_head(fusedjax.linear_cross_entropy, is_tied)
        train = with_gradients(loss, 2)
        full = jax_contender(prefix + "cross-entropy", train, *arrays)
        larger = (
            jax.ShapeDtypeStruct((10 * len(x), *x.shape[1:]), x.dtype) for x in (hidden, labels)
        )
        full.figures["gib_at_10x"] = compile_only(train, next(larger), weights, next(larger))[1]
        per_token = on_head(fusedjax.linear_log_probs, is_tied, return_entropy=True)
        log_probs = jax_contender(prefix + "log-probs", with_gradients(per_token, 2), *arrays)
        contenders += [
            _checked(full, expected, is_tied),
            _checked(log_probs, expected_per_token, is_tied),
            _checked(jax_contender(prefix + "frozen", with_gradients(loss, 1), *arrays), expected),
            _checked(jax_contender(prefix + "no gradient", loss, *arrays), expected),
            jax_contender(prefix + "half masked", train, hidden, weights, every_other),
        ]
    whole = jax_contender("XLA", with_gradients(workloads.whole_logits, 2), hidden, kernel, labels)
    contenders.append(_checked(whole, expected))
    for name in peers.PEERS:
        peer = peers.peer_contender(name, hidden, table, labels)
        wanted = expected_per_token if name in peers.LOG_PROBS_PEERS else expected
        contenders.append(_checked(peer, wanted, is_tied=True))
    return race(contenders)


def other_settings(shape: Shape) -> Figures:
    """Measures the options that leave the fastest route. The tests check their results."""
    hidden, kernel, labels = workloads.make_inputs(shape, INITIAL_DEVIATION)
    loss = fusedjax.linear_cross_entropy
    own = functools.partial(fusedjax.linear_loss, optax.softmax_cross_entropy_with_integer_labels)
    losses = {
        "`label_smoothing=0.1`": on_head(loss, False, label_smoothing=0.1),
        "`softcap=30`": lambda x, w, labels: loss(x, fusedjax.Head(w, softcap=30.0), labels),
        '`implementation="xla"`': on_head(loss, False, implementation="xla"),
        "`linear_loss` of Optax's cross-entropy": on_head(own, False),
        'The same with `implementation="triton"`': on_head(own, False, implementation="triton"),
    }
    contenders = [jax_contender("floor", workloads.floor, hidden, kernel, labels)]
    for name, each in losses.items():
        contenders.append(jax_contender(name, with_gradients(each, 2), hidden, kernel, labels))
    return race(contenders)


def accuracy_when_trained(shape: Shape) -> Figures:
    """Returns each contender's distance from float32, with logits like a trained model's."""
    arrays = workloads.make_inputs(shape, TRAINED_SPREAD / math.sqrt(shape.features))
    tied = (arrays[0], arrays[1].T, arrays[2])
    expected = peers.float32_results(peers.summed_cross_entropy, *tied)
    ours = with_gradients(on_head(fusedjax.linear_cross_entropy, is_tied=False), 2)
    whole = with_gradients(workloads.whole_logits, 2)
    contenders = [
        _checked(jax_contender("cross-entropy", ours, *arrays), expected),
        _checked(jax_contender("XLA", whole, *arrays), expected),
    ]
    for name in peers.CROSS_ENTROPY_PEERS:
        contenders.append(_checked(peers.peer_contender(name, *tied), expected, is_tied=True))
    return {each.name: {name: each.figures[name] for name in ERROR_NAMES} for each in contenders}


def from_logits(shape: tuple[int, int]) -> Figures:
    """Measures cross-entropy of logits that are already in memory."""
    logits = workloads.normal(jax.random.key(0, impl="rbg"), shape, TRAINED_SPREAD)
    labels = jax.random.randint(jax.random.key(1), shape[:1], 0, shape[1])
    losses: dict[str, Any] = {
        "fusedjax": fusedjax.cross_entropy,
        'fusedjax with `implementation="xla"`': functools.partial(
            fusedjax.cross_entropy, implementation="xla"
        ),
        "Optax under `jax.checkpoint`": jax.checkpoint(workloads.optax_cross_entropy),
        "Optax": workloads.optax_cross_entropy,
        "Optax in bfloat16, which is less exact": lambda *arrays: (
            optax.softmax_cross_entropy_with_integer_labels(*arrays).mean()
        ),
    }
    contenders = [
        jax_contender(name, with_gradients(loss, 1), logits, labels)
        for name, loss in losses.items()
    ]
    for actual, expected in zip(contenders[0].run(), contenders[3].run(), strict=True):
        require_close("cross-entropy from logits", actual, expected)
    return race(contenders)


def _checked(contender: Contender, expected: Results, is_tied: bool = False) -> Contender:
    limit = MOST_PEER_ERROR if contender.name in (*peers.PEERS, "XLA") else MOST_ERROR
    return checked(contender, expected, is_tied, limit)
