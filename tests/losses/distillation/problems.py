"""A random student and teacher, and every distillation objective."""

import numpy as np

from tests.losses.head.problems import make_problem

OBJECTIVES = {
    "jsd": ("jsd", {"beta": 0.3}),
    "forward_kl": ("forward_kl", {}),
    "reverse_kl": ("reverse_kl", {}),
    "tvd": ("tvd", {}),
    "cosine": ("cosine", {}),
    "own": (
        "distillation",
        {"divergence_fn": lambda student, teacher: ((student - teacher / 2) ** 2).mean(-1)},
    ),
}
WITH_LABELS = {"hard_weight": 0.3, "soft_weight": 2.0, "temperature": 1.7}


def make_objective(lib, name, **changes):
    constructor, options = OBJECTIVES[name]
    return getattr(lib.objectives, constructor)(**options | changes)


def make_distillation_problem(dtype=np.float32, vocab=300, teacher_vocab=300, **sizes):
    """Returns the student's inputs, and the rest. The teacher is NaN where nothing counts."""
    inputs, constants = make_problem(dtype, vocab=vocab, **sizes)
    teacher, _ = make_problem(dtype, vocab=teacher_vocab, **sizes | {"features": 24, "seed": 1})
    teacher["hidden"][~constants["where"]] = np.nan
    return inputs, constants | {"teacher": teacher}


def as_logits(problem):
    def logits(arrays):
        product = arrays["hidden"].astype(float) @ arrays["kernel"].astype(float)
        return product.astype(arrays["hidden"].dtype)

    inputs, constants = problem
    return {"logits": logits(inputs)}, constants | {"teacher": logits(constants["teacher"])}
