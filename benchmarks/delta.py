"""The gated delta rule beside XLA and FLA, and its convolution beside the card's bandwidth."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import fusedjax
from benchmarks import layers
from benchmarks.device_time import race_on_device
from benchmarks.layers import Case, Shape
from benchmarks.measure import GIB, UNTUNED, Contender, jax_contender, race
from benchmarks.pytorch import MOST_PEER_ERROR, require_close, scratch_bytes

RULE_SHAPE, CONV_SHAPE = (2, 8192, 32, 128), (4, 4096, 6144)
_CONV_WIDTH, _DOCUMENTS = 4, 8
# The kernels round to bfloat16 before each matmul, of which six are in a row.
_MOST_ERROR = 2e-2


def measure() -> dict[str, Any]:
    """Returns the rule's figures for whole and packed rows, and the convolution's."""
    rule = {
        name: race(rule_contenders(RULE_SHAPE, documents, has_fla=True))
        for name, documents in (("Whole rows", 1), ("Packed rows", _DOCUMENTS))
    }
    # SwiGLU is as near to the card's bandwidth as any kernel has come.
    yardstick = layers.CASES["swiglu"]
    shape = yardstick.sizes["large"]
    passes = layers.both_passes(yardstick, layers.LIBRARIES["triton"])
    swiglu = jax_contender("swiglu", passes, *layers.make_inputs(yardstick, shape))
    swiglu.figures["bytes"] = 2 * yardstick.passes * math.prod(shape)
    return {"rule": rule, "conv": race_on_device([*conv_contenders(CONV_SHAPE), swiglu])}


def rule_contenders(shape: Shape, documents: int, has_fla: bool) -> list[Contender]:
    """Each row is cut at random into that many documents."""
    batch, length = shape[:2]
    rng, is_start = np.random.default_rng(0), np.zeros((batch, length), bool)
    for row in is_start:
        row[[0, *rng.choice(np.arange(1, length), documents - 1, replace=False)]] = True
    segment_ids = jnp.asarray(is_start.cumsum(1), jnp.int32) if documents > 1 else None

    def call(implementation: Any, *arrays: Any) -> Any:
        if implementation == "FLA":
            return _through_fla(arrays, bounds)
        return fusedjax.gated_delta_rule(
            *arrays, segment_ids=segment_ids, implementation=implementation
        )[0]

    case = Case(call, lambda shape: 3 * [shape] + 2 * [shape[:-1]], math.nan, {})
    inputs, cotangents = layers.make_inputs(case._replace(call=lambda _, *arrays: arrays[2]), shape)
    inputs[3:] = -jax.nn.softplus(inputs[3]) / 16, jax.nn.sigmoid(inputs[4])
    found, judge = _ours(case, inputs, cotangents)
    if has_fla:
        edges = [*np.flatnonzero(is_start).tolist(), is_start.size]
        bounds = torch.tensor(edges, device="cuda") if documents > 1 else None
        run = layers.torch_passes(case, "FLA", inputs, cotangents, torch.bfloat16)
        run()  # This is not timed, since FLA keeps its tuning on disk.
        peer = Contender("FLA", run, {"gib": scratch_bytes(run) / GIB})
        found.append(judge(peer, MOST_PEER_ERROR))
    return found


def conv_contenders(shape: Shape) -> list[Contender]:
    """The convolution with SiLU, as Qwen3.5 has it."""

    def call(implementation: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return fusedjax.causal_conv1d(x, kernel, activation="silu", implementation=implementation)[
            0
        ]

    case = Case(call, lambda shape: [shape, (_CONV_WIDTH, 1, shape[-1])], 5, {})
    found, _ = _ours(case, *layers.make_inputs(case._replace(call=lambda _, x, kernel: x), shape))
    for each in found:
        each.figures["bytes"] = 2 * case.passes * math.prod(shape)
    return found


def _ours(
    case: Case, inputs: list[jax.Array], cotangents: list[jax.Array]
) -> tuple[list[Contender], Callable[[Contender, float], Contender]]:
    """Returns both implementations, and what adds a contender's distance from float32.

    The reference is XLA's, since the token-by-token form would keep a state for every token.
    """
    passes = functools.partial(layers.both_passes, case)
    with jax.default_matmul_precision("highest"):
        wide = jax.tree.map(lambda each: each.astype(jnp.float32), (inputs, cotangents))
        # XLA would spend minutes tuning these exact matmuls.
        expected = jax.jit(passes("xla"), compiler_options=UNTUNED)(*wide)

    def judge(contender: Contender, limit: float) -> Contender:
        pairs = zip(contender.run(), expected, strict=True)
        contender.figures["error"] = max(
            require_close(contender.name, *pair, limit) for pair in pairs
        )
        return contender

    found = (jax_contender(name, passes(name), inputs, cotangents) for name in ("triton", "xla"))
    return [judge(each, _MOST_ERROR) for each in found], judge


def _through_fla(arrays: tuple[torch.Tensor, ...], bounds: torch.Tensor | None) -> torch.Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # It takes packed documents as one long row.
    given = arrays if bounds is None else [each.flatten(0, 1)[None] for each in arrays]
    output, _ = chunk_gated_delta_rule(*given, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)
    return output.reshape(arrays[2].shape)
