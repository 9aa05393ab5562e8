"""The tiled matmul with a caller's own loader and epilogue, and the table of its tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl

from benchmarks import tune_tiles
from fusedjax._runtime import hardware, tiles
from fusedjax._runtime.hardware import Gpu
from fusedjax.ops.matmul.kernel import load_matrices, matmul, store
from fusedjax.ops.matmul.tiling import Tiling
from tests.parity import assert_close


@triton.jit
def _load_absolute(operands, first_row, first_column, first_inner, TILING: tl.constexpr):
    left, right = load_matrices(operands, first_row, first_column, first_inner, TILING)
    return tl.abs(left), right


@triton.jit
def _store_positive(product, first_row, column_tile, arguments, TILING: tl.constexpr):
    first_column = column_tile * TILING.block_columns
    store(arguments[0], tl.maximum(product, 0.0), first_row, first_column, TILING)


@triton.jit
def _toy_kernel(left, right, output, TILING: tl.constexpr):
    matmul(_load_absolute, (left, right), _store_positive, (output,), TILING.tiles, TILING)


@pytest.mark.parametrize(("inner", "is_transposed"), [(72, False), (45, True)])
def test_a_callers_loader_and_epilogue(inner, is_transposed):
    gpu = hardware.INTERPRETER if hardware.interpreter_requested() else hardware.find_gpu()
    rng = np.random.default_rng(0)
    left, right = (rng.standard_normal(each, np.float32) for each in ((70, inner), (inner, 304)))
    tiling = Tiling.of(gpu, jnp.float32, (70, inner, 304), is_transposed=is_transposed)
    results = tiling.launch(_toy_kernel, gpu, "left", "right", "output")(
        {"left": jnp.asarray(left), "right": jnp.asarray(right.T if is_transposed else right)},
        {"output": jax.ShapeDtypeStruct((70, 304), jnp.float32)},
    )
    assert_close(results["output"], np.maximum(np.abs(np.float64(left)) @ right, 0))


def test_a_tuned_entry_serves_the_shapes_nearest_to_it(monkeypatch):
    hopper, ampere, narrow = Gpu(90, 132), Gpu(80, 108), [64, 128, 64, 4, 4]
    usual = tiles.tile_for(hopper, jnp.bfloat16, (8192, 4096, 128_256))
    table = tiles.TABLE
    for capability in (80, 90):
        entry = {"capability": capability, "bits": 16, "shape": [8, 2048, 4096], "tile": narrow}
        table = tune_tiles.with_entry(table, entry)
    assert len(table) == len(tiles.TABLE) + 1  # Ampere's untuned entry is replaced.
    monkeypatch.setattr(tiles, "TABLE", table)
    assert list(tiles.tile_for(hopper, jnp.bfloat16, (16, 1024, 8192))) == narrow
    assert tiles.tile_for(hopper, jnp.bfloat16, (8192, 4096, 128_256)) == usual
    assert list(tiles.tile_for(ampere, jnp.float16, (8192, 4096, 128_256))) == narrow
    assert list(tiles.tile_for(hopper, jnp.float32, (8, 2048, 4096))) != narrow


def test_the_table_is_as_the_command_writes_it():
    assert tune_tiles.as_json(tiles.TABLE) == tiles.PATH.read_text()
