"""Each bad argument or combination raises at trace time, and says what is wrong."""

import jax
import numpy as np
import pytest

import fusedjax
from fusedjax import Rollout, Teacher, TopKTeacher, objectives

ROWS, PAIRS = np.ones((2, 3), np.float32), np.ones((1, 2, 3), np.float32)
HIDDEN, KERNEL = np.ones((2, 3, 4), np.float32), np.ones((4, 5), np.float32)
IDS = np.ones((2, 3), np.int32)
STORED = TopKTeacher(HIDDEN, HIDDEN.astype(int), 2.0)
GRPO, DPO, JSD = objectives.grpo(), objectives.dpo(), objectives.jsd()


def policy(objective=GRPO, options=(), **fields):
    rollout = Rollout(**{"mask": ROWS, "advantages": ROWS[:, 0], **fields})
    return fusedjax.policy_loss(ROWS, rollout, objective, **dict(options))


def linear_policy(**options):
    return fusedjax.linear_policy_loss(HIDDEN, KERNEL, IDS, Rollout(ROWS, ROWS), GRPO, **options)


def distil(teacher, objective=JSD):
    return fusedjax.linear_distillation_loss(HIDDEN, KERNEL, teacher, None, objective)


def prefer(objective=DPO, log_probs=PAIRS, **options):
    return fusedjax.preference_loss(log_probs, log_probs, objective, **options)


CASES = {
    "rollout needs `ref_log_probs`": lambda: policy(objectives.grpo(beta=0.1)),
    "so `advantages` must have one value a token": lambda: policy(segment_ids=IDS),
    "so `sampler_ratio` must": lambda: policy(
        advantages=ROWS, sampler_ratio=ROWS[:, :1], segment_ids=IDS
    ),
    "`advantages` must have one value a row": lambda: policy(advantages=ROWS[0]),
    "`advantages` must be an array": lambda: policy(advantages=None),
    "`old_log_probs` must have the shape of `mask`": lambda: policy(old_log_probs=ROWS[:, 1:]),
    "`rollout.mask` must have the shape of `log_probs`": lambda: policy(mask=ROWS[:, 1:]),
    "needs `entropy`": lambda: policy(objectives.grpo(entropy_coef=0.1)),
    "must be a policy objective.*Received function": lambda: policy(objectives.grpo),
    "`rollout` must be a `Rollout": lambda: fusedjax.policy_loss(ROWS, GRPO, GRPO),
    "one term for each token": lambda: policy(objectives.policy(lambda x, _: x.sum())),
    'needs reduction="mean"': lambda: policy(options={"reduction": "sum", "denominator": 2}),
    "`implementation` must be one of": lambda: policy(options={"implementation": "cuda"}),
    "`temperature` must be finite and above 0": lambda: linear_policy(temperature=0),
    "has no option 'epsilon'": lambda: objectives.grpo(epsilon=0.1),
    "has no option 'level'": lambda: objectives.vespo(level="token"),
    "`level` must be one of": lambda: objectives.grpo(level="seq"),
    "`kl_estimator` must be one of": lambda: objectives.grpo(kl_estimator="k4"),
    "`beta` must be finite and at least 0": lambda: objectives.dapo(beta=-1),
    "`temperature_pos` must be finite and above 0": lambda: objectives.sapo(0),
    "`top_entropy_quantile` must be between": lambda: objectives.grpo(top_entropy_quantile=20),
    "`term_fn` must be a function": lambda: objectives.policy("grpo"),
    "`mode` must be one of": lambda: fusedjax.sampler_ratio(ROWS, ROWS, ROWS, mode="token"),
    "`low` must be at most `high`": lambda: fusedjax.sampler_ratio(ROWS, ROWS, ROWS, low=4),
    "rounds one model out of the mixture": lambda: objectives.jsd(1e-9),
    "is a group of one": lambda: fusedjax.group_advantages(ROWS[:, :1]),
    "multiple of group_size=2": lambda: fusedjax.group_advantages(ROWS, group_size=2),
    "`log_probs` must hold pairs": lambda: prefer(log_probs=ROWS),
    "`hidden` must hold pairs": lambda: fusedjax.linear_preference_loss(HIDDEN, KERNEL, IDS, DPO),
    "so it needs `ref_log_probs`": prefer,
    "have no reference model": lambda: prefer(objectives.orpo(), ref_log_probs=PAIRS),
    "or each row's sum": lambda: prefer(ref_log_probs=ROWS),
    "must be a preference objective": lambda: prefer(GRPO),
    "`loss_type` must be one of": lambda: objectives.dpo(loss_type="aot"),
    "`label_smoothing` is for the types": lambda: objectives.dpo(0.1, "hinge", 0.1),
    "must be below 0.5": lambda: objectives.dpo(0.1, "robust", 0.5),
    "must be above 0 and below 1": lambda: objectives.dpo(loss_type="exo_pair"),
    "one flag for each row": lambda: fusedjax.kto_loss(ROWS, ROWS, ROWS, ref_log_probs=ROWS),
    "`temperature` must be finite and above": lambda: objectives.jsd(temperature=0),
    "`beta` must be between 0 and 1": lambda: objectives.jsd(2),
    "must be a Python number": lambda: jax.jit(objectives.jsd)(0.5),
    "or there is no loss": lambda: objectives.tvd(soft_weight=0),
    "needs `labels`": lambda: distil(Teacher(HIDDEN, KERNEL), objectives.jsd(hard_weight=1)),
    "`teacher` must be a `Teacher": lambda: distil((HIDDEN, KERNEL)),
    "`teacher.hidden` must have a row for each": lambda: distil(Teacher(HIDDEN[:1], KERNEL)),
    "`teacher_logits` must have a row": lambda: fusedjax.distillation_loss(HIDDEN, ROWS, IDS, JSD),
    "the objective's temperature.*2 and 1": lambda: distil(STORED),
    "holds none": lambda: distil(STORED, objectives.cosine(temperature=2)),
    "`teacher.tail_log_prob` must have the shape": lambda: distil(
        TopKTeacher(HIDDEN, HIDDEN.astype(int), tail_log_prob=ROWS)
    ),
    "`teacher.indices` must have the shape": lambda: distil(TopKTeacher(HIDDEN, IDS)),
    "`divergence_fn` must return one loss": lambda: distil(
        Teacher(HIDDEN, KERNEL), objectives.distillation(lambda own, other: own - other)
    ),
    "`k` must be from 1 to": lambda: fusedjax.linear_top_k(HIDDEN, KERNEL, 6),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(CASES[message])


def test_a_python_zero_turns_a_term_off():
    objective = objectives.grpo(beta=0, entropy_coef=0.0, top_entropy_quantile=1)
    assert objective == GRPO
    assert "kl" not in policy(objective)[1]
