"""What XLA makes of a step on a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fusedjax import optim
from tests.optim.runs import every_width, stepper

pytestmark = pytest.mark.gpu


@every_width
@pytest.mark.parametrize("is_clipped", [False, True])
def test_each_weight_takes_one_kernel_and_no_temporary(is_clipped, bits):
    shapes = (4096, 14336), (4096, 14336), (8, 1024, 4097)
    weights = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    optimizer = optim.adamw(optax.cosine_decay_schedule(1e-5, 100), moment_bits=bits)
    if is_clipped:
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)
    step = jax.jit(stepper(optimizer), donate_argnums=(0, 1))
    compiled = step.lower(weights, jax.eval_shape(optimizer.init, weights), weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    results = re.findall(r"= (.*?) (?:fusion|copy)\(", compiled.as_text().split("ENTRY")[-1])
    assert sum("4096,14336]" in each or "1024,4097]" in each for each in results) == len(shapes)


def test_a_leaf_of_over_two_billion_elements():
    weight, optimizer = jnp.ones((2**15 + 1, 2**16), jnp.bfloat16), optim.adamw(1e-3, moment_bits=8)
    step = jax.jit(lambda w, s: stepper(optimizer)(w, s, w), donate_argnums=(0, 1))
    weight, _ = step(weight, optimizer.init(weight))
    means = jax.jit(lambda w: (1 - w).mean(1, dtype=jnp.float32))(weight)
    np.testing.assert_allclose(means, 1e-3, rtol=0.05)
