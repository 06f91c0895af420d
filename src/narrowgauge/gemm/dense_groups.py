"""Grouped products of dense matrices, which PyTorch makes. `counts` are within bounds, and later rows add nothing."""

import torch
import torch.nn.functional as F

from ..formats.splits import spans
from ..runtime import card as cards
from .plain import product

MOST_NATIVE_GROUPS = 1023  # that PyTorch's grouped product takes


def _is_native(rows: torch.Tensor, counts: torch.Tensor) -> bool:
    fits = rows.numel() > 0 and len(counts) <= MOST_NATIVE_GROUPS
    return rows.is_cuda and fits and cards.card(rows.device.index).hopper


def _aligned(matrices: torch.Tensor, axes: int = 1) -> torch.Tensor:
    """In bf16, with the last `axes` padded to 16 bytes."""
    padding = [amount for size in matrices.shape[: -axes - 1 : -1] for amount in (0, -size % 8)]
    matrices = matrices.bfloat16()
    if any(padding):
        return F.pad(matrices, padding).contiguous()
    return matrices.clone(memory_format=torch.contiguous_format) if matrices.data_ptr() % 16 else matrices.contiguous()


def real_rows(rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """A column that says which belong to a group."""
    return torch.arange(len(rows), device=rows.device)[:, None] < counts.sum()


def multiply_groups(rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor, transposed: bool) -> torch.Tensor:
    """Each group's rows times its weight, or that `transposed`. It is bf16 where that is native, or else fp32."""
    width = weights.shape[1 if transposed else 2]
    if _is_native(rows, counts):
        right = _aligned(weights, 2)
        result = F.grouped_mm(
            _aligned(rows), right.mT if transposed else right, offs=counts.cumsum(0, dtype=torch.int32)
        )
        return result[:, :width].masked_fill_(~real_rows(rows, counts), 0)
    result = rows.new_zeros(len(rows), width, dtype=torch.float32)
    for weight, own in zip(weights, spans(counts.tolist()), strict=True):
        result[own] = product(rows[own], (weight if transposed else weight.T).float())
    return result


def outer_groups(left: torch.Tensor, right: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """left.T @ right over each group's rows."""
    if _is_native(left, counts):
        result = F.grouped_mm(_aligned(left).T, _aligned(right), offs=counts.cumsum(0, dtype=torch.int32))
        return result[:, : left.shape[1], : right.shape[1]]
    return torch.stack([product(left[own].T, right[own].T.float()) for own in spans(counts.tolist())])
