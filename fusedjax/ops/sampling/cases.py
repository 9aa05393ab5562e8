"""Sample calls of `linear_sample`. They are greedy, so that the reference draws the same."""

from typing import Any

import numpy as np

from fusedjax.ops._case import CARDS, Case, HardSize


def _case(name: str, rows: int, features: int, vocab: int, is_tied: bool, **options: Any) -> Case:
    def call(lib: Any, hidden: Any, weights: Any, **history: Any) -> Any:
        head = lib.Head.tied(weights, weights[:, 0], softcap=30.0) if is_tied else weights
        return lib.linear_sample(hidden, head, None, temperature=0, **options, **history)

    weights = (vocab, features) if is_tied else (features, vocab)
    history = np.random.default_rng(0).integers(-vocab // 8, vocab, (rows, 200))
    constants = {"previous_tokens": history} if "repetition_penalty" in options else {}
    inputs = {"hidden": (rows, features), "weights": weights}
    return Case(name, inputs, call, constants, ("float32", "bfloat16"), has_gradients=False)


def _both(rows: int, features: int, vocab: int) -> list[Case]:
    filters = {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5}
    return [
        _case("linear_sample", rows, features, vocab, False, suppress_tokens=range(0, 600, 3)),
        _case("linear_sample, filtered", rows, features, vocab, True, **filters),
    ]


CASES = _both(5, 24, 600)
HARD_SIZES = [
    HardSize(CARDS, "bfloat16", _both(128, 2048, 151_936)),
    HardSize([80, 90], "bfloat16", _both(1, 4096, 128_256)),
    HardSize([75, 90], "float32", _both(40, 576, 50_257)),
    HardSize([90], "float16", _both(1000, 1001, 50_259)),
]
