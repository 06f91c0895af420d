"""`linear` where there is no NVIDIA GPU."""

import torch

from ..formats.int_weight import IntWeight
from .epilogue import Epilogue


def linear(
    x: torch.Tensor,
    weight: IntWeight,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    epilogue: Epilogue,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The arguments are checked. `x` has any leading dimensions, and the result has `dtype`."""
    return epilogue.apply(x.float() @ weight.dequantize().T, bias, residual).to(dtype)
