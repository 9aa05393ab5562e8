"""Random rollouts, far enough off-policy that clipping happens on both sides."""

import numpy as np
import torch

import torch_ref
from tests.losses.head.problems import make_problem

SHAPE = (4, 19)
FIELDS = ("old_log_probs", "ref_log_probs", "sampler_ratio", "segment_ids", "sampler_log_probs")
SEGMENTS = np.array(
    [
        [1] * 7 + [2] * 1 + [3] * 11,
        [3] * 5 + [1] * 6 + [3] * 4 + [0] * 4,  # The row before ends in 3, and 3 comes back.
        [0] * 3 + [1] * 9 + [2] * 7,
        [1] * 12 + [2] * 7,
    ],
    np.int32,
)

# Each objective, and the options that change how it is worked out.
OBJECTIVES = {
    "grpo": ("grpo", {"beta": 0.1}),
    "two_sided": ("bnpo", {"epsilon_low": 0.1, "epsilon_high": 0.28, "delta": 1.6}),
    "low_delta": ("dapo", {"delta": 1.1, "beta": 0.1, "kl_estimator": "k1"}),
    "dr_grpo": ("dr_grpo", {"max_completion_length": 32, "beta": 0.1, "kl_estimator": "k2"}),
    "gspo": ("gspo", {"beta": 0.1, "bias_corrected_kl": True}),
    "gspo_token": ("grpo", {"level": "sequence_token"}),
    "luspo": ("luspo", {"level": "sequence", "entropy_coef": 0.05}),
    "cispo": ("cispo", {"max_ratio": 1.5, "off_policy_threshold": 0.1}),
    "cispo_sequence": ("cispo", {"max_ratio": 1.2, "level": "sequence"}),
    "sapo": ("sapo", {"entropy_coef": 0.05}),
    "sapo_sequence": ("sapo", {"level": "sequence", "temperature_neg": 2.0}),
    "vespo": ("vespo", {"beta": 0.1}),
    "entropy_mask": ("dapo", {"top_entropy_quantile": 0.4, "entropy_coef": 0.05, "beta": 0.1}),
    "own": (
        "policy",
        {
            "term_fn": lambda log_probs, rollout: (
                rollout.advantages * (log_probs - rollout.old_log_probs - 1) ** 2
            ),
            "aggregation": "sequence_mean",
            "beta": 0.1,
        },
    ),
}


def make_objective(lib, name, **changes):
    constructor, options = OBJECTIVES[name]
    return getattr(lib.objectives, constructor)(**options | changes)


def make_rollout(lib, fields):
    return lib.Rollout(fields["mask"], fields["advantages"], *map(fields.get, FIELDS))


def make_policy_problem(
    dtype=np.float32, *, is_packed=False, shape=SHAPE, temperature=1.0, seed=0, **sizes
):
    """Returns the head's inputs, the labels, and a rollout's fields, with NaN where none counts."""
    inputs, _ = make_problem(dtype, shape=shape, seed=seed, **{"vocab": 131, **sizes})
    rng = np.random.default_rng(seed)
    labels = rng.integers(inputs["bias"].size, size=shape).astype(np.int32)
    mask = rng.random(shape) < 0.8
    if shape == SHAPE:
        mask[0], mask[3, 12:] = True, False  # A full row, and an empty sequence if they are packed.
        mask[2] &= is_packed  # An empty row if they are not.
    hidden, kernel, bias = (torch.tensor(each.astype(float)) for each in inputs.values())
    head = torch_ref.Head(kernel, bias)
    log_probs = torch_ref.linear_log_probs(
        hidden, head, torch.tensor(labels), temperature=temperature
    ).numpy()

    def near(spread):
        return log_probs + spread * rng.standard_normal(shape)

    # Each row drifts one way, so that sequences' ratios leave the bounds too.
    rows = np.arange(shape[0])
    fields = {
        "old_log_probs": near(0.4) + np.array([-0.3, 0.0, 0.02, 0.3])[rows % 4, None],
        # Not centred, or the mean of `k1` would be rounding noise.
        "ref_log_probs": near(0.5) - 0.7,
        "advantages": np.array([1.3, -0.7, 0.4, -1.1])[rows % 4],
        "sampler_ratio": rng.uniform(0.5, 1.5, shape[:1]),
    }
    if is_packed:
        fields["advantages"] = rng.standard_normal(shape)
        fields["sampler_ratio"] = rng.uniform(0.8, 1.2, shape) * (rng.random(shape) < 0.9)
        fields["sampler_log_probs"] = np.where(rng.random(shape) < 0.1, np.nan, near(0.5))
    wide = np.promote_types(dtype, np.float32)
    fields = {
        name: (np.where(mask, each, np.nan) if each.ndim == 2 else each).astype(wide)
        for name, each in fields.items()
    }
    fields |= {"mask": mask} | ({"segment_ids": SEGMENTS} if is_packed else {})
    return inputs, {"labels": np.where(mask, labels, -100), "fields": fields}, log_probs
