"""Inputs that trip chunked kernels, and ones that must be refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from tests.ops.delta_rule.problems import (
    OPS,
    PER_TOKEN,
    conv,
    conv_problem,
    delta_problem,
    delta_rule,
    ragged,
)
from tests.parallel.meshes import with_gradients
from tests.parity import Api, assert_close, assert_parity


@pytest.mark.wide(3)
@pytest.mark.parametrize("filling", [0, 70], ids=["recurrent", "chunked"])
@pytest.mark.parametrize(
    ("values", "ids", "log_decay", "outputs", "state"),
    [([8, 0], [1, 2], [0, 0], [4, 0], 0), ([8, 9], [1, 0], [0, -1], [4, 0], 4)],
    ids=["no leak between documents", "padding does not decay"],
)
def test_two_tokens_by_hand(api, values, ids, log_decay, outputs, state, filling):
    def tokens(pair, *axes):
        return np.pad(np.float32(pair), (0, filling)).reshape(-1, *axes)

    ones, beta = tokens([1, 1], 1, 1), tokens([0.5, 0.5], 1)
    arrays = ones, ones, tokens(values, 1, 1), tokens(log_decay, 1), beta
    actual = api.gated_delta_rule(*arrays, segment_ids=tokens(ids).astype(int))
    assert_close(actual, (tokens(outputs, 1, 1), np.full((1, 1, 1), state)))


def test_the_convolution_does_not_leak(api):
    y, _ = conv(api, [[1.0], [2.0], [3.0]], np.ones((2, 1, 1)), None, None, segment_ids=[1, 1, 2])
    np.testing.assert_array_equal(y, [[1], [3], [3]])


def test_neighbouring_value_heads_share_a_key_head(api):
    key, gate = np.tile([[1.0], [0.0]], (9, 1, 1)), np.ones((9, 4))
    output, _ = api.gated_delta_rule(key, key, gate[..., None], 0 * gate, gate)
    np.testing.assert_allclose(output[0, :, 0], [1, 1, 0, 0], atol=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["strong", "mixed", "infinite", "repeated keys"])
def test_decays_and_keys_that_break_a_chunk(api, kind):
    inputs = delta_problem((1, 128))
    if kind == "strong":  # Its true gradient is near 1e-22, which any cancellation would swamp.
        inputs["log_decay"][:] = -50
    elif kind == "repeated keys":
        inputs["key"] = inputs["key"][:, :1] + 0.3 * inputs["key"]
        inputs["beta"][:] = 0.95
    else:  # The weak decays after these must keep their digits.
        inputs["log_decay"][:, np.arange(-1, 127) % 64 < 40] = -97.3 if kind == "mixed" else -np.inf
    assert_parity(api, delta_rule, inputs, {})


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_padding_may_hold_anything(api, op):
    call, problem = OPS[op]
    inputs, ids = problem((3, 70)), ragged(70)
    for name in inputs.keys() & PER_TOKEN:
        inputs[name][ids == 0] = np.nan
    gradients = assert_parity(api, call, inputs, {"segment_ids": ids})["gradient"]
    assert not any(gradients[name][ids == 0].any() for name in inputs.keys() & PER_TOKEN)


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_a_call_cut_into_pieces_is_the_same(api, op):
    """The second piece is shorter than the convolution's state, and a row starts within it."""
    call, problem = OPS[op]
    ids = np.repeat([[1, 1, 1, 2], [0, 3, 3, 0]], [10, 2, 8, 3], axis=1)

    def in_pieces(cuts, arrays):
        state, outputs = arrays["state"], []
        for part in map(slice, cuts, cuts[1:]):
            pieces = {k: v[:, part] if k in PER_TOKEN else v for k, v in arrays.items()}
            output, state = call(api, **pieces | {"state": state})
            outputs.append(output)
        return jnp.concatenate(outputs, axis=1), state

    pieces, whole = (
        with_gradients(functools.partial(in_pieces, cuts))(problem((2, 23)), {"segment_ids": ids})
        for cuts in ([0, 9, 11, 23], [0, 23])
    )
    assert_close(pieces, whole)


@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
@pytest.mark.parametrize("op", OPS)
def test_no_tokens_leave_the_state_alone(api, op, tokens):
    call, problem = OPS[op]
    inputs = problem(tokens)
    output, state = call(api, **inputs)
    assert output.shape == inputs.get("x", inputs.get("value")).shape
    np.testing.assert_array_equal(state, inputs["state"])


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_under_vmap_scan_and_checkpoint(api, op):
    call, problem = OPS[op]
    inputs = problem((2, 2, 10), has_state=False)

    def nested(arrays):
        rows = {name: each for name, each in arrays.items() if name in PER_TOKEN}
        one_row = jax.checkpoint(lambda rows: call(api, **arrays | rows))
        return jax.lax.map(jax.vmap(one_row), rows)

    plain = with_gradients(lambda arrays: call(api, **arrays))
    assert_close(with_gradients(nested)(inputs, {}), plain(inputs, {}))


@pytest.mark.wide
@pytest.mark.parametrize("op", OPS)
def test_second_derivatives_are_right_or_raise(op):
    call, problem = OPS[op]

    def gradient(implementation, inputs):
        return jax.grad(lambda inputs: jnp.sin(call(Api(implementation), **inputs)[0]).sum())(
            inputs
        )

    inputs, direction = problem((1, 5)), problem((1, 5), seed=1)
    with pytest.raises((NotImplementedError, TypeError), match=r"first derivatives|forward-mode"):
        jax.jvp(functools.partial(gradient, "triton"), (inputs,), (direction,))
    with jax.enable_x64(True):
        inputs, direction = jax.tree.map(np.float64, (inputs, direction))
        along = jax.jit(
            lambda step: gradient("xla", jax.tree.map(lambda x, d: x + step * d, inputs, direction))
        )
        difference = jax.tree.map(lambda a, b: (a - b) / 2e-6, along(1e-6), along(-1e-6))
        assert_close(jax.jvp(along, (0.0,), (1.0,))[1], difference, 1e-6)


def test_xla_s_memory_grows_only_with_the_tokens_own_arrays():
    def temporary_bytes(length):
        inputs = delta_problem((1, length), dims=(16, 16), has_state=False)
        loss = jax.grad(lambda inputs: jnp.square(delta_rule(Api("xla"), **inputs)[0]).sum())
        compiled = jax.jit(loss).lower(inputs).compile()
        assert "lapack" not in compiled.as_text()  # Two such calls at once hang two cores.
        extra = compiled.memory_analysis().temp_size_in_bytes
        return np.array([extra, sum(each.nbytes for each in inputs.values())])

    extra, inputs = temporary_bytes(8192) - temporary_bytes(2048)
    assert extra < 3 * inputs  # Each [chunk, chunk] matrix kept for all chunks would add 1.9.


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("delta_rule", {"query": np.ones((5, 12))}, r"`query` must be \[\.\.\., length"),
        ("delta_rule", {"key": np.ones((2, 5, 2, 12))}, "`key` must have the shape of `query`"),
        ("delta_rule", {"value": np.ones((2, 2, 5, 20))}, "length before the heads"),
        ("delta_rule", {"beta": np.ones((2, 5))}, r"`beta` must be .* \(2, 5, 2\)"),
        (
            "delta_rule",
            {"state": np.ones((2, 2, 20, 12))},
            r"key_dim, value_dim\].*\(2, 2, 12, 20\)",
        ),
        ("delta_rule", {"normalize_qk": 1}, "True or False"),
        ("delta_rule", delta_problem((2, 5), heads=(2, 3)), "a multiple of its 2 heads"),
        ("conv", {"kernel": np.ones((11, 1, 4))}, r"\[width, 1, 11\].*weight\.T"),
        ("conv", {"bias": np.ones(1)}, r"`bias` must be \[channels\]"),
        ("conv", {"activation": "relu"}, "None, 'silu'"),
        ("conv", {"state": np.ones((2, 4, 11))}, r"width - 1, channels\].*\(2, 3, 11\)"),
        ("conv", {"segment_ids": np.ones(5, int)}, r"`segment_ids` .* \(2, 5\)"),
    ],
)
def test_bad_arguments_are_named(op, change, message):
    call, problem = OPS[op]
    with pytest.raises((ValueError, TypeError), match=message):
        call(fusedjax, **problem((2, 5)) | change)


def test_the_kernels_refuse_keys_that_no_card_has_room_for():
    with pytest.raises(ValueError, match=r"at most 256 features\. Received 257"):
        delta_rule(Api("triton"), **delta_problem((2,), dims=(257, 1)))


@pytest.mark.gpu
def test_32_bit_offsets_do_not_wrap_in_the_convolution():
    inputs = conv_problem((1, 64), channels=8192, dtype=jnp.bfloat16, has_state=False)
    x = jnp.tile(inputs.pop("x"), (4100, 1, 1))
    y, _ = conv(Api("triton"), x, **inputs)
    assert_close(y[-1], conv(Api("xla"), x[-1], **inputs)[0], 6e-3)
