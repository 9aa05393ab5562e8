"""Sizes that only a GPU reaches: pipelined loops, split groups and 64-bit offsets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax.ops.group_norm.kernel_tile import GroupTiles
from tests.ops.layers.problems import (
    ARGUMENTS,
    PARAMETERS,
    ROW_NORMS,
    caller,
    compiled,
    make_problem,
)
from tests.parity import Api, assert_close, assert_parity

pytestmark = pytest.mark.gpu
both_widths = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
WIDE_PARAMETERS = dict.fromkeys(PARAMETERS, np.float32)


@pytest.fixture
def triton(name_implementation):
    return name_implementation("triton")


@both_widths
@pytest.mark.parametrize("op", ["geglu", "swiglu"])
def test_gates_of_many_blocks(triton, op, dtype):
    assert_parity(triton, caller(op), *make_problem(op, dtype, (1031, 1001)))


@both_widths
@pytest.mark.parametrize(
    "shape", [(4099, 1001), (1100, 4096), (270, 16_384), (170, 20_000)], ids=str
)
@pytest.mark.parametrize("op", ROW_NORMS)
def test_row_norms_whose_programs_take_several_steps(triton, op, shape, dtype):
    problem = make_problem(op, dtype, shape, **WIDE_PARAMETERS)
    # A float32 gradient of the scale shows one dropped row. `add_rms_norm` rounds its sum first.
    assert_parity(triton, caller(op), *problem, rounds_once=op != "add_rms_norm")


@both_widths
@pytest.mark.parametrize(
    ("shape", "channel_axis", "num_groups", "is_whole"),
    [
        ((16, 31, 33, 320), -1, 32, True),
        ((8, 128, 64, 80), 1, 16, True),
        ((7, 160, 64, 80), 1, 16, True),
        ((50, 9, 11, 320), -1, 32, True),
        ((2, 181, 183, 96), -1, 32, False),
        ((2, 30, 301, 303), 1, 10, False),
        ((2, 32, 384, 256), 1, 8, False),
        ((2, 150, 40, 136), 2, 4, False),
        ((2, 96, 65, 320), -1, 2, False),
    ],
    ids=str,
)
def test_group_norm(triton, monkeypatch, shape, channel_axis, num_groups, is_whole, dtype):
    natural, plans = GroupTiles.of, []

    def recorded(*args):
        plans.append(natural(*args))
        return plans[-1]

    monkeypatch.setattr(GroupTiles, "of", recorded)
    problem = make_problem("group_norm", dtype, shape, channel_axis=channel_axis, **WIDE_PARAMETERS)
    call = caller("group_norm", num_groups=num_groups, channel_axis=channel_axis)
    assert_parity(triton, call, *problem, rounds_once=True)
    modes = {(each.is_whole, each.splits > 1, each.steps > 1) for each in plans}
    assert modes == {(is_whole, not is_whole, True)}, "This shape no longer reaches its mode."


@both_widths
@pytest.mark.parametrize(
    ("shape", "rotary_dim"), [((2, 301, 40, 128), None), ((3, 301, 7, 256), 64)], ids=str
)
def test_rope_with_more_heads_than_a_tile(triton, shape, rotary_dim, dtype):
    call = caller("rope", rotary_dim=rotary_dim)
    assert_parity(triton, call, *make_problem("rope", dtype, shape))


@pytest.mark.parametrize(
    ("op", "shape"), [("layer_norm", (4099, 1000)), ("group_norm", (2, 181, 183, 96))], ids=str
)
def test_sums_over_many_programs_repeat_bit_for_bit(api, op, shape):
    run, problem = compiled(api, caller(op)), make_problem(op, shape=shape)
    jax.tree.map(np.testing.assert_array_equal, run(*problem), run(*problem))


@pytest.mark.parametrize(
    ("op", "shape", "options"),
    [
        ("swiglu", (524_289, 4096), {}),
        ("layer_norm", (524_289, 4096), {}),
        ("group_norm", (2049, 64, 128, 128), {"num_groups": 32, "channel_axis": 1}),
        ("group_norm", (33, 1024, 1024, 64), {"num_groups": 32}),
        ("rope", (513, 1024, 32, 128), {}),
    ],
    ids=str,
)
def test_the_last_row_past_32_bit_offsets(op, shape, options):
    """Its results, when zeros come before it, against XLA's for that row alone."""
    assert np.prod((shape[0] - 1, *shape[1:]), dtype=np.int64) >= 2**31
    rng = np.random.default_rng(0)
    channels = shape[options.get("channel_axis", -1)]
    parameters = {
        name: rng.standard_normal(channels, np.float32)
        for name in ARGUMENTS[op]
        if name in PARAMETERS
    }
    constants = {"positions": np.arange(shape[1]) % 64} if op == "rope" else {}
    last = jax.random.normal(jax.random.key(0), (2, *shape[1:]), jnp.bfloat16)

    def last_row(implementation, rows):
        @jax.jit
        def run(x, cotangent, parameters):
            # `up` shares the cotangent's 4 GB.
            streams = {"gate": x, "up": cotangent} if op == "swiglu" else {"x": x}
            output, pull_back = jax.vjp(
                lambda inputs: caller(op, **options)(Api(implementation), **inputs, **constants),
                streams | parameters,
            )
            results = {"output": output, **pull_back(cotangent)[0]}
            return {name: out[-1] if out.ndim > 1 else out for name, out in results.items()}

        zeros_before = jax.jit(lambda row: jnp.zeros((rows, *row.shape), row.dtype).at[-1].set(row))
        return jax.device_get(run(zeros_before(last[0]), zeros_before(last[1]), parameters))

    assert_close(last_row("triton", shape[0]), last_row("xla", 1), 6e-3)
