"""`generate`, and the checks of its arguments."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax._base.dtypes import wide_dtype
from fusedjax._base.tokens import as_rows
from fusedjax.models._common.decoder import Decoder, check_model
from fusedjax.models._common.inputs import Inputs, VisionInputs
from fusedjax.models._common.routing import RoutingRequest
from fusedjax.models._common.sharding import ModelMesh
from fusedjax.models._generation import capacity, special_tokens
from fusedjax.models._generation.decoding import Rules
from fusedjax.models._generation.loop import Program, sample_all
from fusedjax.models._generation.prompts import Prompts
from fusedjax.ops.sampling.settings import Settings, checked_key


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
    min_p: Scalar | None = None,
    repetition_penalty: Scalar | None = None,
    suppress_tokens: Sequence[int] | ArrayLike | None = None,
    vocab_size: int | None = None,
    eos_token_id: int | Sequence[int] | jax.Array | None = None,
    pad_token_id: int | jax.Array | None = None,
    group_size: int = 1,
    max_running: int | None = None,
    cache_tokens: int | None = None,
    progress: bool = False,
    return_routing: bool = False,
) -> tuple[jax.Array, ...]:
    """Samples completions of each prompt. Dropout is off, and nothing gets a gradient.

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
        min_p: Then from only those that are at least this many times as likely as the likeliest.
        repetition_penalty: Before all of those, divides the positive logits of the tokens that a
            row holds, in its prompt too, and multiplies the negative ones.
        suppress_tokens: Ids that are never drawn.
        vocab_size: No id from this one on is drawn. By default, none is that the checkpoint's
            tokenizer lacks. Pass `len(tokenizer)` if you have added tokens since loading.
            An end id can always be drawn.
        eos_token_id: The id, or ids, after which a row stops. By default the checkpoint's.
            With `()`, every row runs to `max_new_tokens`.
        pad_token_id: What to fill the rest with. By default the checkpoint's pad id, or its end
            id, or 0.
        group_size: How many completions each prompt gets. The results have the rows of
            `jnp.repeat(tokens, group_size, 0)`, and each prompt is computed, stored and read once.
        max_running: The most rows that decode at a time. A row that ends gives its place to one
            that waits. By default, as many as the device's memory holds.
        cache_tokens: How many tokens' keys and values are held at a time. By default all that the
            running rows could need, or else what fits.
        progress: Whether to show a progress bar.
        return_routing: For a mixture of experts, whether to return a fourth array: the experts that
            each token went through, `[layers, ..., length + max_new_tokens, k]`. It is -1 for
            padding and for a row's last token, which was never fed. Pass it as `expert_ids`.

    Returns:
        `tokens, mask, log_probs`, each `[..., length + max_new_tokens]`. A prompt stays where it
        was, and its completion follows its last token. `mask` is true on the sampled tokens, up to
        and including the end token. `log_probs[t]` is that of `tokens[t]`, and 0 outside `mask`.
        It is of the whole softmax at `temperature` (at 1, if that is 0), before any filter or
        penalty: what `linear_log_probs` gives for `shift_labels(tokens)`, one place to the right.
        To run the model on these tokens, only padding on the left needs `segment_ids`, unless
        the model has Phi's LongRoPE.
        If the model has `axes`, each result is whole on every device, so any process can read it.

    Raises:
        MemoryError: If not even one row at a time would fit on the device.

    Examples:
        >>> from flax import nnx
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
    check_model(model)
    origin, config, dtype = model.origin, model.config, wide_dtype(model.dtype)
    mesh = ModelMesh.for_call(model, checks.integer_array("tokens", tokens))
    end_ids = special_tokens.end_ids(eos_token_id, origin, config)
    pad_id = special_tokens.pad_id(pad_token_id, origin, config)
    marker = None
    if segment_ids is None:
        marker = _padding_marker(model, pad_id, end_ids, is_given=pad_token_id is not None)
    prompts, shape = Prompts.checked(tokens, segment_ids, marker, config.vocab_size, mesh)
    vision = _checked_vision(model, prompts, shape, vision)
    settings = Settings.checked(
        config.vocab_size,
        dtype,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        suppress_tokens=suppress_tokens,
        is_allowed=special_tokens.has_token(vocab_size, origin, config, end_ids),
    )
    rules = Rules(checked_key(key, temperature), settings, end_ids, pad_id)
    steps = checks.size("max_new_tokens", max_new_tokens)
    group = checks.size("group_size", group_size)
    request = capacity.Request(
        *(len(prompts.tokens), shape[-1], group, steps),
        max_running=checks.positive_size("max_running", max_running),
        cache_tokens=checks.positive_size("cache_tokens", cache_tokens),
        can_end=end_ids.size > 0,
        vision_bytes=None if vision is None else _bytes_of_a_row(vision),
        returns_routing=return_routing is True,
    )
    checks.flag("progress", progress)
    RoutingRequest.checked(config, shape, None, return_routing)
    per_token = len(config.expert_layers), config.num_experts_per_tok
    if not math.prod(shape):
        empty = (jnp.zeros((0, shape[-1] + steps), each) for each in (jnp.int32, bool, dtype))
        ids = jnp.zeros((0, shape[-1] + steps, *per_token), jnp.int32)
        results: Any = (*empty, ids)[: 3 + return_routing]
    else:
        program = Program(capacity.plan_for(model, mesh, request), progress, return_routing)
        model = model._to_continue(prompts.is_real, steps)
        inputs = prompts, vision, rules, program
        if mesh is None:
            results = sample_all(model, *inputs)
        else:
            results = mesh.call(sample_all, model, [()] * (3 + return_routing), *inputs)
    results = [_as_given(each, shape[:-1], group) for each in results]
    return *results[:3], *(jnp.moveaxis(each, -2, 0) for each in results[3:])


def _bytes_of_a_row(tree: Any) -> int:
    return sum(math.prod(each.shape[1:]) * each.dtype.itemsize for each in jax.tree.leaves(tree))


def _as_given(rows: jax.Array, batch: tuple[int, ...], group: int) -> jax.Array:
    """Returns the rows with the prompts' leading axes, the first of which repeats each prompt."""
    if not batch:
        return rows[0] if group == 1 else rows
    grouped = jnp.moveaxis(rows.reshape(*batch, group, *rows.shape[1:]), len(batch), 1)
    return jax.lax.collapse(grouped, 0, 2)


def _checked_vision(model: Decoder, prompts: Prompts, shape: tuple[int, ...], vision: Any) -> Any:
    _check_placeholders(model, prompts, vision)
    if vision is None:
        return None
    # The loop feeds each prompt's last token as text, so that one can be no placeholder.
    earlier = (each.reshape(shape) for each in (prompts.tokens, prompts.is_earlier()))
    vision = model._checked_vision(vision, Inputs._make((*earlier, None, None, None)))
    return jax.tree.map(lambda each: as_rows(each, len(shape) - 1), vision)


def _padding_marker(
    model: Decoder, pad_id: jax.Array, end_ids: jax.Array, *, is_given: bool
) -> jax.Array | None:
    """Returns the id that is padding in a prompt with no mask, or -1 or `None` if none is."""
    origin, vocab_size = model.origin, model.config.vocab_size
    if not is_given:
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
