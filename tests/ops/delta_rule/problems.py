"""Inputs for the delta rule and its convolution, and a call of each that any library can make."""

import numpy as np

DELTA_RULE = ("query", "key", "value", "log_decay", "beta")


def segments(*rows):
    """Turns rows of `(id, length)` pairs into `segment_ids`."""
    return np.stack([np.repeat(*np.array(row, np.int32).T) for row in rows])


def ragged(length):
    """Padding on both sides and within, an id that returns, one token alone, and an empty row."""
    part = max(length // 9, 1)
    first = [(0, part), (1, 4 * part), (0, 1), (1, 1), (2, 1)]
    second = [(3, 2), (0, part), (4, length - 3 - part), (5, 1)]
    rest = length - sum(size for _, size in first)
    return segments([*first, (1, rest - rest // 2), (0, rest // 2)], second, [(0, length)])


def delta_problem(tokens, heads=(1, 2), dims=(12, 20), dtype=np.float32, has_state=True, seed=0):
    rng = np.random.default_rng(seed)
    keys, values = (*tokens, heads[0], dims[0]), (*tokens, heads[1], dims[1])
    inputs = {
        "query": rng.standard_normal(keys).astype(dtype),
        "key": (rng.standard_normal(keys) / dims[0] ** 0.5).astype(dtype),
        "value": rng.standard_normal(values).astype(dtype),
        # Weak, so that a chunk's state still matters in the next.
        "log_decay": -rng.exponential(0.03, values[:-1]).astype(np.float32),
        "beta": rng.uniform(0, 1, values[:-1]).astype(dtype),
    }
    if has_state:
        inputs["state"] = rng.standard_normal((*tokens[:-1], heads[1], *dims), np.float32)
    return inputs


def conv_problem(tokens, channels=11, width=4, dtype=np.float32, has_state=True, seed=0):
    rng = np.random.default_rng(seed)
    inputs = {
        "x": rng.standard_normal((*tokens, channels)).astype(dtype),
        "kernel": rng.standard_normal((width, 1, channels), np.float32),
        "bias": rng.standard_normal(channels, np.float32),
    }
    if has_state:
        inputs["state"] = rng.standard_normal((*tokens[:-1], width - 1, channels)).astype(dtype)
    return inputs


def delta_rule(lib, query, key, value, log_decay, beta, **options):
    return lib.gated_delta_rule(query, key, value, log_decay, beta, **options)


def conv(lib, x, kernel, bias=None, activation="silu", **options):
    return lib.causal_conv1d(x, kernel, bias, activation=activation, **options)


OPS = {"delta_rule": (delta_rule, delta_problem), "conv": (conv, conv_problem)}
PER_TOKEN = (*DELTA_RULE, "x", "segment_ids")
