"""`linear`."""

import torch

from ..runtime.tracing import needs_dispatcher
from . import dispatch, ops
from .checks import Weight, check_kinds, check_linear, check_out
from .epilogue import Epilogue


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
    """post(combine(activation(x @ w.T + bias), residual)), accumulated in fp32 and rounded once.

    Args:
        x: `[..., in]`, fp16 or bf16. Off the GPU, fp32 too.
        w: `[out, in]`.
        bias: `[out]`, or `[..., out]` for one row per input row.
        activation: "identity", "relu", "silu", "gelu" (erf) or "gelu_tanh".
        gated: `w` holds gate rows and then up rows, and activation(gate) * up is half as wide.
        residual: Of the result's shape.
        combine: "add" or "mul".
        post: "relu".
        inputs: With an FP8 weight, "fp8" quantises x in blocks of 1 x 128 first, and "16bit" does not. "auto" does so
            on Hopper, for more than 16 rows. Integer weights never do.
        out: Where to put the result. It may be the residual.
    """
    check_kinds(x, w, bias, residual, out, inputs)
    differentiable = torch.is_grad_enabled() and (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
        or (out is not None and out.requires_grad)
    )
    if not differentiable and not needs_dispatcher(x, bias, residual, out):
        return dispatch.run(x, w, bias, residual, out, (activation, gated, combine, post), inputs, x.dtype)
    epilogue = Epilogue(activation, gated, combine, post)
    check_linear(x, w, bias, residual, out, epilogue)
    check_out(out, differentiable)
    result = ops.linear(x, w, bias, residual, epilogue, inputs, differentiable)
    return result if out is None else out.copy_(result)
