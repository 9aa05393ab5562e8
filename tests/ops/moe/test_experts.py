"""`mixture_of_experts` and `grouped_matmul` against every expert run on every token."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fusedjax
from fusedjax import Axes
from fusedjax.ops.moe.route import Route
from tests.models.helpers import shapes_in
from tests.parity import assert_close, assert_parity, run_both


def problem(tokens=(37,), features=24, width=16, experts=5, k=3, dtype=np.float32, biased=True):
    rng = np.random.default_rng(0)
    shapes = {"x": (*tokens, features), "weights": (*tokens, k)}
    shapes |= {"gate_up": (experts, features, 2 * width), "down": (experts, width, features)}
    if biased:
        shapes |= {"gate_up_bias": (experts, 2 * width), "down_bias": (experts, features)}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    inputs["gate_up"] *= 4 / np.sqrt(max(features, 1))  # Past gpt-oss's limits now and then
    ids = rng.integers(-1, experts, (*tokens, k))
    return {name: each.astype(dtype) for name, each in inputs.items()}, ids


def mixture(lib, x, gate_up, down, weights, ids, **options):
    return lib.mixture_of_experts(x, gate_up, down, ids, weights, **options)


@pytest.mark.wide(3)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gpt_oss"])
@pytest.mark.parametrize(
    "sizes",
    [{}, {"tokens": (2, 3), "features": 45, "width": 131, "experts": 9}],
    ids=["even", "odd"],
)
def test_values_and_gradients(api, activation, sizes):
    inputs, ids = problem(**sizes)
    assert_parity(api, functools.partial(mixture, activation=activation), inputs, {"ids": ids})


ROUTINGS = {
    "one expert": lambda ids: 0 * ids + 3,
    "the last expert": lambda ids: 0 * ids + 4,
    "no expert": lambda ids: 0 * ids - 1,
    "whole tiles": lambda ids: np.arange(ids.size).reshape(ids.shape) // 32,
    "a row over": lambda ids: (np.arange(ids.size).reshape(ids.shape) // 33).clip(max=4),
}


@pytest.mark.wide(4)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_no_routing_drops_a_token_or_leaves_a_gradient_unwritten(api, routing):
    inputs, ids = problem()
    assert_parity(api, mixture, inputs, {"ids": ROUTINGS[routing](ids)})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        ((3000,), 512, 384, 16, 4),
        ((700,), 360, 360, 32, 4),
        ((1000,), 1001, 333, 12, 2),
        ((16,), 512, 256, 64, 8),
    ],
    ids=str,
)
def test_real_tiles_in_bfloat16_give_the_same_bits_twice(name_implementation, sizes):
    inputs, ids = problem(*sizes, dtype=jnp.bfloat16)
    api = name_implementation("triton")
    first = assert_parity(api, mixture, inputs, {"ids": ids})
    jax.tree.map(
        np.testing.assert_array_equal, first, run_both(api, mixture, inputs, {"ids": ids})[0]
    )


def test_one_token_needs_no_sort(api):
    inputs, _ = problem((1,), k=4)
    call = functools.partial(mixture, api, ids=np.array([[2, -1, 2, 4]]))
    assert not [*shapes_in(jax.make_jaxpr(call)(**inputs).jaxpr, "sort")]
    assert_close(call(**inputs), jax.vjp(lambda each: call(**each), inputs)[0])


def test_one_token_reads_only_the_experts_that_it_chose():
    route = Route.unsorted(jnp.array([[-1, 2, 7, 4]]), 5, 8)
    assert route.experts[: route.used[0]].tolist() == [2, 4]


def test_a_cpu_does_not_widen_all_the_experts_or_all_the_rows_for_each_tile():
    inputs, ids = problem((512,), experts=16, dtype=jnp.bfloat16, biased=False)
    run = jax.grad(lambda each: mixture(fusedjax, **each, ids=ids, implementation="xla").sum())
    program = jax.jit(run).lower(jax.device_put(inputs, jax.devices("cpu")[0])).compile().as_text()
    updated = re.findall(r"= (\w+)\[\d+,[\d,]+\]\S* dynamic-update-slice", program)
    assert set(updated) == {"u16"}


def test_padding_may_hold_nan_and_so_may_its_gradient(api):
    inputs, ids = problem()
    ids[::3] = -1
    dirty = {name: each.copy() for name, each in inputs.items()}
    dirty["x"][::3], dirty["weights"][ids < 0] = np.nan, np.inf

    @jax.jit
    def both(inputs, cotangent):
        output, pull_back = jax.vjp(lambda each: mixture(api, **each, ids=ids), inputs)
        return output, pull_back(cotangent)

    got = both(dirty, dirty["x"])
    jax.tree.map(np.testing.assert_array_equal, got, both(inputs, inputs["x"]))
    assert not got[0][::3].any()


def test_a_traced_id_past_the_last_gives_nan_to_its_token_alone(api):
    inputs, ids = problem((4,))
    run = jax.jit(lambda ids: mixture(api, **inputs, ids=ids))
    want, ids[1, 0], ids[2, 1] = run(ids), 5, 2**31 - 1
    assert np.isnan(run(ids)[1:3]).all()
    assert_close(run(ids)[::3], want[::3])
    assert run._cache_size() == 1


@pytest.mark.wide(3)
@pytest.mark.parametrize(
    "sizes", [{"tokens": (0,)}, {"tokens": ()}, {"k": 0}, {"width": 0}, {"features": 0}], ids=str
)
def test_empty_axes(api, sizes):
    inputs, ids = problem(**sizes)
    assert_parity(api, mixture, inputs, {"ids": ids})


def test_only_the_pre_activations_are_kept_and_frozen_experts_get_no_matmul():
    inputs, ids = problem((64,), width=11, biased=False)

    def run(implementation, x, gate_up):
        given = inputs | {"x": x, "gate_up": gate_up}
        return mixture(fusedjax, **given, ids=ids, implementation=implementation)

    arguments = inputs["x"], inputs["gate_up"]
    _, pull_back = jax.vjp(functools.partial(run, "triton"), *arguments)
    large = {
        each.shape[1:] for each in jax.tree.leaves(pull_back) if each.ndim == 2 and len(each) > 64
    }
    assert large == {(22,)}
    for wanted, count in (((0, 1), 1), (0, 0)):
        gradient = jax.grad(lambda *each: run("xla", *each).sum(), wanted)
        products = shapes_in(jax.make_jaxpr(gradient)(*arguments).jaxpr, "dot_general")
        assert sum(shape in ((24, 22), (11, 24)) for shape in products) == count


def test_xla_s_memory_grows_with_the_choices_and_not_with_all_the_experts():
    def memory(experts):
        inputs, ids = problem((4096,), experts=experts, k=2, biased=False)
        run = jax.grad(lambda each: mixture(fusedjax, **each, ids=ids, implementation="xla").sum())
        return jax.jit(run).lower(inputs).compile().memory_analysis().temp_size_in_bytes

    assert memory(64) < 2 * memory(4)


@pytest.mark.wide(2)
@pytest.mark.parametrize("transform", ["vmap", "scan and checkpoint"])
def test_under_transformations(api, transform):
    inputs, ids = problem((2, 9))
    rows = {name: inputs.pop(name) for name in ("x", "weights")}

    def loss(inputs, rows, transform=None):
        def call(each):
            return mixture(api, **inputs, **each[0], ids=each[1])

        if transform == "vmap":
            return jnp.sin(jax.vmap(call)((rows, ids))).sum()
        whole = jax.lax.map(jax.checkpoint(call), (rows, ids)) if transform else call((rows, ids))
        return jnp.sin(whole).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    assert_close(gradients(inputs, rows, transform), gradients(inputs, rows, None), 1e-4)


@pytest.mark.wide(3)
@pytest.mark.parametrize("sizes", [[0, 3, 0], [0, 0, 0], [33, 1, 6], [0, 0, 40]], ids=str)
def test_grouped_matmul(api, sizes):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.standard_normal((40, 9), np.float32),
        rng.standard_normal((3, 9, 20), np.float32),
    )
    x[sum(sizes) :] = np.nan

    def call(lib, x, kernel, sizes):
        return lib.grouped_matmul(x, kernel, sizes)

    assert_parity(api, call, {"x": x, "kernel": kernel}, {"sizes": np.array(sizes)})


@pytest.mark.parametrize("sizes", [[-1, 3], [3, 2], [2**31 - 1, 2**31 - 1]], ids=str)
def test_wrong_group_sizes_raise_or_give_nan(sizes):
    arrays = np.ones((4, 2)), np.ones((2, 2, 3)), np.array(sizes)
    with pytest.raises(ValueError, match=f"more than the 4 rows.* a sum of {sum(sizes)}"):
        fusedjax.grouped_matmul(*arrays)
    assert np.isnan(jax.jit(fusedjax.grouped_matmul)(*arrays)).all()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"ids": np.full((37, 3), 5)}, "below the number of experts, 5. Received 5"),
        ({"ids": np.zeros(37, int)}, r"\[\.\.\., k\]"),
        ({"ids": np.zeros((37, 3))}, "must hold integer"),
        ({"weights": np.ones((37, 2))}, "the shape of `expert_ids`"),
        ({"gate_up": np.ones((5, 32, 24))}, r"need `\.mT`"),
        ({"down": np.ones((16, 24))}, r"`down` \[experts, width"),
        ({"down_bias": np.ones(24)}, r"`down_bias` must have a row for each expert, \(5, 24\)"),
        ({"activation": "relu"}, "'silu', 'gelu', 'gpt_oss'"),
    ],
)
def test_bad_inputs(wrong, message):
    inputs, ids = problem()
    with pytest.raises((TypeError, ValueError), match=message):
        mixture(fusedjax, **inputs | {"ids": ids} | wrong)


MESHES = {
    "experts": Axes(batch=("a", "b", "c"), experts=("a", "b", "c")),
    "data and experts": Axes(batch=("a", "b"), sequence="c", experts="b"),
    "sequence and experts": Axes(batch="a", sequence=("b", "c"), experts=("c", "a")),
    "whole tokens": Axes(batch="a", experts=("b", "c")),
    "some of each": Axes(batch="c", experts=("a", "c")),
}


@pytest.mark.wide(2)
@pytest.mark.parametrize("is_skewed", [False, True], ids=["even", "skewed"])
@pytest.mark.parametrize("way", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", MESHES)
def test_a_mesh_gives_one_devices_gradients(name, way, is_skewed):
    axes, (inputs, ids) = MESHES[name], problem((8, 24), features=8, width=4, experts=8)
    ids = 0 * ids + 5 if is_skewed else ids
    cotangent, tokens = inputs["x"][::-1], jax.P(axes.batch or None, axes.sequence or None)
    specs = {name: tokens if name in ("x", "weights") else jax.P(axes.experts) for name in inputs}

    def both(call, inputs, ids):
        output, pull_back = jax.vjp(lambda each: call(each, ids), inputs)
        return output, pull_back(jnp.zeros_like(output) + cotangent)

    def call(inputs, ids, axes=None):
        return mixture(fusedjax, **inputs, ids=ids, axes=axes, implementation="xla")

    want = jax.jit(functools.partial(both, call))(inputs, ids)
    kind = AxisType.Auto if way == "auto" else AxisType.Explicit
    with jax.set_mesh(
        jax.make_mesh((2, 2, 2), tuple("abc"), 3 * (kind,), devices=jax.devices("cpu"))
    ):
        split = functools.partial(call, axes=None if way == "explicit" else axes)
        if way == "manual":
            split = jax.shard_map(split, in_specs=(specs, tokens), out_specs=tokens)
        got = jax.jit(functools.partial(both, split))(
            *jax.device_put((inputs, ids), (specs, tokens))
        )
    assert_close(got, want)


@pytest.mark.parametrize(
    "specs",
    [{"x": jax.P(None, "a")}, {"kernel": jax.P(None, None, "a")}, {"group_sizes": jax.P("a")}],
    ids=lambda specs: next(iter(specs)),
)
def test_any_one_array_may_be_split_on_an_explicit_mesh(specs):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.standard_normal((8, 4)), "kernel": rng.standard_normal((2, 4, 6))}
    arrays["group_sizes"] = np.array([3, 4])
    call = jax.jit(functools.partial(fusedjax.grouped_matmul, implementation="xla"))
    want = call(**arrays)
    with jax.set_mesh(
        jax.make_mesh((2,), ("a",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        split = {name: jax.device_put(arrays[name], spec) for name, spec in specs.items()}
        got = call(**arrays | split)
    assert_close(got, want)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_the_kernels_exchange_tokens_too(name_implementation):
    inputs, ids = problem((2, 24), features=8, width=8, experts=4, k=2)
    call = functools.partial(mixture, axes=Axes(batch="a", experts="a"))

    def on_mesh(lib, **arrays):
        return mixture(lib, **arrays) if lib.xp is not jnp else call(lib, **arrays)

    with jax.set_mesh(jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices()[:2])):
        assert_parity(name_implementation("triton"), on_mesh, inputs, {"ids": ids.clip(1)})
