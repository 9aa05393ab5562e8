"""`torch_ref` is the oracle of the other tests, so it is held to values worked out by hand."""

import math

import pytest
import torch

from torch_ref import Rollout, TopKTeacher, distillation_loss, objectives, policy_loss

NAN, INF = math.nan, math.inf


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def tensor(request):
    return lambda values: torch.tensor(values, dtype=request.param)


def near(values):
    return pytest.approx(values, abs=1e-3)


def one_row(tensor, objective, log_ratio, advantages, reduction="mean", **fields):
    """Returns the loss, metrics and gradient of a row whose log-probabilities are all 0."""
    log_probs = tensor([[0] * len(log_ratio)]).requires_grad_()
    fields = {"mask": [1] * len(log_ratio), "advantages": advantages} | fields
    rollout = Rollout(
        old_log_probs=-tensor([log_ratio]), **{name: tensor([row]) for name, row in fields.items()}
    )
    loss, metrics = policy_loss(log_probs, rollout, objective, reduction=reduction)
    return loss.detach(), metrics, torch.autograd.grad(loss.sum(), log_probs)[0][0].tolist()


@pytest.mark.parametrize(
    ("objective", "log_ratio", "advantages", "fields", "loss", "gradient"),
    [
        (objectives.dapo(), [0, 100, INF, NAN], 1, {"mask": [1, 0, 0, 0]}, -1, [-1, 0, 0, 0]),
        (objectives.dapo(), [100], 1, {}, -1.2, [0]),
        (objectives.dapo(), [100], 0, {}, 0, [0]),
        (objectives.sapo(), [100], 1, {}, -4, [0]),
        (objectives.dapo(0, 0), [0], 1, {}, -1, [-1]),
        (objectives.dapo(0, 0), [0], -1, {}, 1, [1]),
        (objectives.luspo(), [0] * 4, [1, 1, 10, 10], {"mask": [1, 1, 0, 0]}, -2, [-1, -1, 0, 0]),
        (
            objectives.vespo(),
            [0] * 3,
            1,
            {"sampler_ratio": [1, 1, 0.5], "mask": [1, 1, 0]},
            0,
            [-0.5, -0.5, 0],
        ),
        (objectives.vespo(), [0] * 3, 1, {"sampler_ratio": [1, 1, 0]}, 0, [-1 / 3, -1 / 3, 0]),
        (objectives.cispo(), [0], 1, {}, 0, [-1]),
        (objectives.grpo(), [0] * 4, [-4, 0, 0, 0], {"segment_ids": [1, 2, 2, 2]}, 2, [2, 0, 0, 0]),
        (objectives.grpo(level="sequence"), [0.1, -0.1], [1, 3], {}, -2, [-1, -1]),
        (objectives.grpo(level="sequence_token"), [0.1, -0.1], [1, 3], {}, -2, [-0.5, -1.5]),
    ],
)
def test_policy_losses(tensor, objective, log_ratio, advantages, fields, loss, gradient):
    actual, _, actual_gradient = one_row(tensor, objective, log_ratio, advantages, **fields)
    assert actual.item() == near(loss)
    assert actual_gradient == near(gradient)


def test_the_clip_flag(tensor):
    log_ratio = [math.log(ratio) for ratio in (1.5, 0.5, 0.5, 1.5)]
    _, metrics, _ = one_row(tensor, objectives.dapo(), log_ratio, [1, 1, -1, -1], "none")
    assert metrics["clip_ratio"].tolist() == [[1, 0, 1, 0]]


def test_the_kl_is_corrected_by_each_tokens_own_ratio(tensor):
    objective = objectives.gspo(beta=0.1, bias_corrected_kl=True)
    _, metrics, _ = one_row(tensor, objective, [1, -1], 1, ref_log_probs=[1, 0])
    assert metrics["kl"].item() == near(0.976)


def test_shifting_a_rollout():
    mask, segment_ids = torch.tensor([[0, 1, 1, 1, 1]]), torch.tensor([[1, 1, 1, 2, 2]])
    shifted = Rollout(mask, torch.arange(5)[None], segment_ids=segment_ids).shift()
    assert shifted.mask.tolist() == [[1, 1, 0, 1, 0]]
    assert shifted.advantages[shifted.mask].tolist() == [1, 2, 4]


def test_distillation_leaves_out_ignored_tokens(tensor):
    student, teacher = tensor([[0, 0], [0, 0]]), tensor([[0, 0], [0, 9]])
    objective = objectives.jsd(hard_weight=0.5)
    _, metrics = distillation_loss(student, teacher, torch.tensor([0, -100]), objective)
    assert [metrics["hard_loss"].item(), metrics["soft_loss"].item()] == near([math.log(2), 0])


@pytest.mark.parametrize(
    ("objective", "student", "teacher", "loss", "gradient"),
    [
        (objectives.jsd(), [-5, -5], [-5, -5, 3], 0, [0, 0]),
        (objectives.forward_kl(), [0, 0], [0, -INF], math.log(2), [-0.5, 0.5]),
        (objectives.jsd(), [0, -INF], [0, -INF], 0, [0, 0]),
        (objectives.tvd(), [0, 0], [0, -INF], 0.5, [-0.25, 0.25]),
    ],
)
def test_divergences(tensor, objective, student, teacher, loss, gradient):
    student = tensor([student]).requires_grad_()
    actual, _ = distillation_loss(student, tensor([teacher]), None, objective)
    assert actual.item() == near(loss)
    assert torch.autograd.grad(actual, student)[0][0].tolist() == near(gradient)


@pytest.mark.parametrize(
    ("probabilities", "indices", "teacher", "student"),
    [
        ([0.5], [1], [0.5, 0.5], [1 / 3, 2 / 3]),
        ([0.5, 0.4], [1, -1], [0.5, 0.5], [1 / 3, 2 / 3]),
        ([0.6, 0.2], [1, 7], [0.75, 0.25], [1 / 3, 2 / 3]),
        ([0.5, 0.3, 0.2], [2, 0, 1], [0.5, 0.3, 0.2], [1 / 3] * 3),
    ],
    ids=["the rest", "an absent entry", "past the vocabulary", "every token"],
)
def test_a_top_k_teachers_buckets(tensor, probabilities, indices, teacher, student):
    logits = tensor([[0, 0, 0]]).requires_grad_()
    top_k = TopKTeacher(tensor([probabilities]).log(), torch.tensor([indices]))
    loss, _ = distillation_loss(logits, top_k, None, objectives.forward_kl())
    expected = sum(p * math.log(p / q) for p, q in zip(teacher, student, strict=True))
    assert loss.item() == near(expected)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_a_top_k_teacher_keeps_its_remainder_where_the_student_bans_those_tokens(tensor):
    top_k = TopKTeacher(tensor([[0.6]]).log(), torch.tensor([[0]]))
    loss, _ = distillation_loss(tensor([[0, -INF]]), top_k, None, objectives.tvd())
    assert loss.item() == near(0.4)
