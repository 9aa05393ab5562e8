"""The objectives, under fusedjax's names. None checks its arguments."""

from torch_ref.objectives._distillation import (
    cosine,
    distillation,
    forward_kl,
    jsd,
    reverse_kl,
    tvd,
)
from torch_ref.objectives._policy import (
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
from torch_ref.objectives._preference import cpo, dpo, orpo, simpo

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
