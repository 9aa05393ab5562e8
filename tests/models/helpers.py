"""Small models with every parameter randomised, and comparisons by relative norm."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fusedjax import models

# No two sizes are equal, so a transposed or swapped tensor cannot fit.
TINY = {
    "model_type": "llama",
    "vocab_size": 131,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,  # Or Llama's default would end some rows early.
}


def random_values(rng, name, shape):
    """Leaves no scale at 1 and no bias at 0, which would hide a parameter that is not used."""
    return rng.standard_normal(shape) * 0.3 + ("norm" in name)


def tiny_model(seed=0, *, dtype=jnp.float32, param_dtype=jnp.float32, remat=False, **settings):
    options = {"dtype": dtype, "param_dtype": param_dtype, "remat": remat}
    model = nnx.eval_shape(lambda: models.from_config(TINY | settings, rngs=nnx.Rngs(0), **options))
    return randomised(model, seed)


def randomised(model, seed):
    rng = np.random.default_rng(seed)
    for path, parameter in nnx.iter_graph(model):
        if isinstance(parameter, nnx.Param):
            values = random_values(rng, str(path), parameter.shape)
            parameter.set_value(jnp.asarray(values.astype(parameter.dtype)))
    return model


def random_tokens(*shape):
    return np.random.default_rng(1).integers(TINY["vocab_size"], size=shape)


def by_name(tree):
    """Returns a model's parameters, or their gradients, by dotted name."""
    state = tree if isinstance(tree, nnx.State) else nnx.state(tree)
    flat = nnx.to_flat_state(state)
    return {".".join(map(str, path)): np.asarray(value[...]) for path, value in flat}


def whole_logits(model, tokens, **inputs):
    head = model.head
    return model(tokens, **inputs) @ (head.kernel.T if head.is_tied else head.kernel)


jitted_logits = jax.jit(whole_logits)


def assert_close(got, want, tolerance=1e-5, name="value"):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape, name
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    assert error < tolerance, f"{name}: relative error {error:.1e}"


def assert_all_close(got, want, tolerance=1e-5):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


def same_weights(first, second):
    first, second = by_name(first), by_name(second)
    return first.keys() == second.keys() and all(
        first[name].dtype == second[name].dtype and np.array_equal(first[name], second[name])
        for name in first
    )


def shapes_in(jaxpr, primitive=None):
    """Yields the shape of every array that a traced program makes, inside its loops too."""
    for equation in jaxpr.eqns:
        if primitive in (None, equation.primitive.name):
            yield from (getattr(variable.aval, "shape", ()) for variable in equation.outvars)
        for inner in jax.tree.leaves(equation.params):
            inner = getattr(inner, "jaxpr", inner)
            if hasattr(inner, "eqns"):
                yield from shapes_in(inner, primitive)
