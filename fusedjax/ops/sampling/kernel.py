"""An epilogue of the matmul that draws from each tile of logits while it is in registers."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from fusedjax._runtime.hardware import Gpu
from fusedjax.ops._kernel_tile import LOG2_E, floats
from fusedjax.ops.lm_head.projection import Projection
from fusedjax.ops.log_probs.kernel_tile import BANNED, as_inputs, to_logits
from fusedjax.ops.matmul.kernel import load_matrices, matmul
from fusedjax.ops.matmul.tiling import Tiling
from fusedjax.ops.sampling import kernel_tile as tile
from fusedjax.ops.sampling.settings import Settings
from fusedjax.ops.sampling.xla import Summary


@triton.jit
def _summarize_tile(
    product: tl.tensor,
    first_row: tl.tensor,
    column_tile: tl.tensor,
    arguments: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    head, given, outputs = arguments
    bias_ptr, gain_ptr, cap_ptr, bounds_ptr = head
    allowed_ptr, seeds_ptr, numbers_ptr = given
    peak_ptr, total_ptr, lead_ptr, token_ptr, logit_ptr, logits_ptr = outputs
    rows = first_row + tl.arange(0, TILING.block_rows)
    columns = column_tile * TILING.block_columns + tl.arange(0, TILING.block_columns)
    has_row, is_token = rows < TILING.rows, columns < tl.load(bounds_ptr + 1)
    ids = tl.load(bounds_ptr) + columns
    if bias_ptr is not None:
        product += tl.load(bias_ptr + columns, mask=is_token, other=0.0)[None, :]
    logits = tl.where(is_token[None, :], to_logits(product, gain_ptr, cap_ptr), BANNED)

    places = rows * TILING.column_tiles + column_tile
    peak = tl.max(logits, 1)
    gaps = logits - tl.where(peak == BANNED, 0.0, peak)[:, None]
    total = tl.sum(tl.exp2(gaps * (tl.load(numbers_ptr + tile.SHARPNESS) * LOG2_E)), 1)
    tl.store(peak_ptr + places, peak, mask=has_row)
    tl.store(total_ptr + places, total, mask=has_row)

    if allowed_ptr is not None:
        is_allowed = tl.load(allowed_ptr + ids, mask=is_token, other=0) != 0
        logits = tl.where(is_allowed[None, :], logits, BANNED)
    if logits_ptr is not None:
        pointers = logits_ptr + rows.to(tl.int64)[:, None] * TILING.columns + columns[None, :]
        tl.store(pointers, logits, mask=has_row[:, None] & (columns < TILING.columns)[None, :])
    else:
        first = tl.load(seeds_ptr + 2 * rows, mask=has_row, other=0)[:, None]
        second = tl.load(seeds_ptr + 2 * rows + 1, mask=has_row, other=0)[:, None]
        leads = tile.noisy(logits, ids[None, :], (first, second), numbers_ptr)
        lead = tl.max(leads, 1)
        token = tl.min(tl.where(leads == lead[:, None], ids[None, :], tile.NO_TOKEN), 1)
        logit = tl.max(tl.where(ids[None, :] == token[:, None], logits, BANNED), 1)
        tl.store(lead_ptr + places, lead, mask=has_row)
        tl.store(token_ptr + places, token, mask=has_row)
        tl.store(logit_ptr + places, logit, mask=has_row)


@triton.jit
def _head_draw_kernel(
    rows: tl.tensor,
    weight: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    cap_ptr: tl.tensor,
    bounds_ptr: tl.tensor,  # The id of the first column, and how many columns are tokens
    allowed_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    numbers_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    total_ptr: tl.tensor,
    lead_ptr: tl.tensor,
    token_ptr: tl.tensor,
    logit_ptr: tl.tensor,
    logits_ptr: tl.tensor,  # For a filter, in place of the three before it
    TILING: tl.constexpr,
) -> None:
    matmul(
        load_matrices,
        (rows, weight),
        _summarize_tile,
        (
            (bias_ptr, gain_ptr, cap_ptr, bounds_ptr),
            (allowed_ptr, seeds_ptr, numbers_ptr),
            (peak_ptr, total_ptr, lead_ptr, token_ptr, logit_ptr, logits_ptr),
        ),
        TILING.tiles,
        TILING,
    )


def summarize(
    gpu: Gpu, rows: jax.Array, projection: Projection, seeds: jax.Array, settings: Settings
) -> tuple[Summary, jax.Array]:
    """Returns a summary of one part. If a filter needs the logits, it draws nothing itself."""
    tiling, vocab = _tiling(gpu, rows, projection), projection.vocab
    limit = vocab.limit()
    bounds = jnp.array([vocab.start(), vocab.width if limit is None else limit], jnp.int32)
    plane = floats(len(rows), tiling.column_tiles)
    assert plane is not None
    drawn = {"lead_ptr": plane, "token_ptr": plane.update(dtype=jnp.int32), "logit_ptr": plane}
    results = tiling.launch(_head_draw_kernel, gpu, "rows", "weight")(
        {"rows": rows, "weight": projection.weight, "bias_ptr": projection.bias}
        | as_inputs(projection.transform)
        | {"bounds_ptr": bounds, "allowed_ptr": settings.is_allowed, "seeds_ptr": seeds}
        | {"numbers_ptr": tile.stacked_numbers(settings)},
        {"peak_ptr": plane, "total_ptr": plane}
        | (dict.fromkeys(drawn) if settings.needs_logits else drawn)
        | {"logits_ptr": floats(len(rows), vocab.width, if_wanted=settings.needs_logits)},
    )
    unread = results["peak_ptr"]
    summary = Summary._make(results.get(f"{name}_ptr", unread) for name in Summary._fields)
    return summary.joined(settings.numbers().sharpness), results.get("logits_ptr", unread)


def _tiling(gpu: Gpu, rows: jax.Array, projection: Projection) -> Tiling:
    is_transposed, columns = projection.vocab_axis == 0, projection.columns
    tiling = Tiling.of(gpu, rows.dtype, (*rows.shape, columns), is_transposed=is_transposed)  # type: ignore[arg-type]
    # Aligning the columns would copy the weights at every step.
    if not is_transposed and columns % 8:
        tiling = dataclasses.replace(tiling, has_descriptors=False)
    if gpu.interpreted or rows.dtype == jnp.float32 or gpu.capability < 80:
        return tiling
    # The weights' bytes bound the time, so the loads run far ahead while a tile's noise is made.
    height = min(128, max(16, triton.next_power_of_2(len(rows))))
    return dataclasses.replace(
        tiling,
        block_rows=height,
        block_columns=128,
        num_warps=max(4, height // 8),
        num_stages=5 if tiling.is_persistent else tiling.num_stages,
    )
