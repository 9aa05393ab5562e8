"""Reads what crosses devices out of a compiled program."""

import math
import re
from typing import NamedTuple

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (.*?) ({_KINDS})(?:-start)?\(")
_ARRAY = re.compile(r"([a-z]+\d*)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)


class Sent(NamedTuple):
    """One result of a collective. XLA may combine several into one instruction."""

    kind: str
    dtype: str
    shape: tuple
    is_in_loop: bool

    @property
    def size(self):
        return math.prod(self.shape)


def collectives(compiled):
    bodies = dict(_COMPUTATION.findall(text := compiled.as_text()))
    in_loop, found = set(), re.findall(r"body=(%[\w.-]+)", text)
    while found:
        if (name := found.pop()) in bodies and name not in in_loop:
            in_loop.add(name)
            found += re.findall(r"%[\w.-]+", bodies[name])
    return [
        Sent(kind, dtype, tuple(int(size) for size in shape.split(",") if size), name in in_loop)
        for name, body in bodies.items()
        for results, kind in _COLLECTIVE.findall(body)
        for dtype, shape in _ARRAY.findall(results)
    ]
