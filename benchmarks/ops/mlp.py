"""A gated MLP in bfloat16 and in float8, beside its bare matmuls."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import fusedjax
from benchmarks.harness import workloads
from benchmarks.harness.measure import Contender, jax_contender, race
from benchmarks.harness.pytorch import require_close
from benchmarks.ops import layers
from benchmarks.results.markdown import Results

# The tokens, and the features outside and inside, of Llama 3.2 1B and of Llama 3.1 8B
SHAPES = (16_384, 2048, 8192), (16_384, 4096, 14_336)
# A gradient has been through three products in float8.
_MOST_ERROR = 0.12


def measure() -> Results:
    """Returns the figures of both passes at each shape."""
    return {f"H={each[1]}, I={each[2]:,}": race(contenders(*each)) for each in SHAPES}


def contenders(tokens: int, features: int, width: int) -> list[Contender]:
    """Each has its largest distance from XLA's results in bfloat16."""
    shapes = (tokens, features), (features, width), (features, width), (width, features)
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 5)
    deviations = 1.0, *(1 / math.sqrt(each[0]) for each in shapes[1:])
    inputs = [*map(workloads.normal, keys, shapes, deviations)]
    cotangents = [inputs[0][::-1]]
    case = layers.Case(lambda way, *arrays: way(*arrays), lambda _: (), math.nan, {})
    in_float8 = functools.partial(fusedjax.gated_mlp, matmul_dtype=jnp.float8_e4m3fn)
    ways: dict[str, Any] = {
        "XLA": functools.partial(_mlp, lambda gate, up: jax.nn.silu(gate) * up),
        "With `swiglu`": functools.partial(_mlp, fusedjax.swiglu),
        "`gated_mlp`": functools.partial(fusedjax.gated_mlp, implementation="triton"),
        "In float8": functools.partial(in_float8, implementation="triton"),
        "In float8, through XLA": functools.partial(in_float8, implementation="xla"),
    }
    found = [
        jax_contender(name, layers.both_passes(case, way), inputs, cotangents)
        for name, way in ways.items()
    ]
    for each in found:
        pairs = zip(each.run(), found[0].run(), strict=True)
        each.figures["error"] = max(require_close(each.name, *x, _MOST_ERROR) for x in pairs)
    wide = workloads.normal(keys[4], (tokens, width), 1.0)
    arrays = wide, wide[::-1], inputs[0], *cotangents, *inputs[1:]
    return [jax_contender("floor", _matmuls, *arrays), *found]


def _mlp(activate: Callable[..., Any], x: Any, gate: Any, up: Any, down: Any) -> jax.Array:
    return activate(x @ gate, x @ up) @ down


def _matmuls(first: Any, second: Any, x: Any, dy: Any, gate: Any, up: Any, down: Any) -> Any:
    forward = x @ gate, x @ up, first @ down
    of_weights = x.T @ first, x.T @ second, first.T @ dy
    return *forward, dy @ down.T, first @ gate.T, second @ up.T, *of_weights
