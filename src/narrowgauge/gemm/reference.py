"""The PyTorch form of `linear`."""

from contextlib import nullcontext

import torch

from ..formats.int_weight import IntWeight
from .checks import check_kinds, check_linear
from .epilogue import Epilogue


def linear(
    x: torch.Tensor,
    w: IntWeight,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
    combine: str = "add",
    post: str | None = None,
    inputs: str = "auto",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`narrowgauge.linear` on the dense fp32 weight, on any device and regardless of autocast."""
    epilogue = Epilogue(activation, gated, combine, post)
    check_kinds(x, w, bias, residual, out, inputs)
    check_linear(x, w, bias, residual, out, epilogue)
    kind = x.device.type
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
        result = epilogue.apply(x.float() @ w.dequantize().T, bias, residual).to(x.dtype)
    return result if out is None else out.copy_(result)
