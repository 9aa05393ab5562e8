"""Finds every `cases.py` of the package, so that no list has to name the ops."""

import importlib
import pathlib

from fusedjax.ops._case import Case, HardSize

_PACKAGE = pathlib.Path(__file__).parent.parent
_MODULES = {
    path.parent.name: importlib.import_module(
        ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)
    )
    for path in sorted(_PACKAGE.rglob("cases.py"))
}

CASES: dict[str, Case] = {case.name: case for each in _MODULES.values() for case in each.CASES}
# By the name of the folder
HARD_SIZES: dict[str, list[HardSize]] = {name: each.HARD_SIZES for name, each in _MODULES.items()}

if len(CASES) != sum(len(each.CASES) for each in _MODULES.values()):
    _NAMES = [case.name for each in _MODULES.values() for case in each.CASES]
    raise ValueError(f'Each case needs its own name. Received {_NAMES}. Use "op, variant".')
