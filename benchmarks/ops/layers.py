"""Each layer beside XLA and Liger, by kernel time. A wrong result stops the run."""

import concurrent.futures
import functools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

import fusedjax
import torch_ref
from benchmarks.harness import workloads
from benchmarks.harness.device_time import race_on_device
from benchmarks.harness.measure import Contender, jax_contender
from benchmarks.harness.pytorch import MOST_ERROR, MOST_PEER_ERROR, require_close
from benchmarks.ops import liger_layers, stock_layers

Shape = tuple[int, ...]
_OPS = [name for name in vars(stock_layers) if callable(getattr(fusedjax, name, None))]
_GROUPS = 32
_QUERIES_A_KEY = 4


class Case(NamedTuple):
    """A layer to time.

    Attributes:
        call: Takes a library and the inputs.
        inputs: Gives their shapes, from one of `sizes`.
        passes: How many arrays like the first input the two passes must read and write.
    """

    call: Callable[..., Any]
    inputs: Callable[[Shape], Sequence[Shape]]
    passes: float
    sizes: Mapping[str, Shape]
    has_liger: bool = True


def _plain(
    name: str, wholes: int, parameters: int, passes: int, sizes: Mapping[str, Shape]
) -> Case:
    return Case(
        lambda lib, *arrays: getattr(lib, name)(*arrays),
        lambda shape: [shape] * wholes + [shape[-1:]] * parameters,
        passes,
        sizes,
        has_liger=hasattr(liger_layers, name),
    )


def _rope(lib: Any, query: Any, key: Any) -> Any:
    if lib is liger_layers:
        return lib.rope_of_both(query, key)
    length = query.shape[1]
    positions = (
        torch.arange(length, device=query.device) if lib is torch_ref else jnp.arange(length)
    )
    return lib.rope(query, positions), lib.rope(key, positions)


def _group_norm(axis: int, sizes: Mapping[str, Shape]) -> Case:
    return Case(
        lambda lib, *arrays: lib.group_norm(*arrays, num_groups=_GROUPS, channel_axis=axis),
        lambda shape: [shape, (shape[axis],), (shape[axis],)],
        5,
        sizes,
        has_liger=axis == 1,
    )


_WIDE = {"large": (16_384, 14_336), "small": (512, 1536), "odd": (4099, 5003)}
_ROWS = {"large": (16_384, 4096), "small": (512, 576), "odd": (4099, 2561)}
_HEADS = {"large": (8, 2048, 32, 128), "small": (1, 512, 12, 64), "odd": (3, 1367, 28, 80)}
_IMAGES = {"large": (32, 4096, 512), "small": (8, 256, 64), "odd": (5, 3249, 96)}
CASES = {
    "geglu": _plain("geglu", 2, 0, 8, _WIDE),
    "swiglu": _plain("swiglu", 2, 0, 8, _WIDE),
    "rms_norm": _plain("rms_norm", 1, 1, 5, _ROWS),
    "add_rms_norm": _plain("add_rms_norm", 2, 1, 8, _ROWS),
    "gated_rms_norm": _plain("gated_rms_norm", 2, 1, 8, _ROWS),
    "layer_norm": _plain("layer_norm", 1, 2, 5, _ROWS),
    "rope": Case(
        _rope,
        lambda shape: [shape, (*shape[:2], shape[2] // _QUERIES_A_KEY, shape[3])],
        4 * (1 + 1 / _QUERIES_A_KEY),
        _HEADS,
    ),
    "group_norm, channels last": _group_norm(-1, _IMAGES),
    "group_norm, channels first": _group_norm(
        1, {size: (batch, channels, length) for size, (batch, length, channels) in _IMAGES.items()}
    ),
}


def library(make: Callable[[str], Any]) -> Any:
    """Returns a namespace with `make(name)` for each op."""
    return types.SimpleNamespace(**{name: make(name) for name in _OPS})


def _named(implementation: str) -> Any:
    return library(
        lambda name: functools.partial(getattr(fusedjax, name), implementation=implementation)
    )


def _checkpointed(name: str) -> Any:
    function = getattr(stock_layers, name)
    return lambda *arrays, **options: jax.checkpoint(functools.partial(function, **options))(
        *arrays
    )


LIBRARIES = {
    "triton": _named("triton"),
    "xla": _named("xla"),
    "stock": stock_layers,
    "stock, checkpointed": library(_checkpointed),
}


def measure() -> list[dict[str, Any]]:
    """Races each layer at each of its sizes."""
    results = []
    for name, case in CASES.items():
        for size, shape in case.sizes.items():
            timed = race_on_device(contenders(case, shape))
            results.append({"name": name, "size": size, **describe(case, shape), "timed": timed})
            print(
                name, size, {key: round(each["ms"], 4) for key, each in timed.items()}, flush=True
            )
    return results


def describe(case: Case, shape: Shape) -> dict[str, Any]:
    """Returns the bytes that the layer must move, and which implementation is its default."""
    inputs = [jax.ShapeDtypeStruct(each, jnp.bfloat16) for each in case.inputs(shape)]
    program = str(jax.make_jaxpr(functools.partial(case.call, fusedjax))(*inputs))
    default = "triton" if "triton_kernel_call" in program else "xla"
    return {"shape": shape, "bytes": 2 * case.passes * math.prod(shape), "default": default}


def contenders(case: Case, shape: Shape) -> list[Contender]:
    """Returns every library's forward and backward pass, each checked against float32."""
    inputs, cotangents = make_inputs(case, shape)
    expected = torch_passes(case, torch_ref, inputs, cotangents, torch.float32)()

    def compile_one(name: str) -> Contender:
        return jax_contender(name, both_passes(case, LIBRARIES[name]), inputs, cotangents)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        found = list(pool.map(compile_one, LIBRARIES))
    if case.has_liger:
        run = torch_passes(case, liger_layers, inputs, cotangents, torch.bfloat16)
        found.append(Contender("Liger", run, {}))
    for each in found:
        limit = MOST_ERROR if each.name in ("triton", "xla") else MOST_PEER_ERROR
        pairs = zip(each.run(), expected, strict=True)
        each.figures["error"] = max(require_close(each.name, *pair, limit) for pair in pairs)
    torch.cuda.empty_cache()
    return found


def make_inputs(case: Case, shape: Shape) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns normal bfloat16 inputs and cotangents."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 6))
    inputs = [workloads.normal(next(keys), each, 1.0) for each in case.inputs(shape)]
    outputs = jax.tree.leaves(jax.eval_shape(functools.partial(case.call, stock_layers), *inputs))
    return inputs, [workloads.normal(next(keys), each.shape, 1.0) for each in outputs]


def both_passes(case: Case, lib: Any) -> Callable[..., list[jax.Array]]:
    """Returns a function of the inputs and cotangents that gives the outputs and gradients."""

    def run(inputs: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        outputs, pull_back = jax.vjp(lambda *each: jax.tree.leaves(case.call(lib, *each)), *inputs)
        # Without it, XLA would fuse the two passes as no real model allows.
        outputs, pull_back, cotangents = jax.lax.optimization_barrier(
            (outputs, pull_back, cotangents)
        )
        return [*outputs, *_distinct(case, pull_back(cotangents))]

    return run


def _distinct(case: Case, gradients: Sequence[Any]) -> Sequence[Any]:
    """A sum's two terms share a gradient, and returning it twice would time a copy."""
    return gradients[1:] if case is CASES["add_rms_norm"] else gradients


def torch_passes(
    case: Case, lib: Any, inputs: list[jax.Array], cotangents: list[jax.Array], dtype: torch.dtype
) -> Callable[[], list[torch.Tensor]]:
    """As `both_passes`, in PyTorch and on copies of these arrays."""
    leaves, given = (
        [torch.from_dlpack(each).to(dtype, copy=True) for each in arrays]
        for arrays in (inputs, cotangents)
    )

    def run() -> list[torch.Tensor]:
        outputs = jax.tree.leaves(case.call(lib, *(each.requires_grad_() for each in leaves)))
        gradients = torch.autograd.grad(outputs, leaves, given)
        if leaves[0].is_cuda:
            torch.cuda.synchronize()
        return [each.detach() for each in (*outputs, *_distinct(case, gradients))]

    return run
