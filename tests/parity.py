"""Compares any op's values and gradients with `torch_ref`'s in float64.

A test writes the call once, as `call(lib, **arrays)`, and it runs with each library as `lib`.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import torch

import fusedjax
import torch_ref

# Relative norm, by the narrowest input. In 16 bits a gradient is rounded up to three times.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 6e-3}
# Options that change how the work is done, and its result by rounding alone.
_NOT_IN_THE_REFERENCE = ("chunk_size", "dtype")


class Api:
    """fusedjax, with `implementation` filled in."""

    xp = jnp

    def __init__(self, implementation):
        self.implementation = implementation

    def __getattr__(self, name):
        function = getattr(fusedjax, name)
        if (
            inspect.ismodule(function)
            or "implementation" not in inspect.signature(function).parameters
        ):
            return function
        return functools.partial(function, implementation=self.implementation)


class _Reference:
    xp = torch

    def __getattr__(self, name):
        function = getattr(torch_ref, name)
        if not inspect.isfunction(function):
            return function
        return lambda *args, **options: function(
            *args,
            **{key: value for key, value in options.items() if key not in _NOT_IN_THE_REFERENCE},
        )


def relative_error(actual, expected):
    """An absolute tolerance would accept zeros wherever gradients are small."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    difference = np.linalg.norm(actual - expected)
    return 0.0 if difference == 0 else difference / np.linalg.norm(expected)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares two pytrees, leaf by leaf."""
    leaves = jax.tree.leaves_with_path(actual)
    assert leaves
    for (path, got), want in zip(leaves, jax.tree.leaves(expected), strict=True):
        error = relative_error(got, want)
        assert error <= tolerance, f"{jax.tree_util.keystr(path)}: relative error {error:.1e}"


def run_both(api, call, inputs, constants):
    """Returns our outputs and gradients, and the reference's, under one random cotangent."""
    inputs = jax.device_put(inputs)

    def ours(inputs, constants):
        outputs = call(api, **inputs, **constants)
        return jax.tree.map(lambda out: out if out.dtype.kind != "i" else 1.0 * out, outputs)

    # One trace gives the outputs' shapes, and then serves the whole program.
    @functools.partial(jax.jit, inline=True)
    def forward(inputs, constants):
        return jax.vjp(lambda inputs: ours(inputs, constants), inputs)

    # Cotangents of 1 would pass a backward rule that ignores them.
    rng = np.random.default_rng(1)
    cotangents = jax.tree.map(
        lambda out: np.asarray(
            rng.uniform(0.5, 2, out.shape) * rng.choice([-1, 1], out.shape), out.dtype
        ),
        forward.eval_shape(inputs, constants)[0],
    )

    @jax.jit
    def value_and_gradients(inputs, constants, cotangents):
        outputs, pull_back = forward(inputs, constants)
        return {"output": outputs, "gradient": pull_back(cotangents)[0]}

    leaves = {name: _to_torch(array).requires_grad_() for name, array in inputs.items()}
    # A tensor that the reference made on the default device would fail for inputs on a GPU.
    with torch.device("meta"):
        outputs = call(_Reference(), **leaves, **jax.tree.map(_to_torch, constants))
    assert jax.tree.structure(outputs) == jax.tree.structure(cotangents)
    # Metrics are detached there, so any gradient that ours let through would show.
    products = jax.tree.map(lambda out, each: (out * _to_torch(each)).sum(), outputs, cotangents)
    gradients = torch.autograd.grad(
        sum(jax.tree.leaves(products)), list(leaves.values()), materialize_grads=True
    )
    expected = {"output": outputs, "gradient": dict(zip(leaves, gradients, strict=True))}
    expected = jax.tree.map(lambda tensor: tensor.detach().numpy(), expected)
    return value_and_gradients(inputs, constants, cotangents), expected


def assert_parity(
    api, call, inputs, constants, tolerance=None, output_tolerance=None, *, rounds_once=False
):
    """Checks the outputs of `call`, and the gradient of each of `inputs`.

    With `rounds_once`, each must also meet its own dtype's tolerance, however narrow the inputs.
    """
    actual, expected = run_both(api, call, inputs, constants)
    tolerance = tolerance or max(TOLERANCES[array.dtype.name] for array in inputs.values())
    assert_close(actual["output"], expected["output"], output_tolerance or tolerance)
    assert_close(actual["gradient"], expected["gradient"], tolerance)
    for name, array in inputs.items():
        assert actual["gradient"][name].dtype == array.dtype, name
    if rounds_once:
        leaves = jax.tree.leaves_with_path(actual)
        for (path, got), want in zip(leaves, jax.tree.leaves(expected), strict=True):
            assert_close({jax.tree_util.keystr(path): got}, want, TOLERANCES[got.dtype.name])
    return actual


def assert_stacked_parity(api, layer, stacked, transform):
    """Checks `layer` on each slice of `stacked`, under "vmap" or "scan and checkpoint"."""

    def call(lib, **arrays):
        def one(each):
            return layer(lib, **each)

        if lib.xp is not jnp:
            slices = zip(*arrays.values(), strict=True)
            return torch.stack([one(dict(zip(arrays, each, strict=True))) for each in slices])
        if transform == "vmap":
            return jax.vmap(one)(arrays)
        return jax.lax.map(jax.checkpoint(one), arrays)

    assert_parity(api, call, stacked, {})


def assert_same_values(api, call, inputs, constants):
    """Checks the outputs of an op that has no gradient. They must be as exact as float32."""
    actual = jax.jit(lambda arrays: call(api, **arrays))(inputs | constants)
    tensors = jax.tree.map(_to_torch, inputs | constants)
    with torch.device("meta"):
        expected = call(_Reference(), **tensors)
    assert_close(actual, expected)


def _to_torch(array):
    array = np.asarray(array)
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return torch.from_numpy(np.array(array, np.float64 if is_float else array.dtype))
