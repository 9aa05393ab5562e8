"""Sample decoding steps."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedjax.ops._case import CARDS, Case, HardSize, float32
from fusedjax.ops.decoding.api import choose_decoding, decoding_attention
from fusedjax.ops.decoding.pages import Extras, Options, Pool, Tables


def _case(name: str, rows: tuple[int, ...], heads: tuple[int, int, int], options: Options) -> Case:
    """`rows` has the prompts, the rows of each, and the pages of a prompt and of a slot."""
    (prompts, group, prompt_pages, own_pages), (query_heads, key_heads, head_dim) = rows, heads
    slots, rng = prompts * group, np.random.default_rng(0)
    pages = rng.permutation(prompts * prompt_pages + slots * own_pages).astype(np.int32)
    arrays: Any = (
        pages[: prompts * prompt_pages].reshape(prompts, -1),
        rng.integers(prompt_pages * options.page, size=prompts, dtype=np.int32),
        rng.permutation(slots).astype(np.int32).reshape(prompts, group),
        pages[prompts * prompt_pages :].reshape(slots, -1),
        rng.integers(own_pages * options.page, size=slots, dtype=np.int32),
    )

    def call(lib: Any, projected: Any, keys: Any, values: Any, tables: Any, **extras: Any) -> Any:
        choice = choose_decoding(lib.implementation, projected.dtype, head_dim)
        if "turns" in extras:
            extras["turns"] = jnp.sin(extras["turns"])
        pool = Pool(keys, values)
        return decoding_attention(choice, options, projected, pool, tables, Extras(**extras))

    stored = len(pages) * options.page, key_heads, head_dim
    width = ((1 + options.is_gated) * query_heads + 2 * key_heads) * head_dim
    inputs: dict[str, Any] = {"projected": (slots, width), "keys": stored, "values": stored}
    inputs["turns"] = float32(slots, 2, head_dim // (8 if options.is_gated else 2))
    if options.epsilon:
        inputs |= dict.fromkeys(("query_scale", "key_scale"), (head_dim,))
    if options.softcap:
        inputs["sinks"] = float32(query_heads)
    return Case(name, inputs, call, {"tables": Tables(*arrays)}, (), has_gradients=False)


def _options(head_dim: int, page: int = 64, *, is_plain: bool = False) -> Options:
    if is_plain:
        return Options(page, head_dim**-0.5, epsilon=1e-6)
    return Options(page, head_dim**-0.5, 3 * page // 2, 5.0, True, 1e-6, 1.0)


def _hard(rows: tuple[int, ...], heads: tuple[int, int, int]) -> list[Case]:
    return [_case("", rows, heads, _options(heads[2], is_plain=each)) for each in (True, False)]


CASES = [_case("decoding attention", (2, 2, 3, 2), (2, 1, 64), _options(64, 16))]
_PIPELINED = ("_decoding_parts_kernel",)
HARD_SIZES = [
    HardSize(CARDS[1:], "bfloat16", _hard((16, 8, 16, 8), (16, 8, 128)), pipelined=_PIPELINED),
    HardSize(CARDS[1:], "bfloat16", _hard((1, 1, 64, 64), (32, 8, 64))),
    HardSize(CARDS[1:], "bfloat16", _hard((2, 64, 4, 4), (28, 4, 256))),
    HardSize([89, 90], "float16", _hard((2, 3, 1, 1), (8, 1, 512))),
    HardSize([75, 90], "float32", _hard((2, 3, 5, 5), (9, 3, 72))),
    HardSize([75], "float32", _hard((2, 8, 5, 5), (8, 2, 256))),
]
