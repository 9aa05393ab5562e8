"""The gated delta rule beside XLA and FLA, and its convolution beside the card's bandwidth."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import fusedjax
from benchmarks.harness.device_time import race_on_device
from benchmarks.harness.implementations import both_implementations
from benchmarks.harness.measure import GIB, Contender, jax_contender, race
from benchmarks.harness.pytorch import MOST_PEER_ERROR, scratch_bytes
from benchmarks.jobs.problems import DOCUMENTS, random_starts
from benchmarks.ops import layers
from benchmarks.ops.layers import Case, Shape

RULE_SHAPE, CONV_SHAPE = (2, 8192, 32, 128), (4, 4096, 6144)
_CONV_WIDTH = 4


def measure() -> dict[str, Any]:
    """Returns the rule's figures for whole and packed rows, and the convolution's."""
    rule = {
        name: _wall_and_kernel_times(rule_contenders(RULE_SHAPE, documents, has_fla=True))
        for name, documents in (("Whole rows", 1), ("Packed rows", DOCUMENTS))
    }
    # SwiGLU is as near to the card's bandwidth as any kernel has come.
    yardstick = layers.CASES["swiglu"]
    shape = yardstick.sizes["large"]
    passes = layers.both_passes(yardstick, layers.LIBRARIES["triton"])
    swiglu = jax_contender("swiglu", passes, *layers.make_inputs(yardstick, shape))
    swiglu.figures["bytes"] = 2 * yardstick.passes * math.prod(shape)
    return {"rule": rule, "conv": race_on_device([*conv_contenders(CONV_SHAPE), swiglu])}


def _wall_and_kernel_times(contenders: list[Contender]) -> dict[str, dict[str, float]]:
    """FLA spends longer on the host than we do, so wall time alone would flatter our kernels."""
    timed, on_device = race(contenders), race_on_device(contenders)
    return {name: each | {"kernel_ms": on_device[name]["ms"]} for name, each in timed.items()}


def rule_contenders(shape: Shape, documents: int, has_fla: bool) -> list[Contender]:
    """Each row is cut at random into that many documents."""
    is_start = random_starts(shape[0], shape[1], documents)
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
    found, judge = both_implementations(case, inputs, cotangents)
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
    found, _ = both_implementations(
        case, *layers.make_inputs(case._replace(call=lambda _, x, kernel: x), shape)
    )
    for each in found:
        each.figures["bytes"] = 2 * case.passes * math.prod(shape)
    return found


def _through_fla(arrays: tuple[torch.Tensor, ...], bounds: torch.Tensor | None) -> torch.Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # It takes packed documents as one long row.
    given = arrays if bounds is None else [each.flatten(0, 1)[None] for each in arrays]
    output, _ = chunk_gated_delta_rule(*given, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)
    return output.reshape(arrays[2].shape)
