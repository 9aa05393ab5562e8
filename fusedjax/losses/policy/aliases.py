"""The named policy objectives."""

from typing import Any, TypedDict, Unpack, get_args

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax.losses.policy import terms
from fusedjax.losses.policy.objective import Aggregation, KlEstimator, PolicyObjective
from fusedjax.losses.policy.terms import Level, TermFn


class _Options(TypedDict, total=False):
    beta: Scalar | None
    kl_estimator: KlEstimator
    bias_corrected_kl: bool
    entropy_coef: Scalar | None
    top_entropy_quantile: Scalar | None
    off_policy_threshold: Scalar | None


def grpo(
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: Level = "token",
    **options: Unpack[_Options],
) -> PolicyObjective:
    """PPO's clipped ratio, averaged within each sequence and then over the sequences.

    Every number may be traced. Every policy objective takes the keyword arguments below.

    Args:
        epsilon_low: With a negative advantage, a ratio below `1 - epsilon_low` is clipped.
        epsilon_high: With a positive advantage, a ratio above `1 + epsilon_high` is clipped.
        delta: If given, a ratio above it is clipped with a negative advantage too.
        level: Whose ratio a token takes. `"token"`: its own. `"sequence"`: the geometric mean over
            its sequence. `"sequence_token"`: that value, with the gradient of its own.

    Keyword Args:
        beta: The weight of an added KL penalty. It needs the rollout's `ref_log_probs`.
        kl_estimator: With `x = ref_log_probs - log_probs`, `"k1"` is `-x`, `"k2"` is `x**2 / 2`,
            and `"k3"`, the default, is `expm1(x) - x`, and its tangent above `x = 20`.
        bias_corrected_kl: Whether to multiply the penalty by the token's own ratio. Off by default.
        entropy_coef: The weight of a subtracted mean entropy.
        top_entropy_quantile: Only this share of the call's tokens, those of the highest entropy,
            have a term and an entropy bonus.
        off_policy_threshold: Tokens with a negative advantage have no term if their sequence's
            mean log-probability has fallen by more than this since it was sampled.

    Examples:
        >>> import jax
        >>> jax.tree.leaves(grpo(epsilon_high=0.28, beta=0.04))
        [0.2, 0.28, 0.04]
    """
    term = _clipped(epsilon_low, epsilon_high, delta, level)
    return _objective("grpo", term, "sequence_mean", options)


def gspo(
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: Level = "sequence",
    **options: Unpack[_Options],
) -> PolicyObjective:
    """`grpo` with each sequence's ratio. That stays much nearer 1, so choose smaller epsilons."""
    term = _clipped(epsilon_low, epsilon_high, delta, level)
    return _objective("gspo", term, "sequence_mean", options)


def bnpo(
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: Level = "token",
    **options: Unpack[_Options],
) -> PolicyObjective:
    """`grpo`'s term, averaged over the counted tokens."""
    term = _clipped(epsilon_low, epsilon_high, delta, level)
    return _objective("bnpo", term, "token_mean", options)


def dapo(
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: Level = "token",
    **options: Unpack[_Options],
) -> PolicyObjective:
    """The same as `bnpo`. With micro-batches, pass each the whole batch's `denominator`."""
    term = _clipped(epsilon_low, epsilon_high, delta, level)
    return _objective("dapo", term, "token_mean", options)


def luspo(
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: Level = "token",
    **options: Unpack[_Options],
) -> PolicyObjective:
    """`grpo`'s term, summed within each sequence and averaged over the sequences."""
    term = _clipped(epsilon_low, epsilon_high, delta, level)
    return _objective("luspo", term, "sequence_sum", options)


def dr_grpo(
    max_completion_length: Scalar,
    epsilon_low: Scalar = 0.2,
    epsilon_high: Scalar = 0.2,
    delta: Scalar | None = None,
    level: Level = "token",
    **options: Unpack[_Options],
) -> PolicyObjective:
    """`grpo`'s term, summed, and divided by the sequences times `max_completion_length`."""
    term = _clipped(epsilon_low, epsilon_high, delta, level)
    length = checks.positive("max_completion_length", max_completion_length)
    return _objective("dr_grpo", term, "sequence_sum", options, length)


def cispo(
    max_ratio: Scalar = 5.0, *, level: Level = "token", **options: Unpack[_Options]
) -> PolicyObjective:
    """Weights each log-probability by its ratio, capped at `max_ratio`, so none loses its gradient.

    It is averaged over the counted tokens. See `grpo` for the other options.
    """
    term = terms.Cispo(checks.positive("max_ratio", max_ratio), level=_level(level))
    return _objective("cispo", term, "token_mean", options)


def sapo(
    temperature_pos: Scalar = 1.0,
    temperature_neg: Scalar = 1.05,
    *,
    level: Level = "token",
    **options: Unpack[_Options],
) -> PolicyObjective:
    """`grpo` with the gate `sigmoid(t * (ratio - 1)) * 4 / t` in place of the clip.

    `t` is `temperature_pos` for a positive advantage, else `temperature_neg`.
    """
    term = terms.Sapo(
        checks.positive("temperature_pos", temperature_pos),
        checks.positive("temperature_neg", temperature_neg),
        level=_level(level),
    )
    return _objective("sapo", term, "sequence_mean", options)


def vespo(
    k_pos: Scalar = 2.0,
    lambda_pos: Scalar = 3.0,
    k_neg: Scalar = 3.0,
    lambda_neg: Scalar = 2.0,
    **options: Unpack[_Options],
) -> PolicyObjective:
    """Weights each log-probability by `w**k * exp(lambda * (1 - w))`, averaged over the tokens.

    `w` is the product of the sequence's ratios and its `sampler_ratio`, which counts once if it is
    of a sequence mode. Negative advantages take the `_neg` pair. See `grpo` for the other options.
    """
    given = {"k_pos": k_pos, "lambda_pos": lambda_pos, "k_neg": k_neg, "lambda_neg": lambda_neg}
    numbers: Any = {name: checks.scalar(name, value, 0.0) for name, value in given.items()}
    return _objective("vespo", terms.Vespo(**numbers), "token_mean", options)


def policy(
    term_fn: TermFn, *, aggregation: Aggregation = "token_mean", **options: Unpack[_Options]
) -> PolicyObjective:
    """Your own term, with the masks, corrections, penalties and metrics of the others.

    Args:
        term_fn: `term_fn(log_probs, rollout) -> [B, T]`, to be minimised. It sees the whole batch,
            and arrays that it closes over get their gradients. Each field of its rollout is
            `[B, T]`, with 0 where a token does not count, and `old_log_probs` is filled in.
        aggregation: `"token_mean"` as in `dapo`, `"sequence_mean"` as in `grpo`, or
            `"sequence_sum"` as in `luspo`.
        **options: See `grpo`.

    Examples:
        >>> reinforce = policy(lambda log_probs, rollout: -rollout.advantages * log_probs)
    """
    checks.function("term_fn", term_fn, "log_probs, rollout")
    checks.one_of("aggregation", aggregation, get_args(Aggregation))
    return _objective("policy", terms.Own(term_fn), aggregation, options)


def _level(level: Level) -> Level:
    checks.one_of("level", level, get_args(Level))
    return level


def _clipped(epsilon_low: Any, epsilon_high: Any, delta: Any, level: Level) -> terms.Clipped:
    return terms.Clipped(
        checks.scalar("epsilon_low", epsilon_low, 0.0),
        checks.scalar("epsilon_high", epsilon_high, 0.0),
        None if delta is None else checks.positive("delta", delta),
        level=_level(level),
    )


def _objective(
    name: str,
    term: terms.Term,
    aggregation: Aggregation,
    options: _Options,
    max_completion_length: Scalar | None = None,
) -> PolicyObjective:
    checks.options(f"objectives.{name}", options, _Options.__annotations__)
    estimator = options.get("kl_estimator", "k3")
    checks.one_of("kl_estimator", estimator, get_args(KlEstimator))
    is_corrected = options.get("bias_corrected_kl", False)
    checks.flag("bias_corrected_kl", is_corrected)
    quantile, threshold = options.get("top_entropy_quantile"), options.get("off_policy_threshold")
    if quantile is not None:
        quantile = checks.scalar("top_entropy_quantile", quantile, 0.0, 1.0)
    # A negative coefficient is a penalty on entropy.
    entropy_coef = checks.term_weight("entropy_coef", options.get("entropy_coef"), is_signed=True)
    return PolicyObjective(
        term,
        max_completion_length,
        checks.term_weight("beta", options.get("beta")),
        entropy_coef,
        None if isinstance(quantile, float) and quantile == 1 else quantile,
        None if threshold is None else checks.scalar("off_policy_threshold", threshold),
        aggregation,
        estimator,
        is_corrected,
    )
