"""Fused Triton kernels for training language models in JAX and Flax."""

from fusedjax import objectives, parallel
from fusedjax._base.axes import Axes
from fusedjax.losses.cross_entropy import cross_entropy, linear_cross_entropy
from fusedjax.losses.distillation.loss import Teacher, distillation_loss, linear_distillation_loss
from fusedjax.losses.distillation.top_k import TopKTeacher, linear_top_k
from fusedjax.losses.head import Head
from fusedjax.losses.labels import shift_labels
from fusedjax.losses.linear_log_probs import linear_log_probs
from fusedjax.losses.linear_loss import linear_loss
from fusedjax.losses.linear_sample import linear_sample
from fusedjax.losses.policy.corrections import group_advantages, sampler_ratio
from fusedjax.losses.policy.loss import linear_policy_loss, policy_loss
from fusedjax.losses.policy.rollout import Rollout
from fusedjax.losses.policy.sequence_ratio import SequenceRatio
from fusedjax.losses.preference.kto import kto_loss
from fusedjax.losses.preference.loss import linear_preference_loss, preference_loss
from fusedjax.ops.attention.api import attention
from fusedjax.ops.causal_conv.api import causal_conv1d
from fusedjax.ops.delta_rule.api import gated_delta_rule
from fusedjax.ops.gated.api import geglu, swiglu
from fusedjax.ops.group_norm.api import group_norm
from fusedjax.ops.linear.api import lora_matmul, nf4_matmul
from fusedjax.ops.linear.dot_general import float8_dot_general
from fusedjax.ops.linear.nf4 import NF4, quantize_nf4
from fusedjax.ops.log_probs.api import log_probs
from fusedjax.ops.mlp.api import gated_mlp
from fusedjax.ops.moe.api import grouped_matmul, mixture_of_experts
from fusedjax.ops.moe.balance import expert_load, load_balancing_loss
from fusedjax.ops.packing.api import Packing, pack
from fusedjax.ops.rope.api import rope
from fusedjax.ops.row_norm.api import add_rms_norm, gated_rms_norm, layer_norm, rms_norm

__all__ = [
    "NF4",
    "Axes",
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
    "pack",
    "parallel",
    "policy_loss",
    "preference_loss",
    "quantize_nf4",
    "rms_norm",
    "rope",
    "sampler_ratio",
    "shift_labels",
    "swiglu",
]
