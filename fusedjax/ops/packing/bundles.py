"""Decides which sequences go in which row.

At each fork, from the deepest up, the branches are packed into as few bundles as fit a row, and
each bundle holds the trunk once. The bundles of the root, whose trunk is empty, are the rows.
"""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedjax._base.trees import most_cuts
from fusedjax.ops.packing.sequences import Leaf

# When forks run out before tokens do, prefixes shorter than this are repeated instead.
_SHORT_PREFIX = 64
# A trunk that the whole batch shares is repeated to balance the rows, if that adds at most this.
_MOST_FOR_BALANCE = 0.05


class Bundle(NamedTuple):
    """A leaf, or bundles that share their first `depth` tokens.

    Attributes:
        size: The tokens that it takes, with its trunk.
        cuts: Its forks and branches. See `most_cuts`.
    """

    size: int
    cuts: int
    leaf: Leaf | None
    depth: int = 0
    parts: Sequence["Bundle"] = ()

    def depth_first(self) -> Iterator[Leaf]:
        """Yields the leaves, each with what it shares with the one before it in this order."""
        waiting = [(self, 0)]
        while waiting:
            bundle, shared = waiting.pop()
            if bundle.leaf is not None:
                yield bundle.leaf._replace(shared=shared)
            else:
                waiting += [(each, bundle.depth) for each in bundle.parts[:0:-1]]
                waiting.append((bundle.parts[0], shared))


def fill_rows(leaves: list[Leaf], length: int, rows: int | None) -> list[Bundle]:
    """Returns the best split found that takes at most `rows` rows, or else the shortest."""
    enough = -(-_distinct(leaves) // length) if rows is None else rows
    found = []
    for attempt in _attempts(leaves, length, rows):
        if len(attempt) <= enough:
            return attempt
        found.append(attempt)
    return min(found, key=len)


def least_length(leaves: list[Leaf], too_short: int, rows: int) -> int:
    """Returns a length in which the leaves fit `rows` rows, within about a tenth of the least."""

    def fits(length: int) -> bool:
        return len(fill_rows(leaves, length, rows)) <= rows

    longer = max(2 * too_short, -(-_distinct(leaves) // rows))
    while not fits(longer):
        too_short, longer = longer, 2 * longer
    lengths = range(longer, too_short, -max(longer // 16, 1))[::-1]
    return lengths[bisect.bisect_left(lengths, True, key=fits)]


def _distinct(leaves: list[Leaf]) -> int:
    return sum(leaf.size - leaf.shared for leaf in leaves)


def _attempts(leaves: list[Leaf], length: int, rows: int | None) -> Iterator[list[Bundle]]:
    """Each repeats more tokens than the last."""
    without_short = [
        leaf._replace(shared=0) if leaf.shared < _SHORT_PREFIX else leaf for leaf in leaves
    ]
    for each in (leaves, without_short) if without_short != leaves else (leaves,):
        yield _from_the_deepest_fork(each, length, rows)
        yield [
            row for part in _in_order(each, length) for row in _from_the_deepest_fork(part, length)
        ]
    yield [*_with_one_fork(leaves, length)]


def _from_the_deepest_fork(
    leaves: list[Leaf], length: int, rows: int | None = None
) -> list[Bundle]:
    forks: list[tuple[int, list[Bundle]]] = [(0, [])]
    trunk = min((leaf.shared for leaf in leaves[1:]), default=0)
    is_trunk_short = trunk * (rows or 0) <= _MOST_FOR_BALANCE * _distinct(leaves)
    for leaf, depth in zip(leaves, [*(each.shared for each in leaves[1:]), 0], strict=False):
        bundles = [Bundle(leaf.size, 0, leaf)]
        while forks[-1][0] > depth:
            deeper, siblings = forks.pop()
            spread = rows if deeper == trunk and is_trunk_short else None
            combined, bundles = _combine(siblings + bundles, deeper, length, spread), []
            for each in combined:  # One with no cuts to spare can join nothing until the root.
                (forks[0][1] if each.cuts + 2 > most_cuts(length) else bundles).append(each)
        if forks[-1][0] < depth:
            forks.append((depth, []))
        forks[-1][1].extend(bundles)
    return _combine(forks[0][1], 0, length, rows)


def _in_order(leaves: list[Leaf], length: int) -> Iterator[list[Leaf]]:
    """Fills one row after another. A tree that meets a row's end goes on in the next."""
    row: list[Leaf] = []
    size = cuts = 0
    for leaf in leaves:
        size, cuts = size + leaf.size - leaf.shared, cuts + 2 * (leaf.shared > 0)
        if size > length or cuts > most_cuts(length):
            yield row
            row, size, cuts = [], leaf.size, 0
        row.append(leaf)
    yield row


def _with_one_fork(leaves: list[Leaf], length: int) -> Iterator[Bundle]:
    """Fills rows that share only what all their leaves do, which takes one cut for each leaf."""
    row: list[Bundle] = []
    depth = total = 0
    for leaf in leaves:
        shared = leaf.shared if len(row) == 1 else min(depth, leaf.shared)
        size = total + leaf.size - len(row) * shared
        if row and (size > length or len(row) == most_cuts(length)):
            yield _join(row, depth)
            row, total = [], 0
        row.append(Bundle(leaf.size, 0, leaf))
        depth, total = shared, total + leaf.size
    yield _join(row, depth)


def _combine(
    bundles: list[Bundle], depth: int, length: int, rows: int | None = None
) -> list[Bundle]:
    """Packs bundles that share `depth` tokens into few and even ones, or evenly into `rows`."""
    bundles = sorted(bundles, key=lambda each: -each.size)
    tight = _tightest(bundles, depth, length)
    even = _evenly(bundles, depth, max(len(tight), rows or 0))
    fits = all(each.size <= length and each.cuts <= most_cuts(length) for each in even)
    return even if fits else tight


def _tightest(bundles: list[Bundle], depth: int, length: int) -> list[Bundle]:
    """Puts each in the fullest group that has room for it."""
    groups: list[list[Bundle]] = []
    rooms: list[tuple[int, int, int]] = []  # The free tokens, free cuts and number of each group
    for bundle in bundles:
        size, cuts = bundle.size - depth, bundle.cuts + (depth > 0)
        at = bisect.bisect_left(rooms, (size,))
        while at < len(rooms) and rooms[at][1] < cuts:
            del rooms[at]  # Left open, it would be passed over again and again.
        if at == len(rooms):
            rooms.append((length - depth, most_cuts(length), len(groups)))
            groups.append([])
        free, free_cuts, number = rooms.pop(at)
        groups[number].append(bundle)
        bisect.insort(rooms, (free - size, free_cuts - cuts, number))
    return [_join(group, depth) for group in groups]


def _evenly(bundles: list[Bundle], depth: int, count: int) -> list[Bundle]:
    """Puts each in the emptiest of `count` groups."""
    groups: list[list[Bundle]] = [[] for _ in range(min(count, len(bundles)))]
    loads = [(0, number) for number in range(len(groups))]
    for bundle in bundles:
        load, number = loads[0]
        groups[number].append(bundle)
        heapq.heapreplace(loads, (load + bundle.size - depth, number))
    return [_join(group, depth) for group in groups]


def _join(group: list[Bundle], depth: int) -> Bundle:
    if len(group) == 1:
        return group[0]
    size = depth + sum(each.size - depth for each in group)
    cuts = sum(each.cuts + (depth > 0) for each in group)
    # A fork's state is free once its last branch begins. See `most_open_forks`.
    return Bundle(size, cuts, None, depth, sorted(group, key=lambda each: each.cuts))
