"""Experts, each run on every token."""

import torch
from torch import Tensor
from torch.nn import functional


def grouped_matmul(x: Tensor, kernel: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiplies each run of rows by its own matrix. Rows past the groups give 0."""
    *groups, rest = x.tensor_split(group_sizes.cumsum(0).tolist())
    products = [rows @ matrix for rows, matrix in zip(groups, kernel, strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), kernel.shape[2])])


def mixture_of_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Returns the weighted sum of each token's experts."""
    x = torch.where((expert_ids >= 0).any(-1, keepdim=True), x, 0)
    gate_up = gate_up if gate_up_lora is None else gate_up + torch.matmul(*gate_up_lora)
    down = down if down_lora is None else down + torch.matmul(*down_lora)
    total = 0 * x
    for expert in range(len(gate_up)):
        before = x @ gate_up[expert] + (0 if gate_up_bias is None else gate_up_bias[expert])
        gate, up = before.tensor_split(2, -1)
        if activation == "gpt_oss":
            gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
            opened = gate * torch.sigmoid(1.702 * gate)
        elif activation == "gelu":
            opened = functional.gelu(gate, approximate="tanh")
        else:
            opened = functional.silu(gate)
        output = (opened * up) @ down[expert] + (0 if down_bias is None else down_bias[expert])
        share = torch.where(expert_ids == expert, expert_weights, 0).sum(-1, keepdim=True)
        total = total + share * output
    return total


def expert_load(
    expert_ids: Tensor, num_experts: int, *, where: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Counts each expert's choices, and the tokens."""
    ids = expert_ids[_counted(expert_ids, where)]
    return ids[ids >= 0].bincount(minlength=num_experts), ids.new_tensor(len(ids))


def load_balancing_loss(
    router_logits: Tensor,
    expert_ids: Tensor,
    *,
    where: Tensor | None = None,
    load: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Returns the experts' count times the sum of each one's choices a token by its probability."""
    experts = router_logits.shape[-1]
    choices, tokens = load or expert_load(expert_ids, experts, where=where)
    probabilities = router_logits[_counted(expert_ids, where)].softmax(-1)
    return experts * (choices * probabilities.sum(0)).sum() / tokens.clamp(min=1) ** 2


def _counted(expert_ids: Tensor, where: Tensor | None) -> Tensor:
    has_expert = (expert_ids >= 0).any(-1)
    return has_expert if where is None else has_expert & (where != 0)
