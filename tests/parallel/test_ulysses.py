"""Ulysses on virtual CPU devices, against whole sequences in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType

from fusedjax.parallel import ulysses
from tests.parity import assert_close, assert_parity

pytestmark = pytest.mark.usefixtures("quick_cpu_compilation")
SPEC = jax.P("data", "sequence")
# Documents cross the devices' seams.
SEGMENTS = np.array([[1, 1, 1, 2, 2, 2, 2, 3], [1, 2, 2, 2, 2, 2, 2, 2]], np.int32)


def make_mesh(sizes, kind=AxisType.Auto):
    devices = np.array(jax.devices("cpu")[: np.prod(sizes)]).reshape(sizes)
    return jax.sharding.Mesh(devices, ("data", "sequence"), axis_types=(kind, kind))


def make_inputs(heads, key_heads):
    rng = np.random.default_rng(0)
    counts = {"query": heads, "key": key_heads, "value": key_heads}
    return {name: rng.standard_normal((2, 8, n, 5), np.float32) for name, n in counts.items()}


def attention(query, key, value, *, segment_ids, scale=1.0):
    mask = (segment_ids[:, :, None] == segment_ids[:, None])[:, None]
    key, value = (jnp.repeat(each, query.shape[2] // key.shape[2], 2) for each in (key, value))
    scores = scale * jnp.einsum("bqnd,bknd->bnqk", query, key)
    weights = jax.nn.softmax(jnp.where(mask & np.tri(8, dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bnqk,bknd->bqnd", weights, value)


def reference(query, key, value, segment_ids):
    mask = (segment_ids[:, :, None] == segment_ids[:, None])[:, None].tril()
    by_head = (each.transpose(1, 2) for each in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *by_head, attn_mask=mask, scale=0.5, enable_gqa=True
    ).transpose(1, 2)


def assert_matches_whole_sequences(split, heads, key_heads):
    def call(lib, query, key, value, segment_ids):
        return (reference if lib is not None else split)(query, key, value, segment_ids)

    assert_parity(None, call, make_inputs(heads, key_heads), {"segment_ids": SEGMENTS})


def per_shard(function, spec=SPEC):
    return jax.shard_map(function, in_specs=spec, out_specs=spec)


def split_attention(spec=SPEC):
    def split(query, key, value, segment_ids):
        wrapped = ulysses(attention, axis_name=spec[1])
        return wrapped(query, key, value=value, segment_ids=segment_ids, scale=0.5)

    return per_shard(split, spec)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("sizes", "heads", "key_heads"),
    [
        ((1, 4), 4, 4),
        ((1, 4), 8, 2),
        ((1, 4), 12, 6),
        ((1, 4), 12, 3),
        ((2, 2), 4, 1),
        ((2, 1), 3, 1),
    ],
)
def test_packed_attention_with_grouped_keys(sizes, heads, key_heads):
    with jax.set_mesh(make_mesh(sizes)):
        assert_matches_whole_sequences(split_attention(), heads, key_heads)


@pytest.mark.parametrize("spec", [SPEC, jax.P(None, ("sequence", "data"))], ids=["one", "two"])
def test_on_an_explicit_mesh_with_one_axis_or_two(spec):
    with jax.set_mesh(make_mesh((2, 2), AxisType.Explicit)):
        split = split_attention(spec)
        assert_matches_whole_sequences(lambda *arrays: split(*jax.reshard(arrays, spec)), 4, 2)


def test_only_the_segments_are_gathered():
    with jax.set_mesh(make_mesh((2, 2))):
        arrays = jax.device_put((*make_inputs(4, 2).values(), SEGMENTS), SPEC)
        differentiate = jax.grad(lambda *each: jnp.sin(split_attention()(*each)).sum(), (0, 1, 2))
        program = jax.jit(differentiate).lower(*arrays).compile().as_text()
    assert set(re.findall(r"= (\w+)\[.* all-gather\(", program)) == {"s32"}
    assert "all-to-all(" in program


def test_any_function_of_each_head_may_return_a_pytree():
    def running_sums(values, gates, *, power):
        return {"values": (values * gates[..., None] ** power).cumsum(1), "gates": gates.cumsum(1)}

    def results(function, values):
        return jax.jvp(jax.checkpoint(function), *2 * [(values, values[..., 0])])

    values, split = make_inputs(4, 4)["query"], ulysses(running_sums, axis_name="sequence")
    expected = results(functools.partial(running_sums, power=2), values)
    with jax.set_mesh(make_mesh((1, 4))):
        actual = jax.jit(functools.partial(results, per_shard(functools.partial(split, power=2))))
        assert_close(actual(values), expected)


@pytest.mark.parametrize(
    ("fn", "shapes", "message"),
    [
        (jnp.sin, [(2, 8, 6, 5)], r"4 devices along \('sequence',\).*\[6\] heads"),
        (jnp.add, [(2, 8, 4, 5), (2, 8, 3, 5)], r"\[4, 3\] heads"),
        (jnp.add, [(2, 8, 4, 5), (2, 4)], "close over"),
        (jnp.sin, [(2, 8)], "at least one must have heads"),
        (jnp.sum, [(2, 8, 4, 5)], r"here starting \(2, 8, 1\)"),
    ],
)
def test_a_bad_shape_is_named(fn, shapes, message):
    with jax.set_mesh(make_mesh((1, 4))), pytest.raises(ValueError, match=message):
        per_shard(ulysses(fn, axis_name="sequence"))(*map(jnp.ones, shapes))


def test_a_bad_axis_is_named():
    x = np.ones((2, 8, 4, 5), np.float32)
    with pytest.raises(TypeError, match="must name a mesh axis"):
        ulysses(jnp.sin, axis_name=1)
    split = ulysses(jnp.sin, axis_name="sequence")
    with pytest.raises(ValueError, match=r"inside `jax\.shard_map`"):
        split(x)
    with jax.set_mesh(make_mesh((2, 2))), pytest.raises(ValueError, match="the whole mesh"):
        jax.jit(jax.shard_map(split, in_specs=jax.P(), out_specs=jax.P(), axis_names={"sequence"}))(
            x
        )
