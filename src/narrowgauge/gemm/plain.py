"""Products that PyTorch makes."""

from contextlib import nullcontext

import torch


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x @ weight.mT in fp32, regardless of autocast."""
    kind = x.device.type
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
        return x.float() @ weight.mT


def wide_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Of 16-bit matrices on a GPU, in fp32. With `out`, autocast leaves it alone."""
    sums = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    return torch.mm(left, right, torch.float32, out=sums)
