"""A mixture of experts beside its bare matmuls, PyTorch's grouped matmul and its weights' bytes."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import fusedjax
from benchmarks.harness import workloads
from benchmarks.harness.device_time import race_on_device
from benchmarks.harness.measure import GIB, Contender, jax_contender
from benchmarks.harness.pytorch import MOST_ERROR, require_close, scratch_bytes
from benchmarks.ops import layers
from benchmarks.results.markdown import Results

_BUSY_EXPERTS, _COPIED = 4, 2**28
_MOST_FLOAT8_ERROR = 0.12  # Each product of a chain adds about 4%.


class Sizes(NamedTuple):
    """The sizes of a layer, and of the batch that goes through it."""

    experts: int
    width: int
    features: int = 2048
    k: int = 8
    tokens: int = 16_384


# Those of Qwen3-30B-A3B and of Qwen3.5-35B-A3B
SHAPES = Sizes(128, 768), Sizes(256, 512)
FEW_TOKENS = 1, 16, 128


def measure() -> Results:
    """Returns the figures of both passes, and those of a decoding step's."""
    return {
        "timed": {f"{x.experts} of {x.width}": race_on_device(contenders(x)) for x in SHAPES},
        "few": race_on_device(few_tokens(SHAPES[0], FEW_TOKENS)),
    }


def contenders(sizes: Sizes) -> list[Contender]:
    """Returns both passes, with the routing's sort, having compared ours with PyTorch's."""
    inputs, ids = _inputs(sizes), _routing(sizes)
    cotangents = [inputs[0][::-1]]

    def passes(
        inputs: list[jax.Array], cotangents: list[jax.Array], ids: jax.Array, **options: Any
    ) -> Any:
        call = functools.partial(_ours, ids, **options)
        case = layers.Case(lambda _, *arrays: call(*arrays), lambda _: (), math.nan, {})
        return layers.both_passes(case, None)(inputs, cotangents)

    ours = jax_contender("fusedjax", passes, inputs, cotangents, ids)
    skewed = jax_contender("skewed", passes, inputs, cotangents, _routing(sizes, _BUSY_EXPERTS))
    in_float8 = functools.partial(passes, matmul_dtype=jnp.float8_e4m3fn)
    float8 = jax_contender("float8", in_float8, inputs, cotangents, ids)
    in_torch = functools.partial(_grouped_mm, torch.from_dlpack(ids).long())
    case = layers.Case(lambda _, *arrays: in_torch(*arrays), lambda _: (), math.nan, {})
    run = layers.torch_passes(case, None, inputs, cotangents, torch.bfloat16)
    for pair in zip(ours.run(), run(), strict=True):
        require_close(f"{sizes}", *pair, 3 * MOST_ERROR)
    for pair in zip(float8.run(), run(), strict=True):
        require_close(f"{sizes} in float8", *pair, _MOST_FLOAT8_ERROR)
    gib = scratch_bytes(run) / GIB if jax.default_backend() == "gpu" else math.nan
    return [_floor(sizes, inputs), ours, skewed, Contender("PyTorch", run, {"gib": gib}), float8]


def few_tokens(sizes: Sizes, counts: tuple[int, ...], copied: int = _COPIED) -> list[Contender]:
    """Returns the forward pass of each count of tokens, and a plain copy, with their bytes."""
    found = [jax_contender("copy", jnp.negative, jnp.zeros(copied))]
    found[0].figures["bytes"] = 8 * copied
    for count in counts:
        few = sizes._replace(tokens=count)
        ids = _routing(few)
        found.append(jax_contender(str(count), _ours, ids, *_inputs(few)))
        found[-1].figures["bytes"] = len(np.unique(ids)) * 6 * sizes.features * sizes.width
    return found


def _ours(
    ids: jax.Array, x: jax.Array, gate_up: Any, down: Any, weights: Any, **options: Any
) -> jax.Array:
    return fusedjax.mixture_of_experts(x, gate_up, down, ids, weights, **options)


def _inputs(sizes: Sizes) -> list[jax.Array]:
    experts, width, features, k, tokens = sizes
    shapes = (
        (tokens, features),
        (experts, features, 2 * width),
        (experts, width, features),
        (tokens, k),
    )
    keys, deviations = jax.random.split(jax.random.key(0, impl="rbg"), 4), (1.0, 0.02, 0.02, 0.3)
    return [*map(workloads.normal, keys, shapes, deviations)]


def _routing(sizes: Sizes, busy: int = 0) -> jax.Array:
    """Each token takes `k` different experts at random, or `busy` of them always the same."""
    rng = np.random.default_rng(0)
    scores = rng.random((sizes.tokens, sizes.experts))
    scores[:, rng.permutation(sizes.experts)[:busy]] += 1
    return jnp.asarray(np.argsort(-scores)[:, : sizes.k], jnp.int32)


def _floor(sizes: Sizes, inputs: list[jax.Array]) -> Contender:
    """Six batched matmuls on equal groups, with no routing and no activation."""
    group = sizes.experts, sizes.tokens * sizes.k // sizes.experts
    widths = sizes.features, sizes.width, 2 * sizes.width
    rows = [workloads.normal(jax.random.key(1, impl="rbg"), (*group, each), 1.0) for each in widths]

    def matmuls(x: Any, after: Any, before: Any, gate_up: Any, down: Any) -> Any:
        forward = x @ gate_up, after @ down
        return *forward, x @ down.mT, after.mT @ x, before @ gate_up.mT, x.mT @ before

    return jax_contender("floor", matmuls, *rows, *inputs[1:3])


def _grouped_mm(ids: torch.Tensor, x: Any, gate_up: Any, down: Any, weights: Any) -> torch.Tensor:
    ordered, order = ids.flatten().sort()
    experts = torch.arange(len(down), device=ids.device)
    ends = torch.searchsorted(ordered, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up, ends).chunk(2, -1)
    after = torch.nn.functional.silu(gate) * up * weights.flatten()[order, None]
    return torch._grouped_mm(after, down, ends)[order.argsort()].unflatten(0, ids.shape).sum(1)
