"""Random inputs for each layer op, and one way to call them all."""

import functools

import jax
import numpy as np

# In their public order.
ARGUMENTS = {
    "geglu": ("gate", "up"),
    "swiglu": ("gate", "up"),
    "rms_norm": ("x", "scale"),
    "add_rms_norm": ("x", "residual", "scale"),
    "gated_rms_norm": ("x", "gate", "scale"),
    "layer_norm": ("x", "scale", "bias"),
    "group_norm": ("x", "scale", "bias"),
    "rope": ("x", "positions"),
}
OPS = tuple(ARGUMENTS)
RMS_NORMS = ("rms_norm", "add_rms_norm", "gated_rms_norm")
ROW_NORMS = (*RMS_NORMS, "layer_norm")
NORMS = (*ROW_NORMS, "group_norm")
PARAMETERS = ("scale", "bias")
# No axis fills a block.
SHAPE = (2, 7, 5, 18)


def make_problem(op, dtype=np.float32, shape=SHAPE, *, channel_axis=-1, seed=0, **dtypes):
    """Returns the arrays that get gradients, and the others. `dtypes` sets single arrays'."""
    rng = np.random.default_rng(seed)
    inputs, constants = {}, {}
    for name in ARGUMENTS[op]:
        if name == "positions":
            # Rounding an angle to float32 costs 6e-8 a position, so these stay small.
            constants[name] = rng.integers(64, size=shape[:-2], dtype=np.int32)
            continue
        size = shape[channel_axis] if name in PARAMETERS else shape
        # With mean 0 and variance 1, a norm that left out its statistics would nearly pass.
        inputs[name] = np.asarray(rng.normal(0.5, 1.5, size), dtypes.get(name, dtype))
    return inputs, constants


def caller(op, **options):
    """Returns `call(lib, **arrays)`. An absent array is `None`, and an extra one is an option."""
    defaults = {"num_groups": 6} if op == "group_norm" else {}

    def call(lib, **arrays):
        by_position = [arrays.pop(name, None) for name in ARGUMENTS[op]]
        return getattr(lib, op)(*by_position, **arrays, **defaults | options)

    return call


def outputs_and_gradients(lib, call, inputs, constants):
    """Pulls back a cotangent that differs between elements, and does not depend on the inputs."""
    outputs, pull_back = jax.vjp(lambda inputs: call(lib, **inputs, **constants), inputs)
    cotangents = jax.tree.map(
        lambda out: np.cos(np.arange(out.size)).reshape(out.shape).astype(out.dtype), outputs
    )
    return outputs, pull_back(cotangents)[0]


def compiled(lib, call):
    """Returns `outputs_and_gradients` as a function of the inputs and the constants."""
    return jax.jit(functools.partial(outputs_and_gradients, lib, call))
