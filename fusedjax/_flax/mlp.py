"""The gated MLP's checks and formula."""

from collections.abc import Callable
from typing import Any

import jax

from fusedjax._base import axes as named
from fusedjax._base import checks, varying
from fusedjax._flax import interception, tiling
from fusedjax._flax.activations import check_input, constrain
from fusedjax._runtime.implementation import check_name
from fusedjax.ops.gated.api import Gated, geglu, swiglu
from fusedjax.ops.linear.api import ProjectionCall
from fusedjax.ops.mlp import api as op
from fusedjax.parallel._activations import ActivationSplit, Roles
from fusedjax.parallel._placement import Placement, typed_dims

_GATES = {"silu": swiglu, "gelu": geglu}


def check_options(mlp: Any) -> None:
    """Checks the options that are not simply handed to the projections."""
    checks.size("features", mlp.features)
    checks.size("intermediate_features", mlp.intermediate_features)
    checks.one_of("activation", mlp.activation, tuple(_GATES))
    if mlp.chunk_size is not None:
        checks.size("chunk_size", mlp.chunk_size, otherwise=", or None for no tiling")
    named.check(mlp.axes)
    check_name(mlp.implementation)


def keep_tokens_split(layer: Any, x: jax.Array) -> jax.Array:
    """Keeps XLA from moving the tokens to a split kernel, and not the kernel to the tokens."""
    if layer.axes is None:
        return x
    split = _token_split(layer, x)
    return constrain(split.placement, x, split.dims)


def _one_by_one(x: jax.Array, *layers: Any) -> list[jax.Array]:
    return [each(x) for each in layers]


def as_one_op(mlp: Any, x: jax.Array, weights: Any, is_float8: bool = False) -> jax.Array | None:
    """Returns `gated_mlp` of these weights, or `None` where its kernels would not serve."""
    is_shard = mlp.axes is not None and named.among(mlp.axes.heads, varying.axes_of(weights))
    if is_shard or not op.shapes_fit(x, *weights):
        return None
    if not is_float8 and (x.dtype.itemsize > 2 or op.is_short(x) or interception.is_active()):
        return None
    call = ProjectionCall(mlp.axes, mlp.implementation, x, weights)
    # On a mesh the op keeps the weights that it has gathered, which only float8's speed is worth.
    gathers = not is_float8 and call.placement.opens(call.dims, *call.typed)
    if call.choice.gpu is None or call.is_split or gathers:
        return None
    return op.run(call, x, weights, mlp.activation, is_float8)


def feed_forward(
    mlp: Any,
    x: jax.Array,
    project: Callable[..., Any] = _one_by_one,
    project_gated: Callable[..., jax.Array | None] | None = None,
    **down_options: Any,
) -> jax.Array:
    """Returns the MLP of all of `x` at once.

    `project(x, *layers)` calls layers of one input. `project_gated(layer, gated, halves)` runs the
    activation and the last projection as one, or returns `None`.
    """
    x, output = keep_tokens_split(mlp, x), None
    halves = _typed_by_heads(mlp, project(x, mlp.gate_proj, mlp.up_proj))
    if mlp.axes is not None and (names := named.among(mlp.axes.heads, varying.axes_of(halves))):
        raise ValueError(
            f"Inside `shard_map`, `GatedMLP` does not sum over `heads`. Received kernels that are "
            f"split along {names}. Leave `heads` out and `psum` the result, or call the layer "
            "outside `shard_map`."
        )
    if project_gated is not None and mlp.implementation != "xla":
        gated = Gated(is_gelu=mlp.activation == "gelu")
        output = project_gated(mlp.down_proj, gated, tuple(halves), **down_options)
    if output is None:
        wide = _GATES[mlp.activation](*halves, axes=mlp.axes, implementation=mlp.implementation)
        output = mlp.down_proj(wide, **down_options)
    return keep_tokens_split(mlp, output)


def call(mlp: Any, x: Any, whole: Callable[..., jax.Array], scan: Callable[..., Any]) -> jax.Array:
    """Returns `whole(mlp, x)`, or the same by `scan(mlp, chunks)` on `[chunks, rows, features]`."""
    x = check_input(x, mlp.features)
    if mlp.chunk_size is None or x.size == 0:
        return whole(mlp, x)
    split = _token_split(mlp, x)
    placement, dims = split.placement, (*split.dims[:-1], ())
    if not placement.opens(dims):
        return tiling.from_chunks(scan(mlp, tiling.to_chunks(x, mlp.chunk_size)), x)
    # Each device cuts up its own tokens, since flattening a split sequence would move them.
    names = named.flat(dims)
    size, chunk_dims = -(-mlp.chunk_size // placement.devices(names)), ((), names, ())
    chunks = placement.map(
        lambda part: tiling.to_chunks(part, size), [x], [dims], placement.spec(chunk_dims)
    )
    return placement.map(
        tiling.from_chunks, [scan(mlp, chunks), x], [chunk_dims, dims], placement.spec(dims)
    )


def down_sharding(x: jax.Array, weights: Any) -> jax.sharding.NamedSharding | None:
    """Returns the type of `down_proj`'s result, which JAX cannot infer from split `weights`."""
    for weight in jax.tree.leaves(weights):
        sharding = jax.typeof(weight).sharding
        if any(sharding.spec):
            return sharding.update(spec=jax.P(*jax.typeof(x).sharding.spec[:-1], None))
    return None


def _typed_by_heads(mlp: Any, halves: list[jax.Array]) -> list[jax.Array]:
    """Kernels that are still whole, as in Linen's `init`, give types that contradict `heads`."""
    placement = Placement.of(mlp.axes, halves)
    names = named.among(placement.role("heads"), placement.mesh.explicit_axes)
    if not names:
        return halves
    fix = "Split it fewer ways, or leave `heads` out of `axes`."
    placement.check_divides("`intermediate_features`", halves[0].shape[-1], names, fix)
    return placement.reshard(halves, [(*typed_dims(each)[:-1], names) for each in halves])


def _token_split(mlp: Any, x: jax.Array) -> ActivationSplit:
    return ActivationSplit.of(mlp.axes, [x], Roles(x.ndim - 1))
