"""The PyTorch forms of `permute`, `combine` and `moe`."""

from math import prod

import torch

from ..formats.splits import spans
from ..gemm.checks import Weight
from ..gemm.epilogue import Epilogue
from ..gemm.fp8.linear import rounded
from ..gemm.plain import product
from . import checks
from .checks import Routing

Optional = torch.Tensor | None


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


def sort(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """The memory of a `Routing`."""
    keys = ids.flatten().long().where((ids.flatten() >= 0) & (ids.flatten() < experts), experts)
    ordered, slots = keys.sort(stable=True)
    counts = keys.new_zeros(experts + 1).index_add_(0, keys, torch.ones_like(keys))
    return torch.cat([counts[:-1], slots.where(ordered < experts, -1), slots.argsort().where(keys < experts, -1)]).int()


def _taken(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Zeros where the index is -1."""
    return rows[index].masked_fill((index < 0)[..., None], 0)


def spread(x: torch.Tensor, slots: torch.Tensor, weights: Optional, y: Optional) -> tuple[torch.Tensor, torch.Tensor]:
    rows = _taken(x, slots // max(len(slots) // max(len(x), 1), 1)).float()
    dots = rows.new_empty(0) if y is None else (rows * y).sum(1).masked_fill(slots < 0, 0)
    return (rows if weights is None else rows * _taken(weights.reshape(-1, 1), slots)).to(x.dtype), dots


def weighted_sum(y: torch.Tensor, rows: torch.Tensor, weights: Optional) -> torch.Tensor:
    terms = _taken(y, rows).float()
    return (terms if weights is None else terms * weights.masked_fill(rows < 0, 0)[..., None]).sum(-2).to(y.dtype)


def permute(x: torch.Tensor, expert_ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, Routing]:
    """`narrowgauge.permute` on any device."""
    experts = checks.check_permute(x, expert_ids, experts)
    routing = Routing.of(sort(expert_ids, experts), expert_ids, experts)
    return spread(as_matrix(x), routing.slots, None, None)[0], routing


def combine(y: torch.Tensor, routing: Routing, expert_weights: Optional = None) -> torch.Tensor:
    """`narrowgauge.combine` on any device."""
    checks.check_combine(y, routing, expert_weights)
    return weighted_sum(y, routing.rows, expert_weights)


def moe(
    x: torch.Tensor, gate_up: Weight, down: Weight, expert_ids: torch.Tensor, expert_weights: torch.Tensor, *,
    activation: str | None = "silu", inputs: str = "auto", out: Optional = None,
) -> torch.Tensor:  # fmt: skip
    """`narrowgauge.moe` on the dense fp32 experts, on any device. It waits for the ids. "auto" leaves inputs alone."""
    checks.check_weights(gate_up, down)
    checks.check_moe(x, gate_up, down, expert_ids, expert_weights, activation, inputs, out)
    rows, routing = permute(x, expert_ids, down.shape[0])
    y, counts = torch.zeros_like(rows), routing.splits.tolist()
    narrowed = rounded if inputs == "fp8" else torch.Tensor.float
    for expert, own in enumerate(spans(counts)):
        if counts[expert]:
            first, second = (weight[expert].dequantize() for weight in (gate_up, down))
            inner = Epilogue(activation, True).apply(product(narrowed(rows[own]), first), None, None).to(x.dtype)
            y[own] = product(narrowed(inner), second).to(x.dtype)
    result = combine(y, routing, expert_weights)
    return result if out is None else out.copy_(result)
