"""What each fusedjax function computes, in plain PyTorch and any dtype up to float64.

The functions take fusedjax's arguments, less those that only change how the work is done.
They hold whole logits and leave the gradients to autograd.
"""

from torch_ref import objectives as objectives
from torch_ref import optim as optim
from torch_ref.attention import attention as attention
from torch_ref.experts import expert_load as expert_load
from torch_ref.experts import grouped_matmul as grouped_matmul
from torch_ref.experts import load_balancing_loss as load_balancing_loss
from torch_ref.experts import mixture_of_experts as mixture_of_experts
from torch_ref.float8 import float8_dot_general as float8_dot_general
from torch_ref.gated import geglu as geglu
from torch_ref.gated import swiglu as swiglu
from torch_ref.linear import lora_matmul as lora_matmul
from torch_ref.linear import nf4_matmul as nf4_matmul
from torch_ref.linear import quantize_nf4 as quantize_nf4
from torch_ref.losses.cross_entropy import cross_entropy as cross_entropy
from torch_ref.losses.cross_entropy import linear_cross_entropy as linear_cross_entropy
from torch_ref.losses.distillation import Teacher as Teacher
from torch_ref.losses.distillation import TopKTeacher as TopKTeacher
from torch_ref.losses.distillation import distillation_loss as distillation_loss
from torch_ref.losses.distillation import linear_distillation_loss as linear_distillation_loss
from torch_ref.losses.distillation import linear_top_k as linear_top_k
from torch_ref.losses.head import Head as Head
from torch_ref.losses.labels import shift_labels as shift_labels
from torch_ref.losses.linear_loss import linear_loss as linear_loss
from torch_ref.losses.log_probs import linear_log_probs as linear_log_probs
from torch_ref.losses.log_probs import log_probs as log_probs
from torch_ref.losses.policy import linear_policy_loss as linear_policy_loss
from torch_ref.losses.policy import policy_loss as policy_loss
from torch_ref.losses.preference import kto_loss as kto_loss
from torch_ref.losses.preference import linear_preference_loss as linear_preference_loss
from torch_ref.losses.preference import preference_loss as preference_loss
from torch_ref.losses.rollout import Rollout as Rollout
from torch_ref.losses.rollout import SequenceRatio as SequenceRatio
from torch_ref.losses.rollout import group_advantages as group_advantages
from torch_ref.losses.rollout import sampler_ratio as sampler_ratio
from torch_ref.losses.sample import linear_sample as linear_sample
from torch_ref.losses.sample import sampling_probabilities as sampling_probabilities
from torch_ref.mlp import gated_mlp as gated_mlp
from torch_ref.norms import add_rms_norm as add_rms_norm
from torch_ref.norms import gated_rms_norm as gated_rms_norm
from torch_ref.norms import group_norm as group_norm
from torch_ref.norms import layer_norm as layer_norm
from torch_ref.norms import rms_norm as rms_norm
from torch_ref.packing import Packing as Packing
from torch_ref.packing import unpack as unpack
from torch_ref.recurrent import causal_conv1d as causal_conv1d
from torch_ref.recurrent import gated_delta_rule as gated_delta_rule
from torch_ref.rope import rope as rope
