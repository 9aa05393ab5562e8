"""Batched sampling, as one compiled loop."""

import contextlib
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from fusedjax._base import checks, varying
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.tokens import as_rows
from fusedjax.losses._inputs import head_inputs
from fusedjax.models._common.cache import Cache
from fusedjax.models._common.decoder import Decoder
from fusedjax.models._common.inputs import Inputs, VisionInputs
from fusedjax.models._common.sharding import ModelMesh, keep_split
from fusedjax.models._generation import special_tokens
from fusedjax.models._generation.prompts import Prompts
from fusedjax.models._generation.sampling import sample


def generate(
    model: Decoder,
    tokens: ArrayLike,
    key: jax.Array | None,
    *,
    max_new_tokens: int,
    segment_ids: ArrayLike | None = None,
    vision: VisionInputs | None = None,
    temperature: Scalar = 1.0,
    top_k: int | None = None,
    top_p: Scalar | None = None,
    eos_token_id: int | Sequence[int] | jax.Array | None = None,
    pad_token_id: int | jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Samples a completion of each prompt. Dropout is off, and nothing gets a gradient.

    Args:
        model: A model from `from_pretrained` or `from_config`, with or without adapters.
        tokens: The prompts, `[..., length]`.
        key: A JAX random key. It may be `None` if `temperature` is 0.
        max_new_tokens: The most tokens to sample for a row, its end token included.
        segment_ids: A tokenizer's attention mask, `[..., length]`: 1 on a row's prompt, and 0 on
            any padding to its left or right. Without it, the pad id marks the padding, as in
            transformers, unless it is also an end id.
        vision: From `prepare_vision`, for the placeholders in the prompts. It serves the returned
            tokens too.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Sample from only this many of the likeliest tokens. `None`, 0 and -1 mean all.
        top_p: Then from only the fewest that hold this share of the probability.
        eos_token_id: The id, or ids, after which a row stops. By default the checkpoint's.
            With `()`, every row runs to `max_new_tokens`.
        pad_token_id: What to fill the rest with. By default the checkpoint's pad id, or its end
            id, or 0.

    Returns:
        `tokens, mask, log_probs`, each `[..., length + max_new_tokens]`. A prompt stays where it
        was, and its completion follows its last token. `mask` is true on the sampled tokens, up to
        and including the end token. `log_probs[t]` is that of `tokens[t]`, and 0 outside `mask`.
        It is of the whole softmax at `temperature` (at 1, if that is 0), before `top_k` and
        `top_p`: what `linear_log_probs` gives for `shift_labels(tokens)`, one place to the right.
        To run the model on these tokens, only padding on the left needs `segment_ids`.
        If the model has `axes`, each result is whole on every device, so any process can read it.

    Examples:
        >>> from fusedjax import models
        >>> sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        >>> config = {"model_type": "llama", "vocab_size": 50, "num_hidden_layers": 1, **sizes}
        >>> model = models.from_config(config, rngs=nnx.Rngs(0))
        >>> prompts = jnp.array([[5, 6, 7], [8, 0, 0]])
        >>> tokens, mask, log_probs = generate(
        ...     model, prompts, jax.random.key(0), max_new_tokens=2, segment_ids=prompts != 0
        ... )
        >>> mask.astype(int).tolist()
        [[0, 0, 0, 1, 1], [0, 1, 1, 0, 0]]
    """
    if not isinstance(model, Decoder):
        raise TypeError(
            "`model` must come from `from_pretrained` or `from_config`. Received "
            f"{checks.describe(model)}. Call `nnx.merge` first if you split the model."
        )
    vocab_size, dtype = model.config.vocab_size, wide_dtype(model.dtype)
    mesh = ModelMesh.for_call(model, checks.integer_array("tokens", tokens))
    end_ids = special_tokens.end_ids(eos_token_id, model.origin, model.config)
    pad_id = special_tokens.pad_id(pad_token_id, model.origin, model.config)
    marker = None if segment_ids is not None else _padding_marker(model, pad_token_id, end_ids)
    prompts, shape = Prompts.checked(tokens, segment_ids, marker, vocab_size, mesh)
    _check_placeholders(model, prompts, vision)
    if vision is not None:
        # The loop feeds each prompt's last token as text, so that one can be no placeholder.
        earlier = (each.reshape(*shape[:-1], shape[-1] - 1) for each in prompts.split_last()[:2])
        vision = model._checked_vision(vision, Inputs._make((*earlier, None, None, None)))
        vision = jax.tree.map(lambda each: as_rows(each, len(shape) - 1), vision)
    temperature = checks.scalar("temperature", temperature, 0.0)
    key = _checked_key(key, temperature)
    if top_p is not None:
        checks.positive("top_p", top_p)  # So that the error for 0 does not say "between 0 and 1".
        top_p = jnp.asarray(checks.scalar("top_p", top_p, 0.0, 1.0), dtype)
    steps, top_k = checks.size("max_new_tokens", max_new_tokens), _checked_top_k(top_k)
    settings = _Options(key, jnp.asarray(temperature, dtype), top_p, end_ids, pad_id, steps, top_k)
    if mesh is None:
        results = _generate(model, prompts, vision, settings)
    else:
        results = mesh.call(_generate, model, [()] * 3, prompts, vision, settings)
    return jax.tree.map(lambda each: each.reshape(*shape[:-1], shape[-1] + steps), results)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Options:
    """Only the last two shape the program. The others are arrays, and never recompile."""

    key: jax.Array
    temperature: jax.Array
    top_p: jax.Array | None
    end_ids: jax.Array
    pad_id: jax.Array
    steps: int = dataclasses.field(metadata={"static": True})
    top_k: int | None = dataclasses.field(metadata={"static": True})


class _LoopState(NamedTuple):
    """The loop's state. `sampled` is the new tokens, mask and log-probabilities so far."""

    step: jax.Array
    cache: Cache
    latest: jax.Array
    is_running: jax.Array
    sampled: tuple[jax.Array, ...]


@jax.jit
def _generate(model: Decoder, prompts: Prompts, vision: Any, settings: _Options) -> Any:
    steps, top_k = settings.steps, settings.top_k
    model, vision, settings = jax.lax.stop_gradient((model, vision, settings))
    batch, length = prompts.tokens.shape
    _, rows, head = head_inputs(jnp.zeros((0, model.config.hidden_size), model.dtype), model.head)
    head = head.prepared(rows.dtype, alignment=1)
    model = _for_decoding(model)

    def decode(state: _LoopState) -> _LoopState:
        running = state.is_running
        hidden, cache = model(
            state.latest[:, None], segment_ids=running[:, None], cache=state.cache
        )
        logits = head.transform.logits(head.scores(hidden[:, 0].astype(rows.dtype)))
        # Gathered once, since sampling passes over the vocabulary dozens of times.
        logits = keep_split(model.axes, logits, "batch")
        key = jax.random.fold_in(settings.key, state.step)
        tokens, log_probs = sample(logits, key, settings.temperature, top_k, settings.top_p)
        new = tokens, running, log_probs
        sampled = tuple(
            jax.lax.dynamic_update_index_in_dim(so_far, each, state.step, axis=1)
            for so_far, each in zip(state.sampled, new, strict=True)
        )
        has_ended = (tokens[:, None] == settings.end_ids).any(1)
        return _LoopState(state.step + 1, cache, tokens, running & ~has_ended, sampled)

    # A prompt's last token is left to the loop, whose every step then feeds one and samples one.
    earlier, is_earlier, last = prompts.split_last()
    _, cache = model(
        earlier,
        segment_ids=is_earlier,
        vision=vision,
        cache=model.init_cache(batch, length - 1 + steps),
    )
    dtypes = jnp.int32, jnp.bool, wide_dtype(rows.dtype)
    nothing = tuple(jnp.zeros((batch, steps), dtype) for dtype in dtypes)
    start = _LoopState(jnp.int32(0), cache, last, jnp.ones(batch, bool), nothing)
    end = jax.lax.while_loop(
        lambda state: (state.step < steps) & state.is_running.any(),
        decode,
        varying.along(varying.axes_of((model, prompts, settings)), start),
    )
    return prompts.completed(*end.sampled, pad_id=settings.pad_id)


def _for_decoding(model: Decoder) -> Decoder:
    """Returns a copy without dropout, whose weights are cast once and not at every step."""
    model = nnx.clone(model)
    model.eval()
    for _, layer in nnx.iter_graph(model):
        if type(layer) in (nnx.Linear, nnx.LoRALinear) and layer.dtype == model.dtype:
            layer.kernel.set_value(layer.kernel[...].astype(model.dtype))
    return model


def _padding_marker(model: Decoder, pad_token_id: Any, end_ids: jax.Array) -> jax.Array | None:
    """Returns the id that is padding in a prompt with no mask, or -1 or `None` if none is."""
    origin, vocab_size = model.origin, model.config.vocab_size
    pad_id = special_tokens.pad_id(pad_token_id, origin, model.config)
    if pad_token_id is None:
        # A tokenizer's own pad token may be its start token, which every prompt holds as text.
        configured = special_tokens.configured_ids(origin, "pad_token_id")
        if not any(type(each) is int and 0 <= each < vocab_size for each in configured):
            return None
    # The checkpoint's end ids close the turns within a prompt, whatever this call stops at.
    # If its files cannot be read, the caller has given both ids, or they would have raised by now.
    with contextlib.suppress(ValueError):
        end_ids = jnp.append(end_ids, special_tokens.end_ids(None, origin, model.config))
    return jnp.where((pad_id == end_ids).any(), -1, pad_id)


def _check_placeholders(model: Decoder, prompts: Prompts, vision: Any) -> None:
    """Outside `jit`, refuses a prompt whose images were left out."""
    ids, places = model._placeholder_ids(), getattr(vision, "places", np.zeros(0))
    if not ids or any(isinstance(each, jax.core.Tracer) for each in (*prompts, places)):
        return
    wanted = np.isin(np.asarray(prompts.tokens)[np.asarray(prompts.is_real)], ids).sum()
    if wanted > (given := int((places >= 0).sum())):
        raise ValueError(
            f"`vision` must fill the prompts' {wanted} placeholders. Received patches for {given}. "
            "Pass `vision=models.prepare_vision(processor_output, patch_budget=...)`."
        )


def _checked_key(key: Any, temperature: Scalar) -> jax.Array:
    if key is None and not isinstance(temperature, jax.core.Tracer) and float(temperature) == 0:
        return jax.random.key(0)
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    is_key = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.ndim:
        raise TypeError(
            "`key` must be one JAX random key, or None with a `temperature` of 0. Received "
            f"{checks.describe(key)}. Pass `jax.random.key(seed)`, or `rngs()` for an `nnx.Rngs`."
        )
    return key


def _checked_top_k(top_k: Any) -> int | None:
    # transformers writes 0 for "off", and vLLM -1.
    is_int = isinstance(top_k, numbers.Integral) and not isinstance(top_k, bool)
    if top_k is None or (is_int and top_k in (0, -1)):
        return None
    return checks.size("top_k", top_k, otherwise=", or None, 0 or -1 for all tokens")
