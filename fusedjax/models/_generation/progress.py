"""A progress bar that the compiled loop moves."""

import functools

import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

from fusedjax.models._generation.decoding import Sampled

_bars: list[tqdm] = []


def report(sampled: Sampled, end_ids: jax.Array) -> None:
    """A row that has ended counts in full, and any other by its share of the most tokens."""
    (rows, steps), counts = sampled.tokens.shape, sampled.counts
    last = jnp.take_along_axis(sampled.tokens, counts[:, None] - 1, axis=1)
    has_ended = (last == end_ids[None]).any(1) | (counts == steps)
    done = jnp.where(has_ended, 1.0, counts / steps).sum()
    jax.debug.callback(functools.partial(_show, rows), done, has_ended.sum(), counts.sum())


def _show(rows: int, done: jax.Array, ended: jax.Array, tokens: jax.Array) -> None:
    # A call that was interrupted leaves its bar open.
    if _bars and (_bars[0].total != rows or _bars[0].n > done):
        _bars.pop().close()
    if not _bars:
        form = "Sampling: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        _bars.append(tqdm(total=rows, bar_format=form))
    _bars[0].set_postfix_str(f"{int(ended):,} of {rows:,} rows, {int(tokens):,} tokens", False)
    _bars[0].update(float(done) - _bars[0].n)
    if ended == rows:
        _bars.pop().close()
