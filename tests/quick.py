"""The option `--quick`, which leaves out `slow` tests and most cases of `wide` ones."""

import collections
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a sample of the costly tests")


@pytest.hookimpl(trylast=True)  # After `-k`, so that a test that was asked for keeps a case.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for of_one_test in cases.values():
        wide = of_one_test[0].get_closest_marker("wide")
        kept.update(varied(of_one_test, *wide.args) if wide else of_one_test)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def varied(cases, count=1):
    """Returns cases whose ids have as few parts in common as can be, the same ones in each run."""
    rest = sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))
    chosen, seen = [], set()
    while rest and len(chosen) < count:
        chosen.append(min(rest, key=lambda case: len(seen & parts(case))))
        rest.remove(chosen[-1])
        seen |= parts(chosen[-1])
    return chosen


def parts(case):
    return set(enumerate(case.callspec.id.split("-")))
