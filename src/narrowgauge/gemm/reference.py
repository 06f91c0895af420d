"""The PyTorch form of `linear`."""

import torch

from ..formats.fp8_tensor import FP8Tensor
from .checks import Weight, check_kinds, check_linear
from .epilogue import Epilogue
from .fp8.linear import quantizes, rounded
from .plain import product


def linear(
    x: torch.Tensor,
    w: Weight,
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
    values = rounded(x) if isinstance(w, FP8Tensor) and quantizes(x, inputs) else x
    result = epilogue.apply(product(values, w.dequantize()), bias, residual).to(x.dtype)
    return result if out is None else out.copy_(result)
