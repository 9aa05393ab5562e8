"""The layers under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests.losses.head.transformations import TRANSFORMS, data_mesh, grad_of_scan_of_checkpoint
from tests.ops.layers.problems import NORMS, OPS, caller, make_problem
from tests.parity import Api, assert_close


class Plain:
    """The ops that `block` calls, left to JAX's own differentiation."""

    @staticmethod
    def geglu(gate, up):
        return jax.nn.gelu(gate) * up

    @staticmethod
    def add_rms_norm(x, residual, scale):
        total = x + residual
        return total / jnp.sqrt((total**2).mean(-1, keepdims=True) + 1e-6) * scale, total

    @staticmethod
    def group_norm(x, scale, bias, num_groups):
        grouped = x.reshape(len(x), -1, num_groups, len(scale) // num_groups)
        return jax.nn.standardize(grouped, (1, 3), epsilon=1e-6).reshape(x.shape) * scale + bias

    @staticmethod
    def rope(x, positions):
        pairs = x.shape[-1] // 2
        angles = positions[..., None, None] * 1e4 ** -(np.arange(pairs) / pairs)
        turned = (x[..., :pairs] + 1j * x[..., pairs:]) * jnp.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag], -1)


def block(lib, x, parameters, positions):
    """A loss through each kind of layer. `x` may lack its batch axis."""
    x, positions = x.reshape(-1, *x.shape[-3:]), positions.reshape(-1, positions.shape[-1])
    normed = lib.group_norm(x, parameters[0], parameters[1], num_groups=2)
    normed, total = lib.add_rms_norm(lib.rope(normed, positions), x, parameters[2])
    # Inside `shard_map`, this `up` is replicated and the gate is not.
    gated = lib.geglu(normed, jnp.broadcast_to(parameters[3], x.shape))
    return jnp.square(gated + total).mean()


@pytest.fixture
def batch():
    inputs, constants = make_problem("rope", shape=(4, 2, 1, 8))
    parameters = np.random.default_rng(1).standard_normal((4, 8), np.float32)
    return inputs["x"], parameters, constants["positions"] % 8


def run(transform, lib, batch):
    return jax.jit(functools.partial(transform, functools.partial(block, lib)))(*batch)


@pytest.mark.wide
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nestings(name_implementation, transform, batch):
    expected = run(transform, Plain, batch)
    for implementation in ("xla", "triton"):
        assert_close(run(transform, name_implementation(implementation), batch), expected)


def test_xla_s_layers_add_no_barrier(batch):
    """With barriers, XLA miscompiles `grad_of_scan_of_checkpoint` on a GPU, and only there."""

    def barriers(lib):
        step = functools.partial(grad_of_scan_of_checkpoint, functools.partial(block, lib))
        return jax.jit(step).lower(*batch).as_text().count("optimization_barrier")

    assert barriers(Api("xla")) == barriers(Plain) == 1


def test_replicated_inputs_turned_by_sharded_positions(api, batch):
    x, _, positions = batch

    def total(lib, x):
        @jax.shard_map(mesh=data_mesh(), in_specs=(P(), P("data")), out_specs=P("data"))
        def turn(x, positions):
            return lib.rope(jnp.broadcast_to(x, (len(positions), *x.shape)), positions)

        return jnp.sin(turn(x, positions)).sum()

    actual, expected = (jax.jit(jax.grad(functools.partial(total, lib))) for lib in (api, Plain))
    assert_close(actual(x[0]), expected(x[0]))


def forward(loss, x):
    return jax.jvp(loss, (x,), (jnp.sin(x),))[1]


def forward_over_reverse(loss, x):
    return forward(jax.grad(loss), x)


def reverse_over_reverse(loss, x):
    return jax.grad(lambda x: jnp.square(jax.grad(loss)(x)).sum())(x)


@pytest.mark.wide
@pytest.mark.parametrize("derivative", [forward, forward_over_reverse, reverse_over_reverse])
def test_xla_gives_forward_mode_and_second_derivatives(derivative, batch):
    def transform(loss, x, *rest):
        return derivative(lambda x: loss(x, *rest), x)

    assert_close(run(transform, Api("xla"), batch), run(transform, Plain, batch))


@pytest.mark.parametrize("op", ["geglu", "add_rms_norm", "group_norm", "rope"])
def test_triton_refuses_forward_mode_and_second_derivatives(name_implementation, op):
    api, (inputs, constants) = name_implementation("triton"), make_problem(op)
    name, x = next(iter(inputs.items()))

    def apply(x):
        return sum(jax.tree.leaves(caller(op)(api, **inputs | {name: x}, **constants)))

    def lower(derivative, function):
        return jax.jit(functools.partial(derivative, function)).lower(x)

    def of_the_cotangent(cotangent):
        return jax.vjp(apply, x)[1](cotangent)[0].sum()

    with pytest.raises(TypeError, match="forward-mode"):
        lower(forward, apply)
    for derivative, function in (
        (forward_over_reverse, lambda x: apply(x).sum()),
        (reverse_over_reverse, lambda x: apply(x).sum()),
        (forward, of_the_cotangent),
    ):
        with pytest.raises(NotImplementedError, match='pass implementation="xla"'):
            lower(derivative, function)


@pytest.mark.parametrize("op", ["add_rms_norm", "group_norm"])
def test_another_epsilon_compiles_nothing(api, op):
    inputs, _ = make_problem(op, shape=(2, 18))
    first = caller(op, epsilon=0.1)(api, **inputs)
    with jax.no_tracing(True):
        second = caller(op, epsilon=5.0)(api, **inputs)
    assert not np.allclose(jax.tree.leaves(first)[0], jax.tree.leaves(second)[0], rtol=0.01)


@pytest.mark.parametrize("op", OPS)
def test_the_backward_pass_keeps_only_inputs_and_statistics(api, op):
    inputs, constants = make_problem(op, jnp.bfloat16)

    def residuals(inputs, constants):
        outputs, pull_back = jax.vjp(lambda each: caller(op)(api, **each, **constants), inputs)
        return outputs, jax.tree.leaves(pull_back)

    with jax.numpy_rank_promotion("raise"):
        outputs, kept = jax.device_get(jax.jit(residuals)(inputs, constants))
    expected = [] if op == "rope" else [each for each in inputs.values() if each.ndim > 1]
    if op == "add_rms_norm":
        expected = [outputs[1]]
    # One number for each row or group, or the positions.
    most = {"group_norm": 2 * 6, "rope": 2 * 7}.get(op, 2 * 7 * 5 if op in NORMS else 0)
    large = [each.tobytes() for each in kept if each.size > most and each.shape != (18,)]
    assert sorted(large) == sorted(each.tobytes() for each in expected)
    assert len(kept) - len(large) <= 6, "Scale, bias, epsilon, and at most three statistics."
