"""Experts, each run on every token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_ref.float8 import float8_by_group


def grouped_matmul(
    x: Tensor, kernel: Tensor, group_sizes: Tensor, *, matmul_dtype: Any = None
) -> Tensor:
    """Multiplies each run of rows by its own matrix. Rows past the groups give 0."""
    *groups, rest = x.tensor_split(group_sizes.cumsum(0).tolist())
    if matmul_dtype is None:
        products = [rows @ matrix for rows, matrix in zip(groups, kernel, strict=True)]
    else:
        products = [float8_by_group(torch.cat(groups), kernel, group_sizes.tolist())]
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
    matmul_dtype: Any = None,
) -> Tensor:
    """Returns the weighted sum of each token's experts. Any `matmul_dtype` means float8."""
    if matmul_dtype is not None:
        layers = (gate_up, gate_up_lora, gate_up_bias), (down, down_lora, down_bias)
        return _in_float8(x, expert_ids, expert_weights, activation, *layers)
    x = torch.where((expert_ids >= 0).any(-1, keepdim=True), x, 0)
    gate_up = gate_up if gate_up_lora is None else gate_up + torch.matmul(*gate_up_lora)
    down = down if down_lora is None else down + torch.matmul(*down_lora)
    total = 0 * x
    for expert in range(len(gate_up)):
        before = x @ gate_up[expert] + (0 if gate_up_bias is None else gate_up_bias[expert])
        output = _gated(activation, before) @ down[expert]
        output = output + (0 if down_bias is None else down_bias[expert])
        share = torch.where(expert_ids == expert, expert_weights, 0).sum(-1, keepdim=True)
        total = total + share * output
    return total


def _gated(activation: str, before: Tensor) -> Tensor:
    gate, up = before.tensor_split(2, -1)
    if activation == "gpt_oss":
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    if activation == "gelu":
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up


def _in_float8(
    x: Tensor, ids: Tensor, weights: Tensor, activation: str, first: Any, second: Any
) -> Tensor:
    """Each choice is a row, which is rounded after the router's weight has multiplied it."""
    experts, choices = ids.flatten().sort()
    experts, choices = experts[experts >= 0], choices[experts >= 0]
    tokens, shares = choices // ids.shape[-1], weights.flatten()[choices, None]
    sizes = experts.bincount(minlength=len(first[0]))

    def project(rows: Tensor, layer: Any, share: Any) -> Tensor:
        stack, lora, bias = layer
        total = float8_by_group(rows, stack, sizes.tolist())
        total = total + (0 if lora is None else grouped_matmul(rows, lora[0] @ lora[1], sizes))
        return total + (0 if bias is None else share * bias[experts])

    rows = x.reshape(-1, x.shape[-1])
    after = _gated(activation, project(rows[tokens], first, 1)) * shares
    total = torch.zeros_like(rows).index_add(0, tokens, project(after, second, shares))
    return total.reshape(x.shape)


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
