"""The delta rule and its convolution give one device's results on a mesh."""

import functools

import jax
import numpy as np
import pytest

from fusedjax import Axes
from tests.models.meshes import moved
from tests.ops.delta_rule.problems import (
    DELTA_RULE,
    conv,
    conv_problem,
    delta_problem,
    delta_rule,
    ragged,
)
from tests.parallel.meshes import LAYOUTS, layout, needs_eight_devices, place, program, run
from tests.parity import Api, assert_close

LETTERS = dict.fromkeys((*DELTA_RULE, "x"), "bsh") | {
    "kernel": "..h",
    "bias": "h",
    "segment_ids": "bs",
}
SEQUENCE = {size: layout(Axes(sequence="x"), x=size) for size in (2, 4, 8)}


def compare(api, call, inputs, state_letters, way, where, is_packed=True):
    ids = np.concatenate([ragged(16), ragged(16)[:1, ::-1]])
    constants = {"segment_ids": ids} if is_packed else {}

    def on(api, axes, **arrays):
        return call(api, axes=axes, **arrays)

    problem = inputs, constants, LETTERS | {"state": state_letters}, ("bsh", state_letters)
    return run(functools.partial(on, api), *problem, way, where), run(
        functools.partial(on, api), *problem
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "way", "where", "heads"),
    [
        ("xla", "explicit", LAYOUTS["all"], (2, 4)),
        ("triton", "manual", LAYOUTS["all"], (2, 4)),
        ("xla", "auto", SEQUENCE[4], (3, 6)),  # Heads of zeros make up the number.
        ("xla", "auto", LAYOUTS["fsdp_and_vocab"], (2, 4)),  # The key heads do not divide.
    ],
)
def test_the_delta_rule(name_implementation, implementation, way, where, heads, monkeypatch):
    if where is LAYOUTS["fsdp_and_vocab"]:
        monkeypatch.setitem(LETTERS, "query", "bs")
        monkeypatch.setitem(LETTERS, "key", "bs")
    inputs = delta_problem((4, 16), heads, (4, 6))
    assert_close(
        *compare(name_implementation(implementation), delta_rule, inputs, "bh", way, where)
    )


@pytest.mark.wide
@pytest.mark.parametrize(
    ("implementation", "way", "where", "is_packed"),
    [
        ("triton", "explicit", LAYOUTS["all"], True),
        ("xla", "manual", LAYOUTS["all"], False),
        ("xla", "auto", SEQUENCE[8], True),  # A token sees past its neighbour's two.
        ("xla", "explicit", layout(Axes(sequence=("y", "x")), x=2, y=2), True),
    ],
)
def test_the_convolution(name_implementation, implementation, way, where, is_packed):
    api, inputs = name_implementation(implementation), conv_problem((4, 16), channels=6)
    assert_close(*compare(api, conv, inputs, "b.h", way, where, is_packed))


@needs_eight_devices
@pytest.mark.parametrize(
    ("call", "problem", "gathered"),
    [(conv, conv_problem, [(1, 6, 11)]), (delta_rule, delta_problem, [])],
)
def test_no_device_gets_all_of_a_split_row(call, problem, gathered):
    def output(axes, **arrays):
        return call(Api("xla"), axes=axes, **arrays)[0]

    inputs = place(problem((1, 16), has_state=False), "auto", SEQUENCE[2], LETTERS)
    function = jax.jit(program(output, "auto", SEQUENCE[2], LETTERS, "bsh"))
    compiled = function.lower(inputs).compile()
    assert moved(compiled, "all-gather") == gathered
    assert gathered or moved(compiled, "all-to-all")
