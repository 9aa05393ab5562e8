"""A decoding step's attention: our kernels, or XLA."""

import functools
from typing import Any

import jax
from jax.typing import DTypeLike

from fusedjax._base import varying
from fusedjax._runtime.hardware import Gpu
from fusedjax._runtime.implementation import Choice, Implementation, Objection, choose
from fusedjax.ops.decoding import xla
from fusedjax.ops.decoding.pages import Extras, Options, Pool, Tables

_WIDEST_HEAD = 512


def choose_decoding(
    implementation: Implementation, dtype: DTypeLike, head_dim: int, *objections: Objection
) -> Choice:
    if head_dim > _WIDEST_HEAD:
        reason = f"the kernels fit a `head_dim` of at most {_WIDEST_HEAD}"
        objections += (Objection(reason, ValueError, head_dim),)
    # Memory bounds the step, so it gains from the kernels even without tensor cores.
    return choose(implementation, dtype, *objections, matmul=False)


@functools.partial(jax.jit, static_argnums=(0, 1))  # One trace for all layers.
def decoding_attention(
    choice: Choice,
    options: Options,
    projected: jax.Array,
    pool: Pool,
    tables: Tables,
    extras: Extras,
) -> tuple[jax.Array, Pool]:
    """Attends from each slot's new token to itself and its row, and stores its key and value.

    Args:
        choice: From `choose_decoding`.
        options: The static options.
        projected: Each slot's query heads, key heads and value heads, `[slots, features]`.
        pool: The layer's pages. What no table reaches is never read, and may hold anything.
        tables: Each running slot must be a member of one entry, and have a page for its new token.
        extras: The norms, the rotation and the sinks.

    Returns:
        The output, `[slots, heads * head_dim]`, which is 0 for an idle slot, and the new pool.
    """

    def run(gpu: Gpu | None, *arrays: Any) -> tuple[jax.Array, Pool]:
        if gpu is None:
            return xla.step(options, *arrays)
        from fusedjax.ops.decoding import kernel_launches

        return kernel_launches.step(gpu, options, *arrays)

    return choice.run(run, *varying.alike((projected, pool, tables, extras)))
