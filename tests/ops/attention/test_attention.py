"""Attention's values and gradients. tests/ops/packing has those of trees."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
from fusedjax import Axes, parallel
from fusedjax._runtime import default_device, hardware
from fusedjax._runtime.implementation import Choice
from fusedjax.ops._layer import apply
from fusedjax.ops.attention import api as attention
from fusedjax.ops.attention import xla
from fusedjax.ops.attention.ranges import Options
from tests.ops.packing.forests import groups
from tests.parallel.meshes import LAYOUTS, layout, run
from tests.parity import Api, assert_close, assert_parity

# Sequences that cross blocks, an id that comes back, and padding at both ends and within.
SEGMENTS = np.array([[1] * 37, [0] * 3 + [4] * 16 + [0] * 2 + [2] + [4] * 10 + [0] * 5])
# Long enough that the kernels have blocks which need no mask.
LONG_SEGMENTS = np.array([[1] * 700 + [2] * 391, [0] * 131 + [3] * 2 + [4] * 891 + [0] * 67])


@pytest.fixture
def small_blocks(monkeypatch):
    """Gives XLA's loops many blocks."""
    if attention.blockwise_attention is xla.blockwise_attention:
        blockwise = partial(xla.blockwise_attention, max_block=8)
        monkeypatch.setattr(attention, "blockwise_attention", blockwise)
    attention._run_rows.clear_cache()
    apply.clear_cache()


def problem(tokens, dtype=np.float32, head_dim=8, heads=(4, 2), has_sinks=False):
    rng = np.random.default_rng(0)
    sizes = {"query": heads[0], "key": heads[1], "value": heads[1]}
    inputs = {name: rng.standard_normal((*tokens, each, head_dim)) for name, each in sizes.items()}
    inputs = {name: each.astype(dtype) for name, each in inputs.items()}
    return inputs | ({"sinks": 2 * rng.standard_normal(heads[0], np.float32)} if has_sinks else {})


def attend(lib, query, key, value, **options):
    return lib.attention(query, key, value, **options)


def assert_matches(api, inputs, segment_ids=None, tolerance=None, **options):
    """Padding holds NaN, which must reach nothing."""
    constants = {}
    if segment_ids is not None:
        constants["segment_ids"] = segment_ids
        for name in ("query", "key", "value"):
            inputs[name][segment_ids == 0] = np.nan
    assert_parity(api, partial(attend, **options), inputs, constants, tolerance)


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("dtype", "head_dim", "tolerance"),
    [
        (jnp.float32, 8, 1e-5),
        (jnp.bfloat16, 16, 1e-2),
        (jnp.float16, 136, 2e-3),
        (jnp.float16, 512, 2e-3),
    ],
)
def test_packed_rows(api, small_blocks, dtype, head_dim, tolerance):
    assert_matches(api, problem(SEGMENTS.shape, dtype, head_dim), SEGMENTS, tolerance)


@pytest.mark.wide(4)
@pytest.mark.parametrize("segment_ids", [None, SEGMENTS], ids=["whole", "packed"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 2, 19])
def test_every_option_together(api, small_blocks, segment_ids, causal, window):
    inputs = problem(SEGMENTS.shape, has_sinks=True)
    assert_matches(api, inputs, segment_ids, causal=causal, window=window, softcap=3.0, scale=0.7)


@pytest.mark.wide
@pytest.mark.parametrize("softcap", [1.0, 50.0])
def test_a_cap_in_sixteen_bits(api, softcap):
    assert_matches(api, problem((1, 20), jnp.float16), tolerance=2e-3, softcap=softcap)


@pytest.mark.wide(2)
@pytest.mark.parametrize("tokens", [(2,), (2, 1, 33)])
def test_one_block_or_just_over_with_any_leading_axes(api, tokens):
    assert_matches(api, problem(tokens))


@pytest.mark.wide
def test_a_sequence_that_ends_beside_a_blocks_edge(api):
    segments = 1 + (np.arange(96) >= np.array([[47], [48], [49]]))
    assert_matches(api, problem(segments.shape, heads=(1, 1)), segments)


@pytest.mark.wide
@pytest.mark.parametrize("causal", [True, False])
def test_padding_that_only_a_far_block_holds(name_implementation, causal):
    """The blocks in the middle of these sequences hold no padding, but meet blocks that do."""
    api = name_implementation("triton")
    segments = np.array([[0] * 3 + [1] * 252, [1] * 252 + [0] * 3])
    is_real = (segments != 0)[..., None, None]
    clean = problem(segments.shape, jnp.bfloat16, 16, heads=(1, 1))

    @jax.jit
    def both_passes(padding):
        inputs = jax.tree.map(lambda each: jnp.where(is_real, each, padding), clean)
        call = partial(attend, api, segment_ids=segments, causal=causal)
        output, pull_back = jax.vjp(lambda inputs: call(**inputs), inputs)
        return output, pull_back(inputs["value"])

    actual, expected = both_passes(np.nan), both_passes(0.0)
    assert np.isfinite(np.float32(jax.tree.leaves(actual))).all()
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_padding_is_ignored(api, clean, is_real, **options):
    """Spoils each input alone, then the cotangent. Only some of the kernels then start again."""

    @jax.jit
    def both_passes(fills):
        *arrays, cotangent = (
            jnp.where(is_real[..., None, None], clean[name], fill.astype(clean[name].dtype))
            for name, fill in zip(("query", "key", "value", "query"), fills, strict=True)
        )
        output, pull_back = jax.vjp(partial(attend, api, **options), *arrays)
        return output, *pull_back(cotangent)

    expected = np.float32(both_passes(np.zeros(4)))
    assert np.isfinite(expected).all()
    assert not expected[:, ~is_real].any()
    np.testing.assert_array_equal(np.float32(both_passes(np.full(4, 7.0))), expected)
    for fills in (*np.diag([np.nan, np.inf, -np.inf, np.nan]), np.full(4, 3e38)):
        actual = np.float32(both_passes(fills))
        assert not actual[:, ~is_real].any()
        # On a GPU, a program that starts again may round a few elements the other way.
        assert_close(list(actual), list(expected), 1e-4)


@pytest.mark.wide(2)
@pytest.mark.parametrize("head_dim", [16, 136])
@pytest.mark.parametrize("is_tree", [False, True])
def test_whatever_padding_holds_is_ignored(name_implementation, is_tree, head_dim):
    ids = np.array([[0] * 3 + [1] * 60 + [0] * 2 + [2] * 7])
    options, is_real = {"segment_ids": ids}, ids != 0
    if is_tree:
        packing = fusedjax.pack(groups(1, 2, 40, 13), length=72)
        options, is_real = {"packing": packing, "window": 50, "softcap": 3.0}, packing.ends >= 0
    clean = problem(ids.shape, jnp.bfloat16, head_dim, heads=(1, 1))
    assert_padding_is_ignored(name_implementation("triton"), clean, is_real, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_padding_is_ignored_in_the_tuned_tiles(name_implementation, head_dim):
    api, ids = name_implementation("triton"), LONG_SEGMENTS
    clean = problem(ids.shape, jnp.bfloat16, head_dim, heads=(2, 2))
    assert_padding_is_ignored(api, clean, ids != 0, segment_ids=ids)


@pytest.mark.wide
def test_scores_too_large_to_exponentiate(api, small_blocks):
    inputs = problem(SEGMENTS.shape)
    inputs["query"] *= 60
    assert_matches(api, inputs, SEGMENTS, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 600])
def test_window_and_packing_across_default_blocks(api, window):
    assert_matches(api, problem(LONG_SEGMENTS.shape), LONG_SEGMENTS, window=window)


def test_a_sink_takes_its_share_of_the_softmax(api):
    zeros, sinks = jnp.zeros((1, 4, 1)), jnp.array([0, -jnp.inf, 1e4, np.log(3)])
    output, pull_back = jax.vjp(lambda x: api.attention(zeros, zeros, zeros + 2, sinks=x), sinks)
    assert_close(output.ravel(), np.array([1, 2, 0, 0.5]))
    assert_close(pull_back(jnp.ones_like(output))[0], np.array([-0.5, 0, 0, -0.375]))


def test_a_window_counts_the_token_itself(api):
    zeros, value = jnp.zeros((3, 1, 1)), jnp.array([0.0, 2, 4]).reshape(3, 1, 1)
    assert api.attention(zeros, zeros, value, window=2).ravel().tolist() == [0, 1, 3]


def test_mixed_dtypes_and_float64():
    inputs = problem((1, 5), has_sinks=True)
    with jax.enable_x64(True):
        assert_matches(Api(None), jax.tree.map(np.float64, inputs))
    inputs["key"] = inputs["key"].astype(jnp.bfloat16)
    assert_matches(Api(None), inputs)


@pytest.mark.parametrize("tokens", [(0, 3), (2, 0)])
def test_empty_arrays(api, tokens):
    inputs = problem(tokens, has_sinks=True)
    gradients = jax.grad(lambda inputs: attend(api, **inputs).sum())(inputs)
    assert gradients["key"].shape == inputs["key"].shape
    assert not gradients["sinks"].any()


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"window": 8}, 8 + 7),
        ({"segment_ids": np.arange(64)[None] // 16}, 3 * 3),
        ({"packing": fusedjax.pack(groups(1, 3, 16, 16), length=64)}, 3 + 3 * 7),
    ],
)
def test_xla_skips_the_blocks_that_no_query_sees(small_blocks, monkeypatch, options, blocks):
    visits, scores = [], xla._scores
    monkeypatch.setattr(
        xla, "_scores", lambda *a: jax.debug.callback(visits.append, a[-1]) or scores(*a)
    )
    xla.blockwise_attention.clear_cache()
    attend(Api("xla"), **problem((1, 64), head_dim=3), **options).block_until_ready()
    jax.effects_barrier()
    assert len(visits) == blocks


def test_memory_grows_with_the_tokens():
    def scratch(length):
        x, ids = (
            jax.ShapeDtypeStruct(*each) for each in (((1, length, 1, 8), "f"), ((1, length), "i"))
        )
        loss = jax.grad(lambda x, ids: Api("xla").attention(x, x, x, segment_ids=ids).sum())
        return jax.jit(loss).lower(x, ids).compile().memory_analysis().temp_size_in_bytes

    assert scratch(65_536) < 65_536 * 1024


@pytest.mark.wide
def test_vmap_over_rows_with_different_segments(api, small_blocks):
    def call(lib, segment_ids, **arrays):
        if lib.xp is not jnp:
            return attend(lib, **arrays, segment_ids=segment_ids)
        return jax.checkpoint(jax.vmap(partial(attend, lib)))(**arrays, segment_ids=segment_ids)

    assert_parity(api, call, problem(SEGMENTS.shape), {"segment_ids": SEGMENTS})


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_default_kernels_have_second_derivatives(monkeypatch, mode):
    """They go through XLA. So does everything on a CPU, unless the choice is kept from it."""
    x, direction = np.random.default_rng(0).standard_normal((2, 2, 37, 2, 8), np.float32)
    gpu = hardware.INTERPRETER if hardware.interpreter_requested() else hardware.find_gpu()
    monkeypatch.setattr(Choice, "run", lambda self, function, *args: function(self.gpu, *args))

    def curvature(function, x, direction):
        gradient = jax.grad(lambda x: jnp.sin(function(x, jnp.cos(x), x)).sum())
        if mode == "forward":
            return jax.jvp(gradient, (x,), (direction,))[1]
        return jax.grad(lambda x: jnp.vdot(gradient(x), direction))(x)

    def ours(*arrays):
        layer = attention.Attention(Options(8**-0.5, True, None, None))
        return apply(layer, Choice(gpu, "a test"), (*arrays, None), None)

    def plain(query, key, value):
        scores = jnp.einsum("bqnd,bknd->bnqk", query, key) / np.sqrt(8)
        weights = jax.nn.softmax(jnp.where(np.tri(37, dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bnqk,bknd->bqnd", weights, value)

    actual = jax.jit(partial(curvature, ours))(x, direction)
    with jax.enable_x64(True):
        expected = np.asarray(jax.jit(partial(curvature, plain))(*np.float64([x, direction])))
    assert_close(actual, expected)


@pytest.mark.wide(2)
@pytest.mark.parametrize(
    ("implementation", "way", "where", "heads"),
    [
        ("triton", "auto", LAYOUTS["all"], (4, 2)),
        ("xla", "manual", LAYOUTS["all"], (4, 2)),
        ("xla", "explicit", LAYOUTS["all"], (6, 1)),  # Key heads repeat, and zeros are added.
        ("xla", "auto", layout(Axes(sequence="x"), x=4), (6, 3)),
    ],
)
def test_on_a_mesh(name_implementation, implementation, way, where, heads):
    api, inputs = name_implementation(implementation), problem((2, 36), heads=heads, has_sinks=True)
    letters = dict.fromkeys(("key", "value"), "bs" if heads[1] == 1 else "bsh")
    letters |= {"query": "bsh", "sinks": "h", "segment_ids": "bs"}

    def call(axes, **arrays):
        # On a mesh, the window is longer than a device's part of a row.
        return attend(api, **arrays, window=20, axes=axes)

    arguments = call, inputs, {"segment_ids": SEGMENTS[:, :36]}, letters, "bsh"
    assert_close(run(*arguments, way, where), run(*arguments))


def test_inside_ulysses():
    where, packing = layout(Axes(sequence="x"), x=2), fusedjax.pack(groups(1, 2, 4, 4), length=12)

    def call(axes, **arrays):
        function = partial(attend, fusedjax, packing=packing)
        return (parallel.ulysses(function, axis_name="x") if axes else function)(**arrays)

    arguments = call, problem((1, 12)), {}, dict.fromkeys(("query", "key", "value"), "bs"), "bs"
    assert_close(run(*arguments, "manual", where), run(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim", "tolerance"),
    [
        *((jnp.bfloat16, head_dim, 5e-3) for head_dim in (64, 72, 128, 256, 512)),
        *((jnp.float16, head_dim, 1e-3) for head_dim in (200, 320)),
    ],
)
@pytest.mark.parametrize("length", [1024, 1091])
def test_each_tuned_tile(name_implementation, dtype, head_dim, tolerance, length):
    api, inputs = name_implementation("triton"), problem((2, length), dtype, head_dim)
    assert_matches(api, inputs, LONG_SEGMENTS[:, :length], tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_the_tuned_tiles_with_every_option(name_implementation, causal, head_dim):
    api, inputs = (
        name_implementation("triton"),
        problem((2, 900), jnp.bfloat16, head_dim, has_sinks=True),
    )
    assert_matches(api, inputs, None, 1e-2, causal=causal, window=400, softcap=5.0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "length", "head_dim", "tolerance", "options"),
    [
        (jnp.bfloat16, 512, 64, 1e-2, {"causal": False, "scale": 0.2}),
        (jnp.bfloat16, 512, 256, 1e-2, {}),
        (jnp.bfloat16, 67, 128, 1e-2, {}),
        (jnp.float16, 333, 24, 2e-3, {"window": 5}),
    ],
)
def test_cudnn(dtype, length, head_dim, tolerance, options):
    if not default_device.is_ampere_or_newer():
        pytest.skip("cuDNN's flash attention needs Ampere or newer")
    if head_dim > 128 and not default_device.is_hopper():
        pytest.skip("heads this wide need Hopper")
    inputs = problem((2, length), dtype, head_dim)
    compiled = jax.jit(partial(attend, Api("cudnn"), **options)).lower(**inputs).compile()
    assert "cudnn$fmha" in compiled.as_text()
    assert_matches(Api("cudnn"), inputs, None, tolerance, **options)
