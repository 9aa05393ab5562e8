"""The first tokens of each branch of a tree, whose windows do not lie just before them.

They count as padding when the rows are convolved. Each branch's are then convolved apart, in a
short row of copies that begins with their ancestors.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from fusedjax._base.trees import Trees, find_marks, look_up, most_cuts


class Seams(NamedTuple):
    """int32 arrays, of which the last two are `[batch, copies]`.

    Attributes:
        row_offsets: The rows' own offsets, with -1 in the seams.
        sources: The token that each copy is of, or -1.
        offsets: The offset of a copy that is in a seam, and -1 for an ancestor.
    """

    row_offsets: jax.Array
    sources: jax.Array
    offsets: jax.Array

    @classmethod
    def of(cls, trees: Trees, reach: int) -> Self:
        """Takes how many tokens back a window reaches."""
        batch, length = trees.ends.shape
        starts = find_marks(trees.starts_branch, min(most_cuts(length), length))
        sources = [starts]
        for _ in range(reach):
            sources.insert(0, look_up(trees.parents, sources[0]))
        sources.pop()
        offsets = reach * [jnp.full_like(starts, -1)]
        for step in range(reach):
            is_in_run = look_up(trees.run_starts, starts + step) == starts
            sources.append(jnp.where(is_in_run, starts + step, -1))
            offsets.append(look_up(trees.positions, sources[-1]))
        is_branch = look_up(trees.parents, trees.run_starts) >= 0
        is_seam = is_branch & (trees.indices - trees.run_starts < reach)
        copies = (jnp.stack(each, axis=-1).reshape(batch, -1) for each in (sources, offsets))
        return cls(jnp.where(trees.is_real & ~is_seam, trees.positions, -1), *copies)
