"""What a case takes by default, and how far its kernels are from XLA."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._runtime.implementation import Choice, Implementation, recording
from fusedjax._self_check.cases import Case

# Both sides round, so these are five times what most ops are allowed against float64.
TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 5e-5}


def default_choice(case: Case, dtype: np.dtype) -> Choice:
    """Returns what the call itself decides."""
    with recording() as choices:
        shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in case.shapes)
        # A new function, which JAX cannot have traced before
        jax.eval_shape(functools.partial(case.call, implementation=None), *shapes)
    return next(choice for choice in choices if not choice.is_named)


def distance(case: Case, dtype: np.dtype) -> float:
    """Returns the largest relative error of the kernels' outputs and gradients, or NaN."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in case.shapes]
    actual, expected = _results(case, "triton", inputs), _results(case, "xla", inputs)
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]))


def both_passes(case: Case, implementation: Implementation, *arrays: jax.Array) -> Any:
    """Returns the case's outputs, and its inputs' gradients."""
    call = functools.partial(case.call, implementation=implementation)
    outputs, pull_back = jax.vjp(call, *arrays)
    return outputs, pull_back(jax.tree.map(_cotangent, outputs))


def _results(case: Case, implementation: Implementation, inputs: list[Any]) -> list[np.ndarray]:
    run = functools.partial(both_passes, case, implementation)
    # Tuning these tiny matmuls would take most of the run.
    results = jax.jit(run, compiler_options={"xla_gpu_autotune_level": 0})(*inputs)
    return [np.asarray(each, np.float64) for each in jax.tree.leaves(results)]


def _cotangent(output: jax.Array) -> jax.Array:
    """A mean's is scaled, as a float16 loss is, so that its gradients do not underflow."""
    if not output.ndim:
        return jnp.full_like(output, 128)
    values = np.random.default_rng(1).standard_normal(output.shape, np.float32)
    return jnp.asarray(values, output.dtype)
