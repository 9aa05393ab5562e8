"""What each fusedjax function computes, in plain PyTorch and any dtype up to float64.

The functions take fusedjax's arguments, less those that only change how the work is done.
They hold whole logits and leave the gradients to autograd.
"""

from torch_ref import objectives, optim
from torch_ref.attention import attention
from torch_ref.experts import expert_load, grouped_matmul, load_balancing_loss, mixture_of_experts
from torch_ref.float8 import float8_dot_general
from torch_ref.gated import geglu, swiglu
from torch_ref.linear import lora_matmul, nf4_matmul, quantize_nf4
from torch_ref.losses.cross_entropy import cross_entropy, linear_cross_entropy
from torch_ref.losses.distillation import (
    Teacher,
    TopKTeacher,
    distillation_loss,
    linear_distillation_loss,
    linear_top_k,
)
from torch_ref.losses.head import Head
from torch_ref.losses.labels import shift_labels
from torch_ref.losses.linear_loss import linear_loss
from torch_ref.losses.log_probs import linear_log_probs, log_probs
from torch_ref.losses.policy import linear_policy_loss, policy_loss
from torch_ref.losses.preference import kto_loss, linear_preference_loss, preference_loss
from torch_ref.losses.rollout import Rollout, SequenceRatio, group_advantages, sampler_ratio
from torch_ref.losses.sample import linear_sample, sampling_probabilities
from torch_ref.mlp import gated_mlp
from torch_ref.norms import add_rms_norm, gated_rms_norm, group_norm, layer_norm, rms_norm
from torch_ref.packing import Packing, unpack
from torch_ref.recurrent import causal_conv1d, gated_delta_rule
from torch_ref.rope import rope

__all__ = [
    "Head",
    "Packing",
    "Rollout",
    "SequenceRatio",
    "Teacher",
    "TopKTeacher",
    "add_rms_norm",
    "attention",
    "causal_conv1d",
    "cross_entropy",
    "distillation_loss",
    "expert_load",
    "float8_dot_general",
    "gated_delta_rule",
    "gated_mlp",
    "gated_rms_norm",
    "geglu",
    "group_advantages",
    "group_norm",
    "grouped_matmul",
    "kto_loss",
    "layer_norm",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_loss",
    "linear_policy_loss",
    "linear_preference_loss",
    "linear_sample",
    "linear_top_k",
    "load_balancing_loss",
    "log_probs",
    "lora_matmul",
    "mixture_of_experts",
    "nf4_matmul",
    "objectives",
    "optim",
    "policy_loss",
    "preference_loss",
    "quantize_nf4",
    "rms_norm",
    "rope",
    "sampler_ratio",
    "sampling_probabilities",
    "shift_labels",
    "swiglu",
    "unpack",
]
