"""Fused Triton kernels for training language models in JAX and Flax."""

from typing import TYPE_CHECKING

from fusedjax import objectives as objectives
from fusedjax import parallel as parallel
from fusedjax._base.axes import Axes as Axes
from fusedjax.losses.cross_entropy import cross_entropy as cross_entropy
from fusedjax.losses.cross_entropy import linear_cross_entropy as linear_cross_entropy
from fusedjax.losses.distillation.loss import Teacher as Teacher
from fusedjax.losses.distillation.loss import distillation_loss as distillation_loss
from fusedjax.losses.distillation.loss import linear_distillation_loss as linear_distillation_loss
from fusedjax.losses.distillation.top_k import TopKTeacher as TopKTeacher
from fusedjax.losses.distillation.top_k import linear_top_k as linear_top_k
from fusedjax.losses.head import Head as Head
from fusedjax.losses.labels import shift_labels as shift_labels
from fusedjax.losses.linear_log_probs import linear_log_probs as linear_log_probs
from fusedjax.losses.linear_loss import linear_loss as linear_loss
from fusedjax.losses.linear_sample import linear_sample as linear_sample
from fusedjax.losses.policy.corrections import group_advantages as group_advantages
from fusedjax.losses.policy.corrections import sampler_ratio as sampler_ratio
from fusedjax.losses.policy.loss import linear_policy_loss as linear_policy_loss
from fusedjax.losses.policy.loss import policy_loss as policy_loss
from fusedjax.losses.policy.rollout import Rollout as Rollout
from fusedjax.losses.policy.sequence_ratio import SequenceRatio as SequenceRatio
from fusedjax.losses.preference.kto import kto_loss as kto_loss
from fusedjax.losses.preference.loss import linear_preference_loss as linear_preference_loss
from fusedjax.losses.preference.loss import preference_loss as preference_loss
from fusedjax.ops.attention.api import attention as attention
from fusedjax.ops.causal_conv.api import causal_conv1d as causal_conv1d
from fusedjax.ops.delta_rule.api import gated_delta_rule as gated_delta_rule
from fusedjax.ops.gated.api import geglu as geglu
from fusedjax.ops.gated.api import swiglu as swiglu
from fusedjax.ops.group_norm.api import group_norm as group_norm
from fusedjax.ops.linear.api import lora_matmul as lora_matmul
from fusedjax.ops.linear.api import nf4_matmul as nf4_matmul
from fusedjax.ops.linear.dot_general import float8_dot_general as float8_dot_general
from fusedjax.ops.linear.nf4 import NF4 as NF4
from fusedjax.ops.linear.nf4 import quantize_nf4 as quantize_nf4
from fusedjax.ops.log_probs.api import log_probs as log_probs
from fusedjax.ops.mlp.api import gated_mlp as gated_mlp
from fusedjax.ops.moe.api import grouped_matmul as grouped_matmul
from fusedjax.ops.moe.api import mixture_of_experts as mixture_of_experts
from fusedjax.ops.moe.balance import expert_load as expert_load
from fusedjax.ops.moe.balance import load_balancing_loss as load_balancing_loss
from fusedjax.ops.packing.api import Packing as Packing
from fusedjax.ops.packing.api import pack as pack
from fusedjax.ops.rope.api import rope as rope
from fusedjax.ops.row_norm.api import add_rms_norm as add_rms_norm
from fusedjax.ops.row_norm.api import gated_rms_norm as gated_rms_norm
from fusedjax.ops.row_norm.api import layer_norm as layer_norm
from fusedjax.ops.row_norm.api import rms_norm as rms_norm

# `import *` must leave out the other subpackages, since our `nnx` would hide Flax's.
# Type checkers cannot read a computed list, and go by each `as` above.
if not TYPE_CHECKING:
    __all__ = ["objectives", "parallel", *(name for name in dir() if callable(globals()[name]))]
