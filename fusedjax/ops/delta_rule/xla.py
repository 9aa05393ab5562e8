"""The gated delta rule in plain JAX, a chunk of tokens at a time.

Token `i` writes `outer(k[i], u[i])` to the state, where `u[i]` is `beta[i]` times what the state
fails to predict of `v[i]`. Within a chunk, that prediction is linear in the earlier `u`, so one
triangular inverse gives them all. Only the state passes from one chunk to the next.

In einsums, `c` is the chunk, `b` the batch, `n` the key head, `g` the value head within its group,
`i` and `j` tokens of a chunk, and `k` and `v` the features of a key and a value.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusedjax._base import tokens, varying
from fusedjax._base.spans import Spans
from fusedjax._base.trees import Trees, look_up, most_open_forks
from fusedjax.ops.delta_rule import pieces

# Rows with several sequences, a packing's trees, or whole rows
Layout = Spans | Trees | None

NORM_EPSILON = 1e-6
# float32 rounds `exp` of this to 0. A floor keeps the sums of `log_decay` finite.
LEAST_LOG_DECAY = -104.0
# Sums of multiples of 1 / this are exact. The remainders are summed apart, so that a strong decay
# early in a chunk costs the weak ones after it no digits.
DECAY_GRID = 256.0

_CHUNK = 64
# A step of the outer loop takes this many chunks, and the backward pass recomputes it.
_CHUNKS_A_STEP = 16


class DeltaArrays(NamedTuple):
    """The arrays of `gated_delta_rule`, with one batch axis and a state."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array
    beta: jax.Array
    state: jax.Array


def chunked(
    operands: DeltaArrays, layout: Layout, scale: float, normalize: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the last state. It computes in the dtype of the state."""
    batch, length = operands.key.shape[:2]
    chunk = min(_CHUNK, 2 ** (length - 1).bit_length())
    run = functools.partial(_in_steps, scale, normalize, chunk)
    if not isinstance(layout, Trees):
        return run(operands, layout or Spans.of(None, (batch, length)))

    # Gaps after each piece put every fork and branch on the edge of a chunk.
    count = pieces.most_chunks(length, chunk)
    chunks = pieces.find_chunks(pieces.find_pieces(layout, chunk), chunk, count)
    index = jnp.arange(count * chunk, dtype=jnp.int32)[None]
    start, stop = (jnp.repeat(each, chunk, axis=1) for each in chunks[:2])
    sources = jnp.where(start + index % chunk < stop, start + index % chunk, length + index)
    numbers, offsets = Spans.of_trees(layout)
    spans = Spans(look_up(numbers, jnp.minimum(sources, stop - 1)), look_up(offsets, sources))
    options: dict[str, Any] = {"unique_indices": True, "mode": "fill"}
    spread = jax.vmap(lambda row, at: row.at[at].get(**options, fill_value=0))
    spaced = DeltaArrays._make((*(spread(each, sources) for each in operands[:-1]), operands.state))
    output, state = run(spaced, spans, (chunks.reads, chunks.writes), most_open_forks(length))
    collect = jax.vmap(lambda row, at, values: row.at[at].add(values, **options))
    return collect(jnp.zeros_like(output[:, :1]).repeat(length, 1), sources, output), state


def _in_steps(
    scale: float,
    normalize: bool,
    chunk: int,
    operands: DeltaArrays,
    spans: Spans,
    moves: tuple[jax.Array, ...] = (),
    height: int = 0,
) -> tuple[jax.Array, jax.Array]:
    """`moves` has the entries of a stack of this `height` that each chunk reads and writes."""
    (*per_token, state), (numbers, offsets) = operands, spans
    batch, length, key_heads, _ = operands.key.shape
    steps = -(-length // (chunk * _CHUNKS_A_STEP))
    chunks = -(-length // (chunk * steps))
    padded = steps * chunks * chunk

    def fill(array: jax.Array, mode: str = "constant") -> jax.Array:
        return jnp.pad(array, [(0, 0), (0, padded - length)] + [(0, 0)] * (array.ndim - 2), mode)

    def split(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array.reshape(batch, steps, chunks, chunk, *array.shape[2:]), 0, 2)

    numbers = fill(numbers, "edge")
    previous = jnp.pad(numbers[:, :-1], ((0, 0), (1, 0)))
    arrays = [split(fill(each)) for each in (offsets >= 0, *per_token)]
    arrays += [split(numbers), split(previous)[..., :1]]
    grouped = state.reshape(batch, key_heads, -1, *state.shape[2:])
    stack = jnp.repeat(jnp.zeros_like(grouped)[:, None], height, 1) if moves else None
    widths = (0, 0), (0, steps * chunks - length // chunk)
    moves = tuple(
        jnp.pad(x, widths, constant_values=-1).T.reshape(steps, chunks, -1) for x in moves
    )
    step = jax.checkpoint(functools.partial(_step_or_skip, scale, normalize), prevent_cse=False)
    (grouped, _), output = jax.lax.scan(step, *varying.alike(((grouped, stack), (arrays, moves))))
    output = jnp.moveaxis(output, 2, 0).reshape(batch, padded, *operands.value.shape[2:])
    return output[:, :length], grouped.reshape(state.shape)


def _step_or_skip(scale: float, normalize: bool, carry: Any, inputs: Any) -> tuple[Any, jax.Array]:
    """Trees seldom need all the chunks that they may have."""
    (is_real, _, _, value, *_), moves = inputs
    step = functools.partial(_step, scale, normalize, carry, *inputs)
    if not moves:
        return step()
    skipped = carry, jnp.zeros_like(value).reshape(*value.shape[:3], *carry[0].shape[1:3], -1)
    return jax.lax.cond(is_real.any(), step, lambda: skipped)


def _step(
    scale: float, normalize: bool, carry: Any, arrays: list[jax.Array], moves: tuple[jax.Array, ...]
) -> tuple[Any, jax.Array]:
    """Works on several chunks at once, but for the state's walk through them."""
    state = carry[0]
    is_real, *floats, numbers, previous = arrays
    query, key, *by_value_head = (tokens.keep(is_real, each).astype(state.dtype) for each in floats)
    if normalize:
        query, key = _unit(query), _unit(key)
    value, log_decay, beta = (
        jnp.moveaxis(each.reshape(*each.shape[:3], *state.shape[1:3], -1), 2, 4)
        for each in by_value_head
    )
    between, from_state = _decays(log_decay, numbers, previous)

    def decayed_products(rows: jax.Array) -> jax.Array:
        return jnp.einsum("cbink,cbjnk->cbnij", rows, key)[:, :, :, None] * between

    writes = _unit_lower_inverse(beta * decayed_products(key)) * beta.mT

    def walk(carry: Any, chunk: tuple[Any, ...]) -> tuple[Any, tuple]:
        (state, stack), (key, value, writes, from_state, to_state, moves) = carry, chunk
        if moves:
            state = jax.vmap(_read)(stack, moves[0], state)
        updates = writes @ (value - from_state * jnp.einsum("bink,bngkv->bngiv", key, state))
        written = jnp.einsum("bink,bngiv->bngkv", key, to_state * updates)
        last = from_state[..., -1:, :] * state + written
        return (last, jax.vmap(_write)(stack, moves[1], last) if moves else None), (state, updates)

    to_state = between[..., -1:, :].mT
    chunks = key, value, writes, from_state, to_state, moves
    carry, (states, updates) = jax.lax.scan(walk, carry, chunks)
    output = from_state * jnp.einsum("cbink,cbngkv->cbngiv", query, states)
    output = scale * (output + decayed_products(query) @ updates)
    return carry, tokens.keep(is_real, jnp.moveaxis(output, 4, 2)).astype(floats[2].dtype)


def _read(stack: jax.Array, entry: jax.Array, state: jax.Array) -> jax.Array:
    return jnp.where(entry < 0, state, stack[entry])


def _write(stack: jax.Array, entry: jax.Array, state: jax.Array) -> jax.Array:
    return stack.at[entry].set(state, mode="drop", wrap_negative_indices=False, unique_indices=True)


def _decays(
    log_decay: jax.Array, numbers: jax.Array, previous: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns what is left at token `i` of token `j`'s write, and of the chunk's first state."""
    least = LEAST_LOG_DECAY * (8 if log_decay.dtype == jnp.float64 else 1)
    log_decay = jnp.where(log_decay < least, least, log_decay)
    coarse = jax.lax.stop_gradient(jnp.round(log_decay * DECAY_GRID) / DECAY_GRID)
    coarse, fine = jnp.cumsum(coarse, axis=-2), jnp.cumsum(log_decay - coarse, axis=-2)
    numbers, previous = (each[:, :, None, None, :, None] for each in (numbers, previous))
    size = numbers.shape[-2]
    # The diagonal is a constant, or its two gradients would cancel and leave only their rounding.
    below = jax.lax.broadcast_to_rank(jnp.tri(size, k=-1, dtype=bool), numbers.ndim)
    is_earlier = below & (numbers == numbers.mT)
    between = jnp.exp(jnp.where(is_earlier, (coarse - coarse.mT) + (fine - fine.mT), -jnp.inf))
    from_state = jnp.exp(jnp.where(numbers == previous, coarse + fine, -jnp.inf))
    diagonal = jax.lax.broadcast_to_rank(jnp.eye(size, dtype=between.dtype), between.ndim)
    return between + diagonal, from_state


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + NORM_EPSILON)


# `triangular_solve` can hang on a CPU: each call waits for the thread pool that it is running in.
@jax.custom_jvp
def _unit_lower_inverse(matrices: jax.Array) -> jax.Array:
    """Inverts the identity plus what lies below the diagonal. The size is a power of two."""
    if matrices.shape[-1] == 1:
        return jnp.ones_like(matrices)
    (first, _), (link, second) = (jnp.split(each, 2, -1) for each in jnp.split(matrices, 2, -2))
    first, second = _unit_lower_inverse(jnp.stack([first, second]))
    return jnp.block([[first, jnp.zeros_like(link)], [-second @ link @ first, second]])


@_unit_lower_inverse.defjvp
def _inverse_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -inverse @ jnp.tril(tangents[0], -1) @ inverse
