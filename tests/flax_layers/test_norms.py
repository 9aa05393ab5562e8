"""The norms against Flax's own, option by option."""

import dataclasses
import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.flax_layers.helpers import (
    OURS,
    STOCK,
    as_function,
    assert_identical,
    both_frameworks,
    dtypes,
    normal,
    output_and_gradients,
)
from tests.parity import assert_close

NAMES = ["RMSNorm", "LayerNorm", "GroupNorm"]
SHAPE = (2, 3, 12)
BF16 = jnp.bfloat16


def make(library, name, **options):
    if name == "GroupNorm":
        options = {"num_groups": 3} | options
    if library in (STOCK["nnx"], OURS["nnx"]):
        return getattr(library, name)(SHAPE[-1], **options, rngs=nnx.Rngs(0))
    return getattr(library, name)(**options)


def run(library, name, x, **options):
    return output_and_gradients(*as_function(make(library, name, **options), x), x)


SERVED = [
    ("RMSNorm", SHAPE, {"epsilon": 0.5, "reduction_axes": (2,), "feature_axes": [-1]}),
    ("RMSNorm", (12,), {"use_scale": False}),
    ("LayerNorm", SHAPE, {"epsilon": 0.5, "use_bias": False, "use_fast_variance": False}),
    ("LayerNorm", SHAPE, {"use_scale": False}),
    ("GroupNorm", (2, 12), {"epsilon": 0.5, "num_groups": None, "group_size": 6}),
    ("GroupNorm", (2, 2, 3, 12), {"reduction_axes": (1, 2, -1), "use_scale": False}),
]


@pytest.mark.wide(3)
@both_frameworks
@pytest.mark.parametrize(("name", "shape", "options"), SERVED)
def test_the_kernels_serve_an_option(framework, name_implementation, name, shape, options):
    name_implementation("triton")
    x = normal(shape) + 1
    actual = run(OURS[framework], name, x, **options, implementation="triton")
    assert_close(actual, run(STOCK[framework], name, x, **options))


@both_frameworks
@pytest.mark.parametrize("name", NAMES)
def test_dtypes_follow_flax(framework, name):
    def types(library, x, **options):
        apply, parameters = as_function(make(library, name, **options), x)
        return jax.eval_shape(apply, parameters, x).dtype

    bare = {"use_scale": False} | ({} if name == "RMSNorm" else {"use_bias": False})
    for x, options in [
        (normal(SHAPE, BF16), {}),
        (normal(SHAPE, BF16), bare),
        (normal(SHAPE, BF16), {"param_dtype": BF16}),
        (normal(SHAPE, BF16), {"param_dtype": jnp.float16}),
        (normal(SHAPE), {"dtype": "float16"}),
        (jnp.full(SHAPE, 1.0), {"param_dtype": BF16}),  # Weakly typed.
    ]:
        assert types(OURS[framework], x, **options) == types(STOCK[framework], x, **options)


@both_frameworks
def test_inputs_are_rounded_to_dtype_only_where_flax_rounds_them(framework):
    # bfloat16 steps by 1/8 here. NNX rounds before the statistics and Linen does not, so their
    # results are 3% apart. Eager, because XLA may skip a rounding within one program.
    x = normal(SHAPE) + 20
    options = {"dtype": BF16, "use_fast_variance": False}

    def eager(library):
        apply, parameters = as_function(make(library, "LayerNorm", **options), x)
        return apply(parameters, x), jax.grad(lambda each: apply(each, x)[0, 0].sum())(parameters)

    actual, expected = eager(OURS[framework]), eager(STOCK[framework])
    assert dtypes(actual) == dtypes(expected)
    assert_close(actual, expected, 4e-3)


def _doubling(arrays, dtype):
    return [None if each is None else 2 * each for each in arrays]


MASK = np.arange(72).reshape(SHAPE) % 5 > 0
# What the error names, the layers, their options, and how the call differs from a plain one.
FALLBACKS = [
    ("mask", NAMES, {}, {"mask": MASK}),
    ("reduction_axes", NAMES[:2], {"reduction_axes": (1, 2)}, {}),
    ("reduction_axes", NAMES[2:], {"reduction_axes": (0, 1, 2)}, {"only": "linen"}),
    ("reduction_axes", NAMES[2:], {"reduction_axes": -1}, {"only": "linen"}),
    # NNX takes the last of these for the channels, whichever it is.
    (
        "reduction_axes",
        NAMES[2:],
        {"reduction_axes": (1, 2)},
        {"only": "nnx", "shape": (2, 3, 1, 12)},
    ),
    ("feature_axes", NAMES[:2], {"feature_axes": 1}, {"shape": (2, 12, 12)}),
    ("no batch axis", NAMES[2:], {}, {"only": "linen", "shape": (12,)}),
    ("axis_name", NAMES, {"axis_name": "replicas"}, {"shape": (2, *SHAPE)}),
    ("promote_dtype", NAMES, {"promote_dtype": _doubling}, {"only": "nnx"}),
    (
        "force_float32_reductions",
        NAMES,
        {"force_float32_reductions": False, "param_dtype": BF16},
        {"only": "linen", "dtype": BF16},
    ),
    (
        "epsilon",
        NAMES[:1],
        {"epsilon": np.linspace(0.1, 1, 12, dtype=np.float32)},
        {"only": "linen"},
    ),
    ("`x` of int32", NAMES[:1], {}, {"dtype": np.int32}),
    ("`x` of complex64", NAMES[1:2], {}, {"dtype": np.complex64}),
    ("`dtype` of complex64", NAMES[2:], {"dtype": np.complex64}, {}),
    ("`param_dtype` of complex64", NAMES[:1], {"param_dtype": np.complex64}, {}),
]


@pytest.mark.wide(4)
@pytest.mark.parametrize(
    ("framework", "name", "named", "options", "call"),
    [
        pytest.param(framework, name, named, options, call, id=f"{framework}-{name}-{named}")
        for named, names, options, call in FALLBACKS
        for name in names
        for framework in STOCK
        if call.get("only", framework) == framework
    ],
)
def test_another_option_takes_flax_or_raises_for_triton(framework, name, named, options, call):
    x = (4 * normal(call.get("shape", SHAPE))).astype(call.get("dtype", np.float32))
    is_mapped = "axis_name" in options

    def program(library, **more):
        layer = make(library, name, **options, **more)
        # Only Linen reads the input to make the parameters, where no axis has a name.
        plain = layer.clone(axis_name=None) if framework == "linen" else layer
        apply, parameters = as_function(plain, x[0] if is_mapped else x)
        if framework == "linen":
            apply = functools.partial(layer.apply, {"params": parameters}, mask=call.get("mask"))
        else:
            apply = functools.partial(apply, parameters, mask=call.get("mask"))
        return jax.jit(jax.vmap(apply, axis_name="replicas") if is_mapped else apply)

    assert_identical(program(OURS[framework])(x), program(STOCK[framework])(x))
    with pytest.raises(ValueError, match=f'"triton", `{name}`.*{named}'):
        program(OURS[framework], implementation="triton")(x)


def test_a_learned_epsilon_gets_its_gradient():
    def gradient(library):
        def loss(epsilon):
            return library.RMSNorm(epsilon, use_scale=False).apply({}, normal(SHAPE))[0, 0, 0]

        return jax.jit(jax.grad(loss))(0.5)

    assert_close(gradient(OURS["linen"]), gradient(nn))


@pytest.mark.parametrize("name", NAMES)
def test_every_option_of_flax_has_been_considered(name):
    """A new one in Flax must be served, or be added to the obstacles."""
    known = """self x mask rngs parent name num_features num_groups group_size epsilon dtype
    param_dtype use_bias use_scale bias_init scale_init bias_metadata scale_metadata reduction_axes
    feature_axes axis_name axis_index_groups use_fast_variance promote_dtype
    force_float32_reductions"""
    for framework, library in STOCK.items():
        stock, ours = getattr(library, name), getattr(OURS[framework], name)
        assert issubclass(ours, stock)
        assert ours.__name__ == name
        assert set(inspect.signature(stock.__init__).parameters) <= set(known.split())
        calls = [inspect.signature(each.__call__).parameters.values() for each in (ours, stock)]
        assert [(each.name, each.kind) for each in calls[0]] == [
            (each.name, each.kind) for each in calls[1]
        ]
        added = inspect.signature(ours.__init__).parameters["implementation"]
        assert (added.kind, added.default) == (inspect.Parameter.KEYWORD_ONLY, None)


def test_linen_gives_the_same_names_values_metadata_and_intermediates():
    def initialise(library):
        init = nn.with_partitioning(nn.initializers.normal(), ("model",))

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                x = library.RMSNorm(scale_init=init)(nn.RMSNorm()(x))
                x = library.LayerNorm(scale_init=init, bias_init=init)(x)
                x = library.LayerNorm(use_scale=False, bias_init=init)(x, mask=MASK)
                return library.GroupNorm(3, scale_init=init, bias_init=init)(x)

        run = functools.partial(Model().init, capture_intermediates=True, mutable=True)
        return jax.jit(run)(jax.random.key(3, impl="rbg"), normal(SHAPE))

    actual, expected = initialise(OURS["linen"]), initialise(nn)
    assert actual["params"]["RMSNorm_0"]["scale"].names == ("model",)
    assert_identical(actual["params"], expected["params"])
    assert_close(actual["intermediates"], expected["intermediates"])


@pytest.mark.parametrize("name", NAMES)
def test_nnx_gives_the_same_values_and_metadata(name):
    options = {"scale_init": nnx.initializers.normal(), "scale_metadata": {"tag": "norm"}}
    actual, expected = (make(each, name, **options) for each in (OURS["nnx"], nnx))
    assert actual.scale.tag == "norm"
    assert_identical(nnx.state(actual), nnx.state(expected))


def test_a_linen_subclass_can_add_fields():
    class Shifted(OURS["linen"].RMSNorm):
        shift: float = 0.0

    names = [each.name for each in dataclasses.fields(Shifted)]
    assert {"shift", "implementation"} <= set(names)
    assert Shifted(0.5, shift=1.0, implementation="xla").clone().implementation == "xla"


@both_frameworks
@pytest.mark.parametrize(
    ("name", "options", "width", "message"),
    [
        ("RMSNorm", {"implementation": "cuda"}, 12, "`implementation` must be one of"),
        ("LayerNorm", {"implementation": "cuda", "reduction_axes": 0}, 12, "must be one of"),
        ("GroupNorm", {"group_size": 4}, 12, "`num_groups` .* `group_size`"),
        ("GroupNorm", {}, 13, r"must divide the channels|must be \[\.\.\., 12\]"),
    ],
)
def test_bad_input_raises(framework, name, options, width, message):
    with pytest.raises(ValueError, match=message):
        run(OURS[framework], name, normal((2, width)), **options)


@both_frameworks
def test_an_offset_is_added_to_the_scale_and_their_sum_starts_at_one(framework):
    x, layer = normal(SHAPE), make(OURS[framework], "RMSNorm", offset=1.0)
    apply, parameters = as_function(layer, x)
    stock = as_function(make(STOCK[framework], "RMSNorm"), x)[0]
    expected = output_and_gradients(stock, {"scale": parameters["scale"] + 1}, x)
    assert_close(output_and_gradients(apply, parameters, x), expected)
    new = layer(x) if framework == "nnx" else layer.init_with_output(jax.random.key(0), x)[0]
    assert_close(new, stock({"scale": jnp.ones(SHAPE[-1])}, x))
    with pytest.raises(ValueError, match=r"With an `offset`.*Received a `mask`"):
        apply(parameters, x, mask=x > 0)
    with pytest.raises(ValueError, match="`offset` is added to the scale"):
        as_function(make(OURS[framework], "RMSNorm", offset=1.0, use_scale=False), x)
