"""The named preference objectives."""

from typing import Literal, get_args

import jax

from fusedjax._base import checks
from fusedjax._base.checks import Scalar
from fusedjax.losses.preference.objective import PreferenceObjective

LossType = Literal[
    "sigmoid",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
]


def dpo(
    beta: Scalar = 0.1,
    loss_type: LossType = "sigmoid",
    label_smoothing: Scalar | None = None,
    nll_weight: Scalar | None = None,
    *,
    discopop_tau: Scalar = 0.05,
) -> PreferenceObjective:
    """Direct preference optimisation. The loss needs `ref_log_probs`.

    A row's reward is `beta` times its summed log-probability, less the reference's. Every number
    may be traced.

    Args:
        beta: Larger values keep the policy nearer its reference.
        loss_type: `"sigmoid"` is `-log_sigmoid(chosen reward - rejected reward)`. The others are
            TRL's of the same names.
        label_smoothing: The share of pairs that are taken to be labelled the wrong way round.
            `"sigmoid"` and `"robust"` take it, and `"exo_pair"` needs it.
        nll_weight: The weight of an added cross-entropy: the mean over the chosen rows' tokens.
        discopop_tau: The temperature at which `"discopop"` blends its two losses.

    Examples:
        >>> jax.tree.leaves(dpo(0.2, "robust", label_smoothing=0.1))
        [0.2, 0.1]
    """
    checks.one_of("loss_type", loss_type, get_args(LossType))
    smoothing = checks.term_weight("label_smoothing", label_smoothing, 1.0)
    _check_smoothing(loss_type, smoothing)
    tau = checks.positive("discopop_tau", discopop_tau)
    return PreferenceObjective(
        loss_type,
        has_reference=True,
        beta=checks.positive("beta", beta),
        label_smoothing=smoothing,
        nll_weight=checks.term_weight("nll_weight", nll_weight),
        discopop_tau=tau if loss_type == "discopop" else None,
    )


def orpo(beta: Scalar = 0.1, *, nll_weight: Scalar | None = 1.0) -> PreferenceObjective:
    """Cross-entropy on the chosen rows, less `beta * log_sigmoid(log odds ratio)`.

    The odds are of each row's mean log-probability. It takes no reference.
    """
    return _reference_free("orpo", checks.scalar("beta", beta, 0.0), None, nll_weight)


def simpo(
    beta: Scalar = 0.1,
    gamma: Scalar = 0.5,
    *,
    label_smoothing: Scalar | None = None,
    nll_weight: Scalar | None = None,
) -> PreferenceObjective:
    """`-log_sigmoid(beta * (chosen - rejected) - gamma)`, of the rows' mean log-probabilities.

    It takes no reference. See `dpo` for the options.
    """
    beta, gamma = checks.positive("beta", beta), checks.scalar("gamma", gamma)
    return _reference_free("simpo", beta, label_smoothing, nll_weight, gamma)


def cpo(
    beta: Scalar = 0.1, *, label_smoothing: Scalar | None = None, nll_weight: Scalar | None = 1.0
) -> PreferenceObjective:
    """`dpo` with no reference, and with cross-entropy on the chosen rows."""
    return _reference_free("sigmoid", checks.positive("beta", beta), label_smoothing, nll_weight)


def _reference_free(
    loss_type: str,
    beta: Scalar,
    label_smoothing: Scalar | None,
    nll_weight: Scalar | None,
    gamma: Scalar | None = None,
) -> PreferenceObjective:
    return PreferenceObjective(
        loss_type,
        has_reference=False,
        beta=beta,
        label_smoothing=checks.term_weight("label_smoothing", label_smoothing, 1.0),
        nll_weight=checks.term_weight("nll_weight", nll_weight),
        gamma=gamma,
    )


def _check_smoothing(loss_type: str, smoothing: Scalar | None) -> None:
    if smoothing is not None and loss_type not in ("sigmoid", "robust", "exo_pair"):
        raise ValueError(
            '`label_smoothing` is for the types "sigmoid", "robust" and "exo_pair". '
            f"Received it with loss_type={loss_type!r}. Leave it out."
        )
    if isinstance(smoothing, jax.core.Tracer):
        return
    share = 0.0 if smoothing is None else float(smoothing)
    if loss_type == "robust" and share >= 0.5:
        raise ValueError(
            'loss_type="robust" divides by `1 - 2 * label_smoothing`, so that must be below 0.5. '
            f"Received {share:g}."
        )
    if loss_type == "exo_pair" and not 0 < share < 1:
        raise ValueError(
            'loss_type="exo_pair" takes the log of `label_smoothing`, so that must be above 0 and '
            f"below 1. Received {share:g}. Pass one such as 1e-3."
        )
