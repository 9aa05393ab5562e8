"""What a case takes by default, and how far its kernels are from XLA."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fusedjax
from fusedjax._runtime.implementation import Choice, Implementation, recording
from fusedjax.ops._case import Case

# Both sides round, so these are five times what most ops are allowed against float64.
TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 5e-5}


@dataclasses.dataclass(frozen=True)
class Library:
    """fusedjax as a case's `lib`, with `implementation` filled in."""

    implementation: Implementation
    xp = jnp

    def __getattr__(self, name: str) -> Any:
        found = getattr(fusedjax, name)
        if inspect.isfunction(found) and "implementation" in inspect.signature(found).parameters:
            return functools.partial(found, implementation=self.implementation)
        return found


def default_choice(case: Case, dtype: np.dtype) -> Choice:
    """Returns what the call itself decides."""
    with recording() as choices:
        # A new function, which JAX cannot have traced before
        jax.eval_shape(functools.partial(_outputs, case, None), case.shapes(dtype))
    return next(choice for choice in choices if not choice.is_named)


def distance(case: Case, dtype: np.dtype) -> float:
    """Returns the largest relative error of the kernels' outputs and gradients, or NaN."""
    inputs = case.sample(dtype)
    actual, expected = _results(case, "triton", inputs), _results(case, "xla", inputs)
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]))


def both_passes(case: Case, implementation: Implementation, inputs: dict[str, Any]) -> Any:
    """Returns the case's outputs, and its inputs' gradients."""
    if not case.has_gradients:
        return _outputs(case, implementation, inputs)
    outputs, pull_back = jax.vjp(functools.partial(_outputs, case, implementation), inputs)
    return outputs, pull_back(jax.tree.map(_cotangent, outputs))


def _outputs(case: Case, implementation: Implementation, inputs: dict[str, Any]) -> Any:
    return case.run(Library(implementation), **inputs, **case.constants)


def _results(case: Case, implementation: Implementation, inputs: Any) -> list[np.ndarray]:
    run = functools.partial(both_passes, case, implementation)
    # Tuning these tiny matmuls would take most of the run.
    results = jax.jit(run, compiler_options={"xla_gpu_autotune_level": 0})(inputs)
    return [np.asarray(each, np.float64) for each in jax.tree.leaves(results)]


def _cotangent(output: jax.Array) -> jax.Array:
    """A mean's is scaled, as a float16 loss is, so that its gradients do not underflow."""
    if not output.ndim:
        return jnp.full_like(output, 128)
    values = np.random.default_rng(1).standard_normal(output.shape, np.float32)
    return jnp.asarray(values, output.dtype)
