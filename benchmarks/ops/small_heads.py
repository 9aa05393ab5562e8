"""The head at small and odd shapes, where a fused head has the least to gain."""

import jax

import fusedjax
from benchmarks.harness import workloads
from benchmarks.harness.device_time import race_on_device
from benchmarks.harness.measure import Contender, jax_contender, race
from benchmarks.harness.pytorch import require_close
from benchmarks.harness.workloads import INITIAL_DEVIATION, Shape, on_head, with_gradients

_SHAPES = (Shape(576, 50_257, 512), Shape(576, 50_257), Shape(2048, 151_936, 512))
_LOSSES = {
    "linear_cross_entropy": on_head(fusedjax.linear_cross_entropy, False),
    "linear_log_probs": lambda *arrays: -fusedjax.linear_log_probs(*arrays).mean(),
    "Our XLA": on_head(fusedjax.linear_cross_entropy, False, implementation="xla"),
    "Optax": workloads.whole_logits,
    "Optax, checkpointed": lambda hidden, kernel, labels: jax.checkpoint(
        workloads.optax_cross_entropy
    )(hidden @ kernel, labels),
}


def measure() -> dict[str, dict[str, dict[str, float]]]:
    """Races the defaults and XLA at each shape, by kernel time and with the host's."""
    timed: dict[str, dict[str, dict[str, float]]] = {}
    for shape in _SHAPES:
        name, found = f"{shape.tokens:,} tokens, {shape}", contenders(shape)
        timed |= {f"{name}: kernels": race_on_device(found), f"{name}: wall": race(found)}
    return timed


def contenders(shape: Shape) -> list[Contender]:
    """Returns the defaults and then their rivals, having compared their results."""
    arrays = workloads.make_inputs(shape, INITIAL_DEVIATION)
    found = [jax_contender(name, with_gradients(f, 2), *arrays) for name, f in _LOSSES.items()]
    for each in found[1:]:
        for actual, expected in zip(each.run(), found[0].run(), strict=True):
            require_close(f"{shape}, {each.name}", actual, expected)
    return found
