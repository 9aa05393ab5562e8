"""The loss of Tunix's GRPO learners: its own code, with our head in place of its logits.

That loss's many options and metrics are formulas on each token's log-probability and entropy.
Running it keeps every one of them, and those of a later Tunix too.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from tunix.rl import algo_core, common
from tunix.sft.utils import LossOutput

from fusedjax._base import checks
from fusedjax._base.axes import Axes
from fusedjax._base.axes import check as check_axes
from fusedjax._runtime.implementation import Implementation, check_name
from fusedjax.integrations.tunix import _axes
from fusedjax.integrations.tunix._head import head_input, head_of
from fusedjax.losses.linear_log_probs import linear_log_probs
from fusedjax.ops.lm_head.schedule import chunk_rows

_OTHER_TUNIX = "Install google-tunix 0.1.8 or a newer fusedjax, or keep Tunix's own loss."


def make_grpo_loss(
    *,
    chunk_size: int | None = None,
    axes: Axes | None = None,
    implementation: Implementation = None,
) -> Callable[..., LossOutput]:
    """Returns Tunix's `"grpo"` loss, without the whole logits, for `register_policy_loss_fn`.

    It has the same metrics, and honours every option of the config but `score_centering`.

    Args:
        chunk_size: How many tokens are worked on at once. It changes nothing but rounding.
            By default it keeps within the trainer's `compute_logps_chunk_size`, if that is set.
        axes: As in `make_sft_loss`.
        implementation: Likewise.

    Returns:
        `loss_fn(model, train_example, algo_config, pad_id, eos_id, **kwargs)`, whose
        `LossOutput` holds a sum and its denominator.
    """
    checks.positive_size("chunk_size", chunk_size)
    check_axes(axes)
    check_name(implementation)

    def grpo_loss(
        model: nnx.Module,
        train_example: Any,
        algo_config: Any,
        pad_id: int,
        eos_id: int,
        compute_logps_chunk_size: int = 0,
        **kwargs: Any,
    ) -> LossOutput:
        _check_config(algo_config)
        head, mask = head_of(model), train_example.completion_mask

        def score(hidden: jax.Array, labels: jax.Array, temperature: float) -> Any:
            split = _axes.of_call(axes, head, labels.shape)
            # Tunix's size counts the tokens of each row.
            bound = compute_logps_chunk_size * _axes.rows_per_device(split, len(labels))
            return linear_log_probs(
                head_input(model, head, hidden),
                head,
                labels,
                # A packed row's first token has no label.
                where=mask[:, -labels.shape[1] :] > 0,
                # Tunix samples greedily at 0, and then leaves the logits as they are.
                temperature=temperature or 1.0,
                return_entropy=True,
                chunk_size=chunk_size or _default_within(bound, head.vocab_size),
                axes=split,
                implementation=implementation,
            )

        return _stock_loss(score, model, train_example, algo_config, pad_id, eos_id, **kwargs)

    return grpo_loss


def _default_within(bound: int, vocab_size: int) -> int | None:
    """Returns the default chunk size, lowered to `bound` unless that is 0."""
    return min(bound, chunk_rows(bound, None, 4 * vocab_size)) if bound > 0 else None


def _check_config(config: Any) -> None:
    if not hasattr(config, "loss_agg_mode"):
        raise TypeError(
            f"`algo_config` must be that of a GRPO learner. Received a `{type(config).__name__}`, "
            "which has no `loss_agg_mode`. Keep its own `policy_loss_fn`."
        )
    if config.score_centering:
        raise ValueError(
            "`score_centering` must be off, since it needs the logits of the sampler's top tokens. "
            "Received True. Turn it off, or keep Tunix's own loss."
        )
    if config.temperature is None:
        raise ValueError(
            "`algo_config.temperature` must be the sampler's. Received None. A learner sets it "
            "from its rollout config. Without a learner, assign it yourself."
        )


def _stock_loss(score: Callable[..., Any], *args: Any, **kwargs: Any) -> LossOutput:
    """Runs Tunix's loss, with `score` as the step from hidden states to log-probabilities."""
    was_scored = False

    def chunked_log_probs(
        model: Any,
        hidden_states: jax.Array,
        target_ids: jax.Array,
        temperature: float,
        chunk_size: int,
        return_entropy: bool,
        *more: Any,
        **options: Any,
    ) -> Any:
        nonlocal was_scored
        if more or options:
            raise RuntimeError(
                "Tunix's `compute_chunked_logps` must take no option that fusedjax does not know. "
                f"Received {', '.join([*map(checks.describe, more), *options])}. {_OTHER_TUNIX}"
            )
        was_scored = True
        outputs = score(hidden_states, target_ids, temperature)
        return outputs if return_entropy else outputs[0]

    log_probs = _rebind(common.compute_per_token_logps, compute_chunked_logps=chunked_log_probs)
    helpers = types.SimpleNamespace(**vars(common) | {"compute_per_token_logps": log_probs})
    # With any chunk size, Tunix passes `skip_lm_head` and leaves the head to that one function.
    loss = _rebind(algo_core.grpo_loss_fn, common=helpers)
    output = loss(*args, compute_logps_chunk_size=1, **kwargs)
    if not was_scored:
        raise RuntimeError(
            "Tunix's GRPO loss must get its log-probabilities from `compute_chunked_logps`, which "
            f"is the step that fusedjax replaces. This Tunix never called it. {_OTHER_TUNIX}"
        )
    return output


def _rebind(function: Any, **names: Any) -> Callable[..., Any]:
    """Returns a copy of `function`, without its `jit`, that sees `names` among its globals.

    Unlike patching its module, this changes nothing for other callers, such as the threads that
    score the reference model meanwhile.
    """
    plain = inspect.unwrap(function)
    copy = types.FunctionType(
        plain.__code__, plain.__globals__ | names, None, plain.__defaults__, plain.__closure__
    )
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy
