"""One batch for every loss, and the comparison of our results on it with a peer's."""

from types import SimpleNamespace

import jax
import numpy as np
import torch

import torch_ref
from tests.parity import assert_close

ROWS, PROMPT, COMPLETION, FEATURES, VOCAB = 8, 3, 7, 13, 37
TRAINED = ("hidden", "table", "bias")


def make_batch(temperature=1.0, lengths=(7, 4, 6, 3, 5, 7, 1, 6)):
    """Entry `t` of each `[ROWS, T]` array describes `tokens[t]`. Chosen rows are the first half."""
    rng = np.random.default_rng(0)
    shape = (ROWS, PROMPT + COMPLETION)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(np.float32)

    hidden, table, bias = normal(*shape, FEATURES), normal(VOCAB, FEATURES) / 3, normal(VOCAB)
    tokens = rng.integers(VOCAB, size=shape)
    attention_mask = np.arange(shape[1]) < PROMPT + np.array(lengths)[:, None]
    logits = torch.from_numpy(np.roll(hidden, 1, axis=1) @ table.T + bias)
    log_probs = torch_ref.log_probs(logits, torch.from_numpy(tokens), temperature=temperature)
    # Under each sign of advantage, whole rows lie above, inside and below the clipping range.
    drift = np.float32([0.5, -0.45, 0.05, -0.1, 0.55, -0.5, -0.05, 0.1])[:, None]
    old_log_probs = log_probs.numpy() - drift - normal(*shape, scale=0.2)
    return {
        "hidden": hidden,
        "table": table,
        "bias": bias,
        "tokens": tokens,
        "attention_mask": attention_mask,
        "mask": attention_mask & (np.arange(shape[1]) >= PROMPT),
        # Lopsided, since a loss that cancels to nearly 0 is mostly rounding.
        "advantages": np.float32([1.3, 1.1, 1.9, 1.6, -0.4, -0.5, -0.2, -0.3]),
        "token_advantages": normal(*shape),
        "old_log_probs": old_log_probs,
        "ref_log_probs": log_probs.numpy() + normal(*shape, scale=0.5),
        "sampler_log_probs": old_log_probs + normal(*shape, scale=0.3),
        "ref_hidden": hidden + normal(*shape, FEATURES, scale=0.5),
        "ref_table": table + normal(VOCAB, FEATURES, scale=0.1),
        "teacher_hidden": normal(*shape, FEATURES + 4),
        "teacher_table": normal(VOCAB, FEATURES + 4) / 3,
        "teacher_bias": normal(VOCAB),
        "desirable": np.arange(ROWS) % 3 != 1,
    }


def pairs(array):
    """From a peer's chosen rows followed by its rejected ones to `[pairs, 2, ...]`."""
    return array.reshape(2, -1, *array.shape[1:]).swapaxes(0, 1)


def assert_agree(lib, ours, theirs, batch):
    """Compares the loss, its gradients, and every metric that `theirs` returns."""
    expected = _run_torch(theirs, batch, torch.float32)
    actual = _run_torch(ours, batch, torch.float64) if lib is torch_ref else _run_jax(ours, batch)
    actual["metrics"] = {name: actual["metrics"][name] for name in expected["metrics"]}
    assert all(np.any(gradient) for gradient in expected["gradients"].values())
    if "margin" in expected["metrics"]:
        # A small difference of two rewards, which the peer too rounds to float32.
        assert_close(actual["metrics"].pop("margin"), expected["metrics"].pop("margin"), 2e-5)
    assert_close(actual, expected)


def _run_jax(call, batch):
    batch = jax.tree.map(jax.numpy.asarray, batch)

    def loss_fn(trained):
        return call(SimpleNamespace(**batch | trained))

    # With no outer `jit`, the tests share what each of them would compile anew.
    trained = {name: batch[name] for name in TRAINED}
    (loss, metrics), gradients = jax.value_and_grad(loss_fn, has_aux=True)(trained)
    return {"loss": loss, "metrics": metrics, "gradients": gradients}


def _run_torch(call, batch, dtype):
    batch = {
        name: torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else None)
        for name, array in batch.items()
    }
    trained = [batch[name].requires_grad_() for name in TRAINED]
    loss, metrics = call(SimpleNamespace(**batch))
    gradients = dict(zip(TRAINED, torch.autograd.grad(loss, trained), strict=True))
    results = {"loss": loss, "metrics": metrics, "gradients": gradients}
    return jax.tree.map(lambda x: x.detach().numpy() if torch.is_tensor(x) else x, results)
