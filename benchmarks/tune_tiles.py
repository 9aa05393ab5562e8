"""Times the matmul's tiles on this card, and writes the fastest into the package's table."""

import argparse
import json
import math
from typing import Any

import jax
import jax.numpy as jnp

import fusedjax
from benchmarks.harness import workloads
from benchmarks.harness.measure import Contender, jax_contender, race
from fusedjax._runtime import hardware, tiles

CANDIDATES = [
    tiles.Tile(128, 256, 64, 8, 3),
    tiles.Tile(256, 128, 64, 8, 3),
    tiles.Tile(128, 128, 64, 8, 3),
    tiles.Tile(128, 128, 64, 4, 4),
    tiles.Tile(128, 128, 32, 8, 3),
    tiles.Tile(64, 128, 64, 4, 4),
]


def main() -> None:
    """Reads the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune_tiles", description=__doc__)
    parser.add_argument(
        "--shape",
        type=int,
        nargs=3,
        default=[4096, 2048, 151_936],
        metavar=("ROWS", "INNER", "COLUMNS"),
    )
    shape = parser.parse_args().shape
    gpu = hardware.find_gpu()
    if gpu is None or min(shape) < 1:
        parser.error("tuning needs an NVIDIA GPU, and sizes of at least 1")
    key = {"capability": gpu.capability, "bits": 16, "shape": shape}
    table, times = list(tiles.TABLE), race(_contenders(key))
    for name, figures in times.items():
        print(f"{name}: {figures['ms']:.3f} ms")
    best = min(CANDIDATES, key=lambda tile: times.get(str(tile), {"ms": math.inf})["ms"])
    tiles.PATH.write_text(as_json(with_entry(table, key | {"tile": list(best)})))
    print(f"Wrote {best} to {tiles.PATH}")


def with_entry(table: list[dict[str, Any]], entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the table with `entry` in place of its card's for that shape, and of any untuned."""

    def is_replaced(old: dict[str, Any]) -> bool:
        is_same_card = all(old[name] == entry[name] for name in ("capability", "bits"))
        return is_same_card and old["shape"] in (None, entry["shape"])

    entries = [*(each for each in table if not is_replaced(each)), entry]
    return sorted(entries, key=lambda each: (each["capability"], each["bits"], each["shape"] or []))


def as_json(table: list[dict[str, Any]]) -> str:
    """Returns one entry a line."""
    return "[\n" + ",\n".join(f" {json.dumps(each)}" for each in table) + "\n]\n"


def _contenders(key: dict[str, Any]) -> list[Contender]:
    """Returns the head's two passes with each tile that fits, since its epilogues take the most."""
    rows, inner, columns = key["shape"]
    arrays = workloads.make_inputs(workloads.Shape(inner, columns, rows), 1 / math.sqrt(inner))

    def loss(*arrays: jax.Array, implementation: Any = "triton") -> jax.Array:
        return fusedjax.linear_cross_entropy(
            *arrays, chunk_size=rows, implementation=implementation
        )

    expected, found = loss(*arrays, implementation="xla"), []
    for tile in CANDIDATES:
        tiles.TABLE[:] = [key | {"tile": tile}]
        jax.clear_caches()
        try:
            contender = jax_contender(str(tile), workloads.with_gradients(loss, 2), *arrays)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(f"{tile} cannot run: {str(error).splitlines()[0]}")
            continue
        if not jnp.allclose(contender.run()[0], expected, rtol=1e-4):
            raise SystemExit(f"{tile} gives another loss than XLA.")
        found.append(contender)
    if not found:
        raise SystemExit("No tile can run on this card.")
    return found


if __name__ == "__main__":
    main()
