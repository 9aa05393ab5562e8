"""Each preference objective's loss for a pair."""

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from torch_ref.exponential import finite_exp
from torch_ref.losses.head import Scalar
from torch_ref.losses.preference import PreferenceObjective, Rows
from torch_ref.objectives._weights import unless_zero


def _logistic(margin: Tensor, smoothing: Scalar | None = None) -> Tensor:
    if smoothing is None:
        return -logsigmoid(margin)
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def dpo(
    beta: Scalar = 0.1,
    loss_type: str = "sigmoid",
    label_smoothing: Scalar | None = None,
    nll_weight: Scalar | None = None,
    *,
    discopop_tau: Scalar = 0.05,
) -> PreferenceObjective:
    """Direct preference optimisation, and ten variants of it."""

    def term(chosen: Rows, rejected: Rows) -> Tensor:
        better, worse = beta * chosen.sum, beta * rejected.sum
        margin = better - worse
        noise = margin.new_zeros(()) + (0 if label_smoothing is None else label_smoothing)
        match loss_type:
            case "sigmoid":
                return _logistic(margin, noise)
            case "hinge":
                return (1 - margin).relu()
            case "ipo":
                return (chosen.mean - rejected.mean - 1 / (2 * beta)) ** 2
            case "exo_pair":
                # The KL divergence from the model's odds on the pair to the smoothed label's.
                sides = ((margin, 1 - noise), (-margin, noise))
                right, wrong = (sigmoid(z) * (logsigmoid(z) - p.log()) for z, p in sides)
                return right + wrong
            case "nca_pair":
                return _logistic(better) + (_logistic(-better) + _logistic(-worse)) / 2
            case "robust":
                unbiased = (1 - noise) * _logistic(margin) - noise * _logistic(-margin)
                return unbiased / (1 - 2 * noise)
            case "bco_pair":
                return _logistic(better) + _logistic(-worse)
            case "sppo_hard":
                target = 1 / (2 * beta)
                return (chosen.sum - target) ** 2 + (rejected.sum + target) ** 2
            case "apo_zero":
                return sigmoid(-better) + sigmoid(worse)
            case "apo_down":
                return sigmoid(better) + sigmoid(-margin)
            case "discopop":
                gate = margin / discopop_tau
                return sigmoid(-gate) * _logistic(margin) + finite_exp(logsigmoid(gate) - margin)
        raise ValueError(f"Unknown `loss_type` {loss_type!r}.")

    return PreferenceObjective(term, lambda rows: beta * rows.sum, unless_zero(nll_weight))


def orpo(beta: Scalar = 0.1, *, nll_weight: Scalar | None = 1.0) -> PreferenceObjective:
    """The logistic loss of the ratio of the two rows' odds, each from its mean log-probability."""

    def log_odds(rows: Rows) -> Tensor:
        # A row that is certain, or empty, would have infinite odds.
        log_p = rows.mean.clamp(max=-torch.finfo(torch.float32).eps)
        return log_p - (-log_p.expm1()).log()

    def term(chosen: Rows, rejected: Rows) -> Tensor:
        return beta * _logistic(log_odds(chosen) - log_odds(rejected))

    return PreferenceObjective(term, lambda rows: beta * rows.mean, unless_zero(nll_weight))


def simpo(
    beta: Scalar = 0.1,
    gamma: Scalar = 0.5,
    *,
    label_smoothing: Scalar | None = None,
    nll_weight: Scalar | None = None,
) -> PreferenceObjective:
    """The logistic loss of the gap in mean log-probability, less a target margin."""

    def term(chosen: Rows, rejected: Rows) -> Tensor:
        return _logistic(beta * (chosen.mean - rejected.mean) - gamma, label_smoothing)

    return PreferenceObjective(term, lambda rows: beta * rows.mean, unless_zero(nll_weight))


def cpo(
    beta: Scalar = 0.1, *, label_smoothing: Scalar | None = None, nll_weight: Scalar | None = 1.0
) -> PreferenceObjective:
    """Sigmoid DPO with no reference, and with a likelihood term."""
    return dpo(beta, "sigmoid", label_smoothing, nll_weight)
