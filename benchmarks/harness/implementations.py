"""Our two implementations of an op that mixes tokens, each with its distance from float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.harness.measure import UNTUNED, Contender, jax_contender
from benchmarks.harness.pytorch import require_close
from benchmarks.ops import layers
from benchmarks.ops.layers import Case

# The kernels round to bfloat16 before each matmul, of which the delta rule has six in a row.
_MOST_ERROR = 2e-2


def both_implementations(
    case: Case, inputs: list[jax.Array], cotangents: list[jax.Array]
) -> tuple[list[Contender], Callable[[Contender, float], Contender]]:
    """Returns Triton's and XLA's passes, and what adds a contender's distance from float32.

    The reference is XLA's, since a plain one would keep a state for every token, or all scores.
    """
    passes = functools.partial(layers.both_passes, case)
    with jax.default_matmul_precision("highest"):
        wide = jax.tree.map(lambda each: each.astype(jnp.float32), (inputs, cotangents))
        # XLA would spend minutes tuning these exact matmuls.
        expected = jax.jit(passes("xla"), compiler_options=UNTUNED)(*wide)

    def judge(contender: Contender, limit: float) -> Contender:
        pairs = zip(contender.run(), expected, strict=True)
        contender.figures["error"] = max(
            require_close(contender.name, *pair, limit) for pair in pairs
        )
        return contender

    found = (jax_contender(name, passes(name), inputs, cotangents) for name in ("triton", "xla"))
    return [judge(each, _MOST_ERROR) for each in found], judge
