"""What the sharded path costs by itself: the same call on a mesh of one device, and on none."""

import functools
from typing import Any

import jax
from jax.sharding import AxisType

import fusedjax
from benchmarks.harness import workloads
from benchmarks.harness.measure import jax_contender, race
from benchmarks.harness.pytorch import require_close
from benchmarks.harness.workloads import INITIAL_DEVIATION, Shape, with_gradients

_SPLITS = {
    "FSDP": fusedjax.Axes(batch="x", features="x"),
    "vocabulary": fusedjax.Axes(vocab="x"),
}
_LOSSES: dict[str, Any] = {
    "`linear_cross_entropy`": fusedjax.linear_cross_entropy,
    "`linear_log_probs`": fusedjax.linear_log_probs,
}


def measure(shape: Shape) -> dict[str, dict[str, dict[str, float]]]:
    """Returns each loss's figures, for each kind of mesh and split."""
    arrays = workloads.make_inputs(shape, INITIAL_DEVIATION)
    return {name: _measure_loss(name, loss, arrays) for name, loss in _LOSSES.items()}


def _measure_loss(name: str, loss: Any, arrays: Any) -> dict[str, dict[str, float]]:
    contenders = [jax_contender("No mesh", with_gradients(loss, 2), *arrays)]
    expected = jax.tree.leaves(contenders[0].run())
    for kind, (split, axes) in zip(
        (AxisType.Auto, AxisType.Explicit), _SPLITS.items(), strict=True
    ):
        specs = jax.P(axes.batch), jax.P(axes.features, axes.vocab), jax.P(axes.batch)
        with jax.set_mesh(jax.make_mesh((1,), ("x",), (kind,))):
            train = with_gradients(functools.partial(loss, axes=axes), 2)
            contender = jax_contender(
                f"{kind.name}, {split}", train, *jax.device_put(arrays, specs)
            )
        for actual, wanted in zip(jax.tree.leaves(contender.run()), expected, strict=True):
            require_close(f"{name}, {contender.name}", actual, wanted)
        contenders.append(contender)
    return race(contenders)
