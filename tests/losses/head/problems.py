"""Random inputs for the head's tests."""

import jax
import numpy as np


def make_problem(dtype=np.float32, shape=(3, 37), features=45, vocab=531, seed=0, padding=0):
    """Returns the inputs that get gradients, and those that do not.

    The default sizes leave a partial block on every axis, and the logits have a spread of 3.
    """
    rng = np.random.default_rng(seed)
    inputs = {
        "hidden": rng.standard_normal((*shape, features)),
        "kernel": rng.standard_normal((features, vocab)) * 3 / np.sqrt(max(features, 1)),
        "bias": rng.standard_normal(vocab),
    }
    labels = rng.integers(vocab - padding, size=shape).astype(np.int32)
    labels[rng.random(shape) < 0.1] = -100
    where = rng.random(shape) < 0.8
    if shape == (3, 37):
        where = np.arange(37) < np.array([[37], [21], [0]])  # Full, partial and empty rows.
        labels[0, :2] = 0, vocab - padding - 1
    inputs = {name: array.astype(dtype) for name, array in inputs.items()}
    return inputs, {"labels": labels, "where": where}


def make_logits(dtype=np.float32, **sizes):
    inputs, constants = make_problem(**sizes)
    return {"logits": (inputs["hidden"] @ inputs["kernel"]).astype(dtype)}, constants


def make_head(lib, kernel, bias=None, *, tied=False, **options):
    return lib.Head.tied(kernel.T, bias, **options) if tied else lib.Head(kernel, bias, **options)


def picked_log_softmax(logits, labels):
    """A `loss_fn` for `linear_loss`: cross-entropy in plain JAX."""
    return -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]


def _mean(values, labels, where):
    count = ((labels >= 0) & where).sum()
    return values.sum() / jax.numpy.maximum(count, 1)


def _one_pass(api, hidden, head, labels, where=True, **options):
    return api.linear_cross_entropy(hidden, head, labels, where=where, **options)


def _stored_logits(api, *args, **options):
    # A traced smoothing of 0 changes no value, but takes the route that keeps shifted logits.
    return _one_pass(api, *args, label_smoothing=jax.numpy.zeros(()), **options)


def _recompute(api, hidden, head, labels, where=True, **options):
    return -_mean(api.linear_log_probs(hidden, head, labels, where=where, **options), labels, where)


def _own_loss(api, hidden, head, labels, where=True, **options):
    where = (labels >= 0) & where
    return api.linear_loss(picked_log_softmax, hidden, head, labels, where=where, **options)


# The mean cross-entropy, by each way through the code.
ROUTES = {
    "one_pass": _one_pass,
    "stored_logits": _stored_logits,
    "recompute": _recompute,
    "own_loss": _own_loss,
}
