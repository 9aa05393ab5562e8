"""Bad input raises at trace time, and the message names the cause."""

import jax
import jax.numpy as jnp
import pytest

import fusedjax
from fusedjax import Head

HIDDEN, KERNEL, LABELS = jnp.ones((2, 2, 4)), jnp.ones((4, 5)), jnp.zeros((2, 2), int)
LOGITS = HIDDEN @ KERNEL


def loss(hidden=HIDDEN, head=KERNEL, labels=LABELS, **options):
    return fusedjax.linear_cross_entropy(hidden, head, labels, **options)


def capped_log_prob(softcap, temperature):
    head = Head(KERNEL, softcap=softcap)
    return fusedjax.linear_log_probs(HIDDEN, head, LABELS, temperature=temperature).sum()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: loss(head=KERNEL.T), ValueError, r"\(5, 4\) and hidden \(2, 2, 4\).*Head.tied"),
        (lambda: loss(head=Head.tied(KERNEL)), ValueError, r"pass `Head\(kernel\)`"),
        (lambda: loss(head=None), TypeError, "`kernel` must be an array"),
        (lambda: loss(hidden=HIDDEN.astype(int)), TypeError, "`hidden` must be float"),
        (lambda: loss(labels=LABELS[:, 1:]), ValueError, r"shape \(2, 2\).*shift_labels"),
        (lambda: loss(labels=LABELS * 1.0), TypeError, "`labels` must hold integer ids"),
        (lambda: loss(where=jnp.ones(2)), ValueError, r"`where\[:, None\]`"),
        (lambda: loss(weights=jnp.ones(5)), ValueError, "`weights` must have one entry for each"),
        (lambda: loss(reduction="avg"), ValueError, "'mean', 'sum', 'none'. Received 'avg'"),
        (lambda: loss(reduction="sum", denominator=3), ValueError, 'needs reduction="mean"'),
        (lambda: loss(denominator=jnp.ones(2)), ValueError, "`denominator` must be a single"),
        (lambda: loss(label_smoothing=1.5), ValueError, "between 0 and 1. Received 1.5"),
        (lambda: loss(z_loss=-1), ValueError, "`z_loss` must be finite and at least 0"),
        (lambda: loss(chunk_size=0), ValueError, "`chunk_size` must be at least 1"),
        (lambda: jax.jit(loss)(chunk_size=2), TypeError, "make it a static argument"),
        (lambda: loss(implementation="cuda"), ValueError, "None, 'xla', 'triton'"),
        (lambda: Head(KERNEL, jnp.ones(4)), ValueError, r"`bias` must be \[vocab\]"),
        (lambda: Head(KERNEL, vocab_size=6), ValueError, "at most the 5 tokens"),
        (lambda: Head(KERNEL, softcap=0), ValueError, "`softcap` must be finite and above 0"),
        (lambda: Head(HIDDEN), ValueError, "use `jax.vmap`"),
        (lambda: fusedjax.log_probs(LOGITS, LABELS, temperature=0), ValueError, "`temperature`"),
        (lambda: fusedjax.log_probs(LOGITS, LABELS, return_entropy=1), TypeError, "True or False"),
        (lambda: fusedjax.log_probs(LOGITS[..., :0], LABELS), ValueError, "at least one class"),
        (lambda: fusedjax.cross_entropy(1.0, 0), ValueError, "at least one axis"),
        (lambda: fusedjax.linear_loss(HIDDEN, KERNEL, LABELS), TypeError, "the function `loss_fn"),
        (
            lambda: fusedjax.linear_loss(jnp.mean, HIDDEN, KERNEL),
            ValueError,
            "one loss for each row",
        ),
        (
            lambda: fusedjax.linear_loss(jnp.dot, HIDDEN, KERNEL, KERNEL),
            ValueError,
            r"per_token\[0\]",
        ),
        (lambda: fusedjax.shift_labels(3), ValueError, "Received a scalar"),
        (lambda: fusedjax.shift_labels(LABELS, segment_ids=LABELS[0]), ValueError, "`segment_ids`"),
        (lambda: jax.grad(capped_log_prob, 0)(9.0, 1.0), NotImplementedError, "With a softcap"),
        (lambda: jax.grad(capped_log_prob, 1)(9.0, 1.0), NotImplementedError, "With a softcap"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_closing_over_per_token_values_is_a_shape_error():
    def loss_fn(logits):
        return logits[:, 0] * jnp.arange(4.0)

    with pytest.raises(TypeError, match="incompatible shapes"):
        fusedjax.linear_loss(loss_fn, HIDDEN, KERNEL)
