"""The layers among matmuls and convolutions, where XLA may fuse them into their neighbours."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import fusedjax
from benchmarks.harness import workloads
from benchmarks.harness.device_time import race_on_device
from benchmarks.harness.measure import Contender, jax_contender
from benchmarks.harness.pytorch import require_close
from benchmarks.ops import layers

_BLOCKS = 2
_TOKENS, _FEATURES, _INTERMEDIATE, _KEY_FEATURES, _HEAD_DIM = (8, 2048), 2048, 8192, 512, 128
_IMAGES = (32, 64, 64, 256)
# Two bfloat16 networks round differently at every layer.
_MOST_GAP = 0.05


def _decoder(lib: Any, blocks: list[list[jax.Array]], x: jax.Array) -> jax.Array:
    positions = jnp.arange(x.shape[1])
    update: Any = None
    for first, *attention, out, second, gate, up, down in blocks:
        normed, x = (
            (lib.rms_norm(x, first), x) if update is None else lib.add_rms_norm(update, x, first)
        )
        query, key, value = ((normed @ w).reshape(*x.shape[:2], -1, _HEAD_DIM) for w in attention)
        query, key = lib.rope(query, positions), lib.rope(key, positions)
        attended = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation="cudnn"
        )
        normed, x = lib.add_rms_norm(attended.reshape(x.shape) @ out, x, second)
        update = lib.swiglu(normed @ gate, normed @ up) @ down
    return x + update


def _convolutions(lib: Any, blocks: list[list[jax.Array]], x: jax.Array) -> jax.Array:
    for scale, bias, kernel in blocks:
        activated = jax.nn.silu(lib.group_norm(x, scale, bias, num_groups=32))
        x += jax.lax.conv_general_dilated(
            activated, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
    return x


def _decoder_shapes() -> list[tuple[int, ...]]:
    attention = [(_FEATURES, each) for each in (_FEATURES, _KEY_FEATURES, _KEY_FEATURES, _FEATURES)]
    widen = (_FEATURES, _INTERMEDIATE)
    return [(_FEATURES,), *attention, (_FEATURES,), widen, widen, widen[::-1]]


NETWORKS: dict[str, tuple[Callable[..., jax.Array], Any, Any]] = {
    "Llama blocks": (_decoder, _decoder_shapes(), (*_TOKENS, _FEATURES)),
    "Convolutions": (_convolutions, [_IMAGES[-1:]] * 2 + [(3, 3, *_IMAGES[-1:] * 2)], _IMAGES),
}


def measure() -> dict[str, dict[str, dict[str, float]]]:
    """Races each network's forward and backward pass, with each library's layers."""
    return {name: race_on_device(contenders(name)) for name in NETWORKS}


def contenders(name: str) -> list[Contender]:
    """Returns the network with each library, having compared their gradients."""
    network, shapes, input_shape = NETWORKS[name]
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 1 + _BLOCKS * len(shapes)))
    x = workloads.normal(next(keys), input_shape, 1.0)
    blocks = [
        [workloads.normal(next(keys), shape, 0.02) + (len(shape) == 1) for shape in shapes]
        for _ in range(_BLOCKS)
    ]

    def loss(lib: Any, *arrays: Any) -> jax.Array:
        return jnp.square(network(lib, *arrays).astype(jnp.float32)).mean()

    libraries = {**layers.LIBRARIES, "default": fusedjax}

    def compile_one(key: str) -> Contender:
        return jax_contender(
            key, jax.grad(functools.partial(loss, libraries[key]), (0, 1)), blocks, x
        )

    # The first tunes XLA's matmuls, on a quiet card, and the rest reuse its choices.
    first, *rest = libraries
    found = [compile_one(first)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        found += pool.map(compile_one, rest)
    expected = found[0].run()[1]
    for each in found[1:]:
        require_close(f"{name}, {each.name}", each.run()[1], expected, _MOST_GAP)
    return found
