from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import Axes
from fusedjax._base.sequences import sequence_ends, sequence_starts
from fusedjax._runtime import default_device as hardware
from fusedjax._runtime.implementation import Choice, recording
from fusedjax.models._common.sharded_attention import attend
from fusedjax.ops.attention import api as attention
from fusedjax.ops.attention.xla import blockwise_attention
from tests.models.helpers import assert_close
from tests.models.meshes import AXES, make_mesh, needs_eight_devices

# Sequences that cross blocks, an id that comes back, and padding at both ends.
SEGMENTS = np.array([[1] * 37, [0] * 3 + [4] * 18 + [2] * 1 + [4] * 10 + [0] * 5])
STARTS = np.int32([[0] * 37, [0, 1, 2] + [3] * 18 + [21] + [22] * 10 + [32, 33, 34, 35, 36]])
# Long enough that the kernels have blocks which need no mask.
LONG_SEGMENTS = np.array([[1] * 700 + [2] * 391, [0] * 131 + [3] * 2 + [4] * 891 + [0] * 67])


@pytest.fixture(params=["xla", "triton"])
def named(request, name_implementation, monkeypatch, quick_cpu_compilation):
    """Gives attention with one implementation, and XLA's with many blocks."""
    monkeypatch.setattr(attention, "blockwise_attention", partial(blockwise_attention, max_block=8))
    return partial(attend, None, implementation=name_implementation(request.param).implementation)


def visible(segment_ids):
    batch, length = segment_ids.shape
    mask = np.zeros((batch, length, length), bool)
    for row, query in np.ndindex(batch, length):
        ids, key = segment_ids[row], query
        while key > 0 and ids[query] != 0 and ids[key - 1] == ids[query]:
            key -= 1
        mask[row, query, key : query + 1] = True
    return mask


def reference(query, key, value, mask):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("bqnd,bknd->bnqk", query, key) / np.sqrt(query.shape[-1])
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
    return jnp.einsum("bnqk,bknd->bqnd", weights, value)


def assert_matches_float64(function, mask, dtype, tolerance, head_dim=8, query_scale=1):
    rng = np.random.default_rng(0)
    query, key, value, cotangent = (
        rng.standard_normal((*mask.shape[:2], heads, head_dim)) for heads in (6, 2, 2, 6)
    )
    arrays = [x.astype(dtype) for x in (query * query_scale, key, value, cotangent)]

    def value_and_grads(fn, query, key, value, cotangent):
        output, vjp = jax.vjp(fn, query, key, value)
        return output, *vjp(cotangent)

    actual = jax.jit(partial(value_and_grads, function))(*arrays)
    with jax.enable_x64(True):
        run = jax.jit(partial(value_and_grads, partial(reference, mask=mask)))
        expected = jax.device_get(run(*(x.astype(np.float64) for x in arrays)))
    names = "output", "d_query", "d_key", "d_value"
    for name, got, want in zip(names, actual, expected, strict=True):
        assert got.dtype == dtype
        assert_close(got, want, tolerance, name)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("dtype", "head_dim", "tolerance"),
    [(jnp.float32, 8, 1e-5), (jnp.bfloat16, 16, 1e-2), (jnp.float16, 136, 2e-3)],
)
def test_packed_rows_match_float64(named, dtype, head_dim, tolerance):
    function = partial(named, starts=sequence_starts(SEGMENTS))
    assert_matches_float64(function, visible(SEGMENTS), dtype, tolerance, head_dim)


@pytest.mark.wide
@pytest.mark.parametrize("length", [2, 33])
def test_one_block_or_just_over(api, length):
    segments = SEGMENTS[:, :length]
    options = {"starts": sequence_starts(segments), "implementation": api.implementation}
    assert_matches_float64(partial(attend, None, **options), visible(segments), jnp.float32, 1e-5)


@pytest.mark.wide
def test_a_sequence_that_ends_beside_a_blocks_edge(api):
    segments = 1 + (np.arange(96) >= np.array([[47], [48], [49]]))
    options = {"starts": sequence_starts(segments), "implementation": api.implementation}
    assert_matches_float64(partial(attend, None, **options), visible(segments), jnp.float32, 1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("window", [None, 2, 7])
def test_both_ways_within_each_frame(named, window):
    bounds = {"starts": sequence_starts(SEGMENTS), "ends": sequence_ends(SEGMENTS)}
    mask = (visible(SEGMENTS) | visible(SEGMENTS).mT) & ~np.tri(37, k=-(window or 37), dtype=bool)
    assert_matches_float64(partial(named, **bounds, window=window), mask, jnp.float32, 1e-5)


@pytest.mark.wide
def test_scores_too_large_to_exponentiate(named):
    function = partial(named, starts=STARTS)
    assert_matches_float64(function, visible(SEGMENTS), jnp.float32, 1e-4, query_scale=60)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 600])
def test_window_and_packing_across_default_blocks(api, window):
    mask = visible(LONG_SEGMENTS) & ~np.tri(1091, k=-(window or 1091), dtype=bool)
    options = {"window": window, "implementation": api.implementation}
    function = partial(attend, None, starts=sequence_starts(LONG_SEGMENTS), **options)
    assert_matches_float64(function, mask, jnp.float32, 1e-5)


@pytest.mark.wide
def test_vmap_over_rows_with_different_packings(named):
    def attend_row(query, key, value, starts):
        return named(query[None], key[None], value[None], starts=starts[None])[0]

    def function(query, key, value):
        return jax.checkpoint(jax.vmap(attend_row))(query, key, value, STARTS)

    assert_matches_float64(function, visible(SEGMENTS), jnp.float32, 1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_default_kernels_have_second_derivatives(monkeypatch, mode):
    """They go through XLA. So does everything on a CPU, unless the choice is kept from it."""
    rng = np.random.default_rng(0)
    x, direction = rng.standard_normal((2, 2, 37, 2, 8), np.float32)
    choice = Choice(attention.choose_attention("triton", None, x, is_masked=True).gpu, "a test")
    monkeypatch.setattr(Choice, "run", lambda self, function, *args: function(self.gpu, *args))

    def curvature(function, x, direction):
        gradient = jax.grad(lambda x: jnp.sin(function(x, jnp.cos(x), x)).sum())
        if mode == "forward":
            return jax.jvp(gradient, (x,), (direction,))[1]
        return jax.grad(lambda x: jnp.vdot(gradient(x), direction))(x)

    ours = partial(attention.causal_attention, starts=STARTS, choice=choice)
    actual = jax.jit(partial(curvature, ours))(x, direction)
    with jax.enable_x64(True):
        run = jax.jit(partial(curvature, partial(reference, mask=visible(SEGMENTS))))
        expected = np.asarray(run(x.astype(np.float64), direction.astype(np.float64)))
    assert_close(actual, expected)


@needs_eight_devices
def test_the_kernels_on_a_mesh(name_implementation):
    segments, named = SEGMENTS[:, :36], name_implementation("triton").implementation
    function = partial(attend, AXES, starts=sequence_starts(segments), implementation=named)
    with jax.set_mesh(make_mesh("Auto", data=2, sequence=2, tensor=2)):
        assert_matches_float64(function, visible(segments), jnp.float32, 1e-5)


@pytest.mark.parametrize("axes", [None, Axes(batch="data"), Axes(sequence="data")])
def test_only_arrays_split_in_an_unknown_way_take_xla(axes):
    x = jax.ShapeDtypeStruct((2, 36, 2, 8), jnp.bfloat16)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), recording() as choices:
        jax.eval_shape(partial(attend, axes, starts=STARTS[:, :36]), x, x, x)
    assert ("would gather" in choices[0].reason) == (axes is None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim", "tolerance"),
    [
        (jnp.bfloat16, 64, 5e-3),
        (jnp.bfloat16, 72, 5e-3),
        (jnp.bfloat16, 128, 5e-3),
        (jnp.bfloat16, 256, 5e-3),
        (jnp.float16, 200, 1e-3),
    ],
)
@pytest.mark.parametrize("length", [1024, 1091])
def test_each_tuned_tile_matches_float64(name_implementation, dtype, head_dim, tolerance, length):
    segments, named = LONG_SEGMENTS[:, :length], name_implementation("triton").implementation
    function = partial(attend, None, starts=sequence_starts(segments), implementation=named)
    assert_matches_float64(function, visible(segments), dtype, tolerance, head_dim)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "expected"),
    [
        (jnp.bfloat16, (1, 128, 2, 64), {}, True),
        (jnp.float16, (1, 128, 2, 64), {"window": 128}, True),
        (jnp.bfloat16, (1, 128, 2, 64), {"window": 127}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"starts": np.zeros((1, 128), np.int32)}, False),
        (jnp.float32, (1, 128, 2, 64), {}, False),
        (jnp.bfloat16, (1, 128, 2, 60), {}, False),
        (jnp.bfloat16, (1, 128, 2, 256), {}, True),
        (jnp.bfloat16, (1, 128, 2, 264), {}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"ends": np.full((1, 128), 127)}, False),
        (jnp.bfloat16, (1, 1, 2, 64), {}, False),
    ],
)
def test_cudnn_gets_only_what_it_computes(monkeypatch, dtype, shape, options, expected):
    calls = []
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    monkeypatch.setattr(hardware, "is_hopper", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k) or a[0])
    x = jax.ShapeDtypeStruct(shape, dtype)
    jax.eval_shape(partial(attend, None, **{"starts": None} | options), x, x, x)
    assert calls == [{"is_causal": True, "implementation": "cudnn"}] * expected


@pytest.mark.parametrize("implementation", ["xla", "triton", "cudnn"])
def test_cudnn_runs_for_no_other_name(monkeypatch, implementation):
    calls = []
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k) or a[0])
    x = jax.ShapeDtypeStruct((1, 64, 2, 16), jnp.bfloat16)
    jax.eval_shape(partial(attend, None, starts=None, implementation=implementation), x, x, x)
    assert len(calls) == (implementation == "cudnn")


@pytest.mark.parametrize(
    ("implementation", "head_dim", "window", "message"),
    [
        ("triton", 264, None, r'"triton" cannot run.* at most 256\. Received 264\. To fix it'),
        ("cudnn", 12, None, r'"cudnn" cannot run.* multiple of 8.* Received 12\.'),
        ("cudnn", 16, 3, '"cudnn" cannot run.* window'),
        ("flash", 16, None, "None, 'xla', 'triton', 'cudnn'"),
    ],
)
def test_a_named_implementation_raises(monkeypatch, implementation, head_dim, window, message):
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    x = jnp.zeros((1, 4, 1, head_dim), jnp.bfloat16)
    with pytest.raises(ValueError, match=message):
        attend(None, x, x, x, starts=None, window=window, implementation=implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "length", "head_dim", "tolerance"),
    [
        (jnp.bfloat16, 512, 64, 1e-2),
        (jnp.bfloat16, 512, 256, 1e-2),
        (jnp.bfloat16, 67, 128, 1e-2),
        (jnp.float16, 333, 24, 2e-3),
    ],
)
def test_cudnn_matches_float64(dtype, length, head_dim, tolerance):
    if not hardware.is_ampere_or_newer():
        pytest.skip("cuDNN's flash attention needs Ampere or newer")
    if head_dim > 128 and not hardware.is_hopper():
        pytest.skip("heads this wide need Hopper")
    x = jax.ShapeDtypeStruct((2, length, 2, head_dim), dtype)
    function = partial(attend, None, starts=None)
    assert "cudnn$fmha" in jax.jit(function).lower(x, x, x).compile().as_text()
    mask = np.broadcast_to(np.tri(length, dtype=bool), (2, length, length))
    assert_matches_float64(function, mask, dtype, tolerance, head_dim)
