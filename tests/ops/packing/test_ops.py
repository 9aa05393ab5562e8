"""The ops that take a packing, against the reference on the same rows run apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedjax
import torch_ref
from fusedjax import Axes, pack
from tests.ops.delta_rule.problems import conv, conv_problem, delta_problem, delta_rule
from tests.ops.packing.forests import binary_tree, groups, random_batch
from tests.parallel.meshes import LAYOUTS, layout, run
from tests.parity import Api, assert_close, assert_parity, run_both


def attention_problem(tokens, dtype=np.float32, heads=(2, 1), head_dim=16):
    rng = np.random.default_rng(0)
    sizes = {"query": heads[0], "key": heads[1], "value": heads[1]}
    inputs = {name: rng.standard_normal((*tokens, each, head_dim)) for name, each in sizes.items()}
    inputs = {name: each.astype(dtype) for name, each in inputs.items()}
    return inputs | {"sinks": rng.standard_normal(heads[0], np.float32)}


def attend(lib, query, key, value, **options):
    return lib.attention(query, key, value, **options), None


OPS = {
    "attention": (attend, attention_problem),
    "window": (functools.partial(attend, window=7, softcap=2.0), attention_problem),
    "conv": (conv, functools.partial(conv_problem, channels=4, has_state=False)),
    "delta_rule": (delta_rule, functools.partial(delta_problem, heads=(1, 1), has_state=False)),
}
SHARED = ("sinks", "kernel", "bias")


def assert_as_rows_apart(api, op, inputs, packing, segment_ids, tolerance=None):
    """The reference never sees a tree: it gets the batch's own rows, and their segment ids."""

    def call(lib, packing, segment_ids, **arrays):
        if lib.xp is jnp:
            output = op(lib, **arrays, packing=packing)[0]
            return packing.unpack(output, implementation=lib.implementation)
        rows = {k: v if k in SHARED else torch_ref.unpack(packing, v) for k, v in arrays.items()}
        return op(lib, **rows, segment_ids=segment_ids)[0]

    for name in inputs.keys() - SHARED:
        inputs[name][packing.ends < 0] = np.nan
    assert_parity(api, call, inputs, {"packing": packing, "segment_ids": segment_ids}, tolerance)


@pytest.mark.wide(4)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", OPS)
def test_random_trees(api, name, seed):
    tokens, segment_ids = random_batch(seed, rows=5, length=45, most_documents=1 + seed % 2)
    packing = pack(tokens, length=90, rows=3, segment_ids=segment_ids)
    op, problem = OPS[name]
    assert_as_rows_apart(api, op, problem(packing.tokens.shape), packing, segment_ids)


@pytest.mark.wide(3)
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    "tokens",
    [
        binary_tree(3, 1),  # A window spans several forks.
        groups(1, 3, 64, 64),  # Every cut is on the edge of a block.
        groups(2, 2, 70, 9),
        np.array([[1, 2, 3], [1, 2, 3], [1, 4, 5]]),  # Too short for a chunk
    ],
    ids=["binary", "aligned", "long trunk", "equal rows"],
)
def test_hard_trees(api, name, tokens):
    packing = pack(tokens, length=tokens.size - tokens.shape[1])
    op, problem = OPS[name]
    assert_as_rows_apart(api, op, problem(packing.tokens.shape), packing, np.ones_like(tokens))


@pytest.mark.wide
@pytest.mark.parametrize("width", [1, 2, 7])
def test_any_width_of_convolution(api, width):
    tokens = binary_tree(3, 2)
    packing = pack(tokens, length=30)
    inputs = conv_problem(packing.tokens.shape, 3, width, has_state=False)
    assert_as_rows_apart(api, conv, inputs, packing, np.ones_like(tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("op", "problem"),
    [
        (attend, functools.partial(attention_problem, heads=(4, 2), head_dim=64)),
        (attend, functools.partial(attention_problem, head_dim=256)),
        (functools.partial(attend, window=200), functools.partial(attention_problem, head_dim=128)),
        (conv, functools.partial(conv_problem, channels=1100, has_state=False)),
        (delta_rule, functools.partial(delta_problem, dims=(128, 128), has_state=False)),
    ],
    ids=["head of 64", "head of 256", "window", "conv", "delta_rule"],
)
def test_the_tuned_tiles(name_implementation, op, problem, seed):
    tokens, segment_ids = random_batch(seed, rows=7, length=600)
    packing = pack(tokens, length=1800, rows=2, segment_ids=segment_ids)
    inputs = problem(packing.tokens.shape, dtype=jnp.bfloat16)
    assert_as_rows_apart(name_implementation("triton"), op, inputs, packing, segment_ids, 1e-2)


@pytest.mark.wide
def test_the_delta_rule_repairs_repeated_keys_in_a_tree(api):
    tokens = groups(1, 2, 70, 40)
    packing = pack(tokens, length=160)
    inputs = delta_problem((1, 160), (1, 1), (16, 16), jnp.bfloat16, has_state=False)
    inputs["key"][:], inputs["beta"][:] = inputs["key"][:, :1], 0.99
    assert_as_rows_apart(api, delta_rule, inputs, packing, np.ones_like(tokens), 5e-2)


@pytest.mark.wide(2)
@pytest.mark.parametrize("name", OPS)
def test_under_vmap_and_checkpoint(api, name):
    (op, problem), shape = OPS[name], (2, 1, 40)
    packings = [pack(each, length=40) for each in (binary_tree(2, 5), groups(1, 4, 4, 6))]
    inputs = problem(shape)

    def gradient(inputs, packing):
        call = jax.checkpoint(lambda inputs: jnp.sin(op(api, **inputs, packing=packing)[0]).sum())
        return jax.grad(call)(inputs)

    in_axes = {name: None if name in SHARED else 0 for name in inputs}
    stacked = jax.tree.map(lambda *each: np.stack(each), *packings)
    actual = jax.jit(jax.vmap(gradient, (in_axes, 0)))(inputs, stacked)
    second = {name: each if name in SHARED else each[1] for name, each in inputs.items()}
    assert_close(jax.tree.map(lambda x: x[1], actual), jax.jit(gradient)(second, packings[1]))
    # Stacked packings also stand for more leading axes.
    output, _ = jax.eval_shape(functools.partial(op, api), **inputs, packing=stacked)
    assert output.shape[:3] == shape


@pytest.mark.slow
@pytest.mark.wide(3)
@pytest.mark.parametrize("name", ["window", "conv", "delta_rule"])
@pytest.mark.parametrize(
    ("implementation", "way", "where"),
    [
        ("triton", "explicit", LAYOUTS["all"]),
        ("xla", "manual", LAYOUTS["all"]),
        ("xla", "auto", layout(Axes(sequence="x"), x=8)),
    ],
)
def test_on_a_mesh(name_implementation, name, implementation, way, where):
    api, (op, problem) = name_implementation(implementation), OPS[name]
    tokens = np.concatenate([binary_tree(2, 2), 3 + groups(1, 3, 2, 2)])
    packing = pack(tokens, length=16, rows=2)
    inputs = problem(
        (2, 16), **{"window": {"heads": (6, 2)}, "delta_rule": {"heads": (2, 2)}}.get(name, {})
    )
    fields = {name: getattr(packing, name) for name in ("tokens", "positions", "parents", "ends")}
    letters = dict.fromkeys(inputs, "bsh") | dict.fromkeys(fields, "bs")
    letters |= {"kernel": "..h", "bias": "h", "sinks": "h"}

    def call(axes, **arrays):
        own = fusedjax.Packing(*map(arrays.pop, fields), None, None, packing.shape)
        return op(api, **arrays, packing=own, axes=axes)[0]

    problem = call, inputs, fields, letters, "bsh"
    assert_close(run(*problem, way, where), run(*problem))


@pytest.mark.wide(2)
@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_unpacking_on_a_mesh(api, way):
    packing = pack(groups(2, 2, 3, 3), length=10, rows=2)
    x = np.random.default_rng(0).standard_normal((2, 10, 3), np.float32)

    def call(axes, x):
        return packing.unpack(x, axes=axes, implementation=api.implementation)

    problem = call, {"x": x}, {}, {"x": "bs."}, "bs."
    with jax.set_mesh(LAYOUTS["all"].mesh(way)):
        actual = run(*problem, way, LAYOUTS["all"])
    assert_close(actual, run(*problem))
    assert (
        actual[1].sharding.shard_shape((4, 6, 3)) == ((2, 3, 3), (4, 6, 3))[jax.device_count() < 8]
    )


def test_copies_gradients_are_summed_in_float32(api):
    packing = pack(np.ones((1001, 1), int), length=2)
    x = jnp.ones((1, 2, 3), jnp.bfloat16)
    gradient = jax.grad(lambda x: packing.unpack(x, implementation=api.implementation).sum())(x)
    assert gradient.tolist() == [[3 * [1000], 3 * [0]]]  # 1,001, rounded once


@pytest.mark.parametrize("name", OPS)
def test_the_reference_reads_trees_too(name):
    (op, problem), packing = OPS[name], pack(binary_tree(2, 5), length=32)

    def call(lib, packing, **arrays):
        return op(lib, **arrays, packing=packing)[0]

    assert_close(*run_both(Api("xla"), call, problem((1, 32)), {"packing": packing}))


@pytest.mark.parametrize("name", ["attention", "conv", "delta_rule"])
def test_errors(name):
    (op, problem), packing = OPS[name], pack([[1, 2]], length=4)
    call = functools.partial(op, fusedjax, **problem((1, 4)))
    with pytest.raises(ValueError, match=r"`segment_ids` cannot go with one.*Pass it to `pack`"):
        call(packing=packing, segment_ids=np.ones((1, 4), int))
    with pytest.raises(ValueError, match=r"its \[rows, length\], \(1, 5\). Received \(1, 4\)"):
        call(packing=pack([[1, 2]], length=5))
    with pytest.raises(TypeError, match=r"fusedjax\.pack"):
        call(packing=packing.tokens)
    wrong = {"causal": False} if name == "attention" else {"state": np.zeros(1, np.float32)}
    with pytest.raises(ValueError, match=r"must be causal|`state` cannot go with one"):
        call(packing=packing, **wrong)
    with pytest.raises(ValueError, match=r"starts \(1, 4\) for this packing"):
        packing.unpack(np.ones((1, 2, 3)))


def test_a_part_of_a_packing_is_refused():
    part = jax.tree.map(lambda each: each[1:], pack([[1, 2], [3, 4]], length=2))
    with pytest.raises(ValueError, match="must stay whole"):
        part.unpack(part.tokens)
