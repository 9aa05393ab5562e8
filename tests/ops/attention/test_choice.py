"""Which implementation attention takes, and what it refuses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import Axes, attention, pack
from fusedjax._runtime import default_device, implementation
from fusedjax._runtime.implementation import Objection, recording
from fusedjax.ops.attention import api


@pytest.fixture
def cudnn_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(default_device, "is_ampere_or_newer", lambda: True)
    monkeypatch.setattr(default_device, "is_hopper", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k) or a[0])
    yield calls
    api._run_rows.clear_cache()


@pytest.mark.parametrize("axes", [None, Axes(batch="data"), Axes(sequence="data")])
def test_only_arrays_split_in_an_unknown_way_take_xla(axes):
    x, ids = jax.ShapeDtypeStruct((2, 36, 2, 8), jnp.bfloat16), np.ones((2, 36), int)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), recording() as choices:
        jax.eval_shape(partial(attention, segment_ids=ids, axes=axes), x, x, x)
    assert ("would gather" in choices[0].reason) == (axes is None)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "expected"),
    [
        (jnp.bfloat16, (1, 128, 2, 32), {}, True),
        (jnp.float16, (1, 128, 2, 32), {"window": 128}, True),
        (jnp.bfloat16, (1, 128, 2, 64), {"segment_ids": np.ones((1, 128), int)}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"packing": pack([1], length=128)}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"softcap": 30}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"sinks": np.ones(2)}, False),
        (jnp.float32, (1, 128, 2, 64), {}, False),
        (jnp.bfloat16, (1, 128, 2, 60), {}, False),
        (jnp.bfloat16, (1, 128, 2, 256), {}, True),
        (jnp.bfloat16, (1, 128, 2, 264), {}, False),
        (jnp.bfloat16, (1, 128, 2, 64), {"causal": False}, True),
        (jnp.bfloat16, (1, 127, 2, 64), {"causal": False}, False),
        (jnp.bfloat16, (1, 1, 2, 64), {}, False),
    ],
)
def test_cudnn_gets_only_what_it_computes(cudnn_calls, dtype, shape, options, expected):
    x = jax.ShapeDtypeStruct(shape, dtype)
    jax.eval_shape(partial(attention, **options), x, x, x)
    assert [each["is_causal"] for each in cudnn_calls] == [options.get("causal", True)] * expected


@pytest.mark.parametrize("has_kernels", [False, True])
@pytest.mark.parametrize(
    ("length", "head_dim", "window", "is_slower"),
    [
        (128, 32, 127, True),
        (4096, 64, None, True),
        (8192, 64, None, False),
        (128, 128, None, False),
    ],
)
def test_cudnn_yields_only_to_kernels_that_can_run(
    cudnn_calls, monkeypatch, has_kernels, length, head_dim, window, is_slower
):
    kernels = implementation.Candidate("triton", [] if has_kernels else [Objection("of a test")])
    monkeypatch.setattr(implementation, "triton", lambda *_, **__: kernels)
    x = jax.ShapeDtypeStruct((1, length, 2, head_dim), jnp.bfloat16)
    jax.eval_shape(partial(attention, window=window), x, x, x)
    assert len(cudnn_calls) == (not (is_slower and has_kernels))


@pytest.mark.parametrize("implementation", ["xla", "triton", "cudnn"])
def test_cudnn_runs_for_no_other_name(cudnn_calls, implementation):
    x = jax.ShapeDtypeStruct((1, 64, 2, 16), jnp.bfloat16)
    jax.eval_shape(partial(attention, implementation=implementation), x, x, x)
    assert len(cudnn_calls) == (implementation == "cudnn")


@pytest.mark.parametrize(
    ("implementation", "head_dim", "softcap", "message"),
    [
        ("triton", 520, None, r'"triton" cannot run.* at most 512.* Received 520\. To fix it'),
        ("cudnn", 12, None, r'"cudnn" cannot run.* multiple of 8.* Received 12\.'),
        ("cudnn", 16, 3, '"cudnn" cannot run.* `softcap`'),
        ("flash", 16, None, "None, 'xla', 'triton', 'cudnn'"),
    ],
)
def test_a_named_implementation_raises(cudnn_calls, implementation, head_dim, softcap, message):
    x = jnp.zeros((1, 4, 1, head_dim), jnp.bfloat16)
    with pytest.raises(ValueError, match=message):
        attention(x, x, x, softcap=softcap, implementation=implementation)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"query": np.ones((5, 8))}, r"`query` must be \[..., length, heads, head_dim\]"),
        ({"key": np.ones((5, 3, 8))}, "heads that divide its 4"),
        ({"key": np.ones((6, 2, 8))}, "the same tokens"),
        ({"key": np.ones((5, 0, 8))}, "heads that divide"),
        ({"value": np.ones((5, 2, 4))}, "`value`"),
        ({"value": np.ones((5, 2, 8), int)}, "`value`"),
        ({"sinks": np.ones(2)}, r"`sinks` must be \[heads\], which is \(4,\)"),
        ({"segment_ids": np.ones(4, int)}, "`segment_ids`"),
        ({"window": 0}, "`window`"),
        ({"softcap": 0}, "`softcap`"),
        ({"scale": -1}, "`scale`"),
        ({"causal": "no"}, "`causal`"),
    ],
)
def test_wrong_arguments(wrong, message):
    right = {"query": np.ones((5, 4, 8)), "key": np.ones((5, 2, 8)), "value": np.ones((5, 2, 8))}
    with pytest.raises((ValueError, TypeError), match=message):
        attention(**right | wrong)
