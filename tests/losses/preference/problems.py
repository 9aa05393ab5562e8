"""Random pairs, and every preference objective."""

import numpy as np
import torch

import torch_ref
from tests.losses.head.problems import make_problem

_PLAIN = ("sigmoid", "hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
OBJECTIVES = {
    **{name: ("dpo", {"beta": 0.3, "loss_type": name}) for name in _PLAIN},
    "discopop": ("dpo", {"beta": 0.3, "loss_type": "discopop", "discopop_tau": 0.5}),
    "robust": ("dpo", {"beta": 0.3, "loss_type": "robust", "label_smoothing": 0.1}),
    "exo_pair": ("dpo", {"beta": 0.3, "loss_type": "exo_pair", "label_smoothing": 0.1}),
    "conservative": ("dpo", {"beta": 0.3, "label_smoothing": 0.1, "nll_weight": 0.2}),
    "orpo": ("orpo", {"beta": 2.0, "nll_weight": 0.3}),
    "simpo": ("simpo", {"beta": 2.0, "gamma": 0.7, "label_smoothing": 0.1}),
    "cpo": ("cpo", {}),
}


def objective_and_reference(lib, name, reference):
    constructor, options = OBJECTIVES[name]
    objective = getattr(lib.objectives, constructor)(**options)
    return {"objective": objective, "ref_log_probs": reference if constructor == "dpo" else None}


def make_preference_problem(dtype=np.float32, *, shape=(5, 2, 11), seed=0, **sizes):
    """Returns the head's inputs, the rest, and the log-probabilities. NaN fills what is masked."""
    inputs, _ = make_problem(dtype, shape=shape, seed=seed, **{"vocab": 131, **sizes})
    rng = np.random.default_rng(seed)
    labels = rng.integers(inputs["bias"].size, size=shape).astype(np.int32)
    mask = rng.random(shape) < 0.7
    mask[..., -1] = True
    if shape == (5, 2, 11):
        mask[0], mask[2] = True, False  # A full pair, and one of padding.
    hidden, kernel, bias = (torch.tensor(each.astype(float)) for each in inputs.values())
    head = torch_ref.Head(kernel, bias)
    log_probs = torch_ref.linear_log_probs(hidden, head, torch.tensor(labels)).numpy()
    # Both rows' rewards have one sign, or their means would be rounding noise.
    reference = log_probs + rng.standard_normal(shape) - np.array([[1.0], [0.5]])
    wide = np.promote_types(dtype, np.float32)
    log_probs, reference = (np.where(mask, x, np.nan).astype(wide) for x in (log_probs, reference))
    return inputs, {"labels": labels, "mask": mask, "reference": reference}, log_probs
