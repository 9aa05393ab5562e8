"""Comparisons with Tunix's stock losses."""

import jax
import numpy as np
import optax
from flax import nnx
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

from tests.integrations.tunix.batches import sft_batch


def gap(actual, expected):
    """The relative norm of the difference of two pytrees, each taken as one vector."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    got, want = (
        np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def differentiate(loss_fn, wrt=nnx.Param):
    """Gives the `LossOutput`, and the gradients of its sum, which are what the trainer takes."""

    def total(model, batch):
        output = loss_fn(model, **batch)
        return output.primary_loss.unreduced_sum, output

    return nnx.jit(nnx.grad(total, argnums=nnx.DiffState(0, wrt), has_aux=True))


def assert_same(ours, stock, model, batch, *, wrt=nnx.Param, tolerance=1e-5):
    (gradients, output), (stock_gradients, stock_output) = jax.device_get(
        [differentiate(loss_fn, wrt)(model, batch) for loss_fn in (ours, stock)]
    )
    # The structure holds the metrics' names, and each one's `eps` and `min_denom`.
    assert jax.tree.structure(output) == jax.tree.structure(stock_output)
    loss, stock_loss = output.primary_loss, stock_output.primary_loss
    assert loss.denominator == stock_loss.denominator > 0
    assert gap(loss.unreduced_sum, stock_loss.unreduced_sum) < tolerance
    assert gap(gradients, stock_gradients) < tolerance
    for name, expected in stock_output.aux_metrics.items():
        pairs = zip(*map(jax.tree.leaves, (output.aux_metrics[name], expected)), strict=True)
        for got, want in pairs:
            np.testing.assert_allclose(got, want, 2 * tolerance, tolerance / 10, err_msg=name)
    return output


def parameters(model):
    return jax.device_get(jax.tree.leaves(nnx.state(model, nnx.Param)))


def change(model, before):
    return [new - old for new, old in zip(parameters(model), before, strict=True)]


def train(model, loss_fn, **options):
    """Returns how two steps change the parameters, and the losses that the trainer logs."""
    before = parameters(model)
    trainer = PeftTrainer(model, optax.sgd(0.5), TrainingConfig(eval_every_n_steps=2, **options))
    steps = 2 * options.get("gradient_accumulation_steps", 1)
    batches = [sft_batch(seed=seed) for seed in range(steps)]
    trainer.with_loss_fn(loss_fn).train(batches, batches[:1])
    assert trainer.train_steps == 2
    history = trainer.metrics_logger.get_metric_history
    return change(model, before), np.concatenate(
        [history("", "loss", m) for m in ("train", "eval")]
    )
