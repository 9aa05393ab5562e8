"""The optimizer inside Optax's wrappers, Flax and Orbax."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from fusedjax import optim
from tests.donation import assert_updates_in_place
from tests.optim.runs import assert_same_bits, every_width, normal, reference, run, stepper
from tests.parity import assert_close

START, GRADIENTS = normal(7, 33, dtype=jnp.bfloat16), normal(6, 7, 33, dtype=jnp.bfloat16, seed=1)


def test_after_clipping():
    start, gradients = normal(33), normal(6, 33, seed=1) * np.float32([[9], [1]] * 3)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optim.adamw(0.1, moment_bits=32))
    clipped = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    assert_close(
        run(optimizer, start, gradients)[0] - start, reference(start, clipped, 0.1) - start
    )


@every_width
def test_accumulating_takes_the_steps_of_the_mean_gradients(bits):
    optimizer = optim.adamw(1e-3, moment_bits=bits)
    end, state = run(optax.MultiSteps(optimizer, 2), START, np.repeat(GRADIENTS, 2, 0))
    assert state.inner_opt_state.count == 6
    # Other random bits would put them about as far apart as either has moved.
    assert_close(end - START, run(optimizer, START, GRADIENTS)[0] - START, 0.05)


@every_width
def test_injected_options_can_change_between_steps(bits):
    inject = optax.inject_hyperparams(optim.adamw, hyperparam_dtype=jnp.float32)
    optimizer, start = inject(1.0, moment_bits=bits), np.zeros((7, 33), jnp.bfloat16)
    state = optimizer.init(start)
    state.hyperparams["learning_rate"] = jnp.float32(0.01)
    end, _ = run(optimizer, start, GRADIENTS, state)
    assert_close(end, reference(start, GRADIENTS, 0.01), 0.1 if bits == 8 else 0.01)


@every_width
def test_a_donated_step_updates_in_place(bits):
    optimizer, weight = optim.adamw(1e-3, moment_bits=bits), jnp.asarray(START)
    state, step = optimizer.init(weight), jax.jit(stepper(optimizer), donate_argnums=(0, 1))
    assert_updates_in_place(step.lower(weight, state, GRADIENTS[0]), (weight, state))
    expected = jax.device_get(jax.jit(stepper(optimizer))(weight, state, GRADIENTS[0]))
    assert_same_bits(step(weight, state, GRADIENTS[0]), expected)


@pytest.mark.wide
@every_width
def test_a_flax_run_resumed_through_orbax_gives_the_same_bits(bits, tmp_path):
    transformation = optim.adamw(
        optax.cosine_decay_schedule(0.01, 8),
        mask=lambda params: jax.tree.map(lambda weight: weight.ndim > 1, params),
        moment_bits=bits,
    )

    def make():
        model = nnx.Linear(33, 5, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(START)).mean())(model)
        optimizer.update(model, gradients)
        return loss

    whole = make()
    losses = [step(*whole) for _ in range(3)]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(whole))
        checkpointer.wait_until_finished()
        resumed = make()
        nnx.update(resumed, checkpointer.restore(tmp_path / "saved", nnx.state(resumed)))
    for _ in range(3):
        losses.append(step(*whole))
        step(*resumed)
    assert losses[-1] < losses[0] / 2
    assert_same_bits(nnx.state(resumed), nnx.state(whole))


def test_making_one_needs_no_flax_and_starts_no_backend():
    program = (
        "import sys; from fusedjax import optim; from jax._src import xla_bridge;"
        "optim.adamw(1e-5); print('flax' in sys.modules, xla_bridge.backends_are_initialized())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "False False", done.stderr
