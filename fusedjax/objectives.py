"""What the policy, distillation and preference losses optimise. Each is a small pytree."""

from fusedjax.losses.distillation.aliases import (
    cosine,
    distillation,
    forward_kl,
    jsd,
    reverse_kl,
    tvd,
)
from fusedjax.losses.policy.aliases import (
    bnpo,
    cispo,
    dapo,
    dr_grpo,
    grpo,
    gspo,
    luspo,
    policy,
    sapo,
    vespo,
)
from fusedjax.losses.preference.aliases import cpo, dpo, orpo, simpo

__all__ = [
    "bnpo",
    "cispo",
    "cosine",
    "cpo",
    "dapo",
    "distillation",
    "dpo",
    "dr_grpo",
    "forward_kl",
    "grpo",
    "gspo",
    "jsd",
    "luspo",
    "orpo",
    "policy",
    "reverse_kl",
    "sapo",
    "simpo",
    "tvd",
    "vespo",
]
