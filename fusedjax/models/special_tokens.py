"""The ids that end a completion and that pad it: the caller's, or else the checkpoint's."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedjax._core import checks
from fusedjax.models.origin import Origin
from fusedjax.models.reading import GENERATION_CONFIG


def end_ids(given: Any, origin: Origin, vocab_size: int) -> jax.Array:
    """Returns the ids that end a completion, `[count]`."""
    if given is None:
        given = _stored(origin, "eos_token_id", vocab_size)
    if isinstance(given, list | tuple) and not given:
        return jnp.zeros(0, jnp.int32)
    return _ids("eos_token_id", given, vocab_size, "an id or a list of ids", max_ndim=1).reshape(-1)


def pad_id(given: Any, origin: Origin, vocab_size: int) -> jax.Array:
    """Returns the id to pad with. It is in the vocabulary, so the model can be run on it."""
    if given is None:
        stored = (_stored(origin, name, vocab_size) for name in ("pad_token_id", "eos_token_id"))
        given = next((ids[0] for ids in stored if ids), 0)
    return _ids("pad_token_id", given, vocab_size, "one id", max_ndim=0)


def _ids(name: str, given: Any, vocab_size: int, form: str, max_ndim: int) -> jax.Array:
    # So that Python's numbers are checked under `jit` too.
    with jax.ensure_compile_time_eval():
        ids = checks.integer_array(name, given)
    if ids.ndim > max_ndim:
        raise ValueError(
            f"`{name}` must be {form}. Received shape {ids.shape}. All rows share the same."
        )
    if not isinstance(ids, jax.core.Tracer):
        for each in np.asarray(ids).ravel().tolist():
            if not 0 <= each < vocab_size:
                raise ValueError(
                    f"`{name}` must be from 0 to {vocab_size - 1}. Received {each}. Take it from "
                    "the model's own tokenizer, or leave it out to use the checkpoint's."
                )
    return ids.astype(jnp.int32)


def _stored(origin: Origin, name: str, vocab_size: int) -> list[int]:
    """Returns the checkpoint's ids. Some have placeholders such as -1, which are left out."""
    try:
        generation = dict(json.loads(dict(origin.companions).get(GENERATION_CONFIG, "{}")))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The checkpoint's {GENERATION_CONFIG} must hold a JSON object. Reading it gave: "
            f"{error}. Repair it, or pass `eos_token_id` and `pad_token_id`."
        ) from error
    sources = generation, origin.settings, origin.settings.get("text_config") or {}
    value = next((each[name] for each in sources if each.get(name) is not None), None)
    ids = value if isinstance(value, list) else [value]
    return [each for each in ids if isinstance(each, int) and 0 <= each < vocab_size]
