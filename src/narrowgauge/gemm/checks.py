"""The argument checks of `linear`, which its PyTorch form and `moe` share."""

import torch

from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_format import FLOATS
from ..formats.int_weight import IntWeight
from .epilogue import ACTIVATIONS, COMBINES, POSTS, Epilogue

Weight = IntWeight | FP8Tensor


def check_kinds(x: object, weight: object, bias: object, residual: object, out: object, inputs: str) -> None:
    """What must hold before the arguments can be described at all. This runs on every call."""
    if not isinstance(weight, (IntWeight, FP8Tensor)):
        raise TypeError(
            f"w is a {type(weight).__name__}; it must be an IntWeight (see quantize_weight) or an FP8Tensor"
        )
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tensor")
    if bias is not None or residual is not None or out is not None:
        for name, value in (("bias", bias), ("residual", residual), ("out", out)):
            if value is not None and not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor or None")
    if isinstance(weight, IntWeight):
        if inputs not in ("auto", "16bit"):
            raise ValueError(f"inputs is {inputs!r}; with an integer weight it must be 'auto' or '16bit'")
    elif inputs not in ("auto", "16bit", "fp8"):
        raise ValueError(f"inputs is {inputs!r}; it must be 'auto', '16bit' or 'fp8'")
    elif torch.is_grad_enabled() and (weight.data.requires_grad or weight.scales.requires_grad):
        raise ValueError("w requires a gradient, which linear has only for x, bias and residual; detach it")


def check_kernel_dtype(x: torch.Tensor) -> None:
    if x.is_cuda and x.dtype == torch.float32:
        raise ValueError("x has dtype torch.float32; on a GPU it must be torch.float16 or torch.bfloat16")


def check_out(out: torch.Tensor | None, differentiable: bool) -> None:
    if differentiable and out is not None:
        raise ValueError("out is given while an argument requires a gradient; leave it out, or use torch.no_grad()")


def check_linear(
    x: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor | None,
    epilogue: Epilogue,
) -> None:
    for name, value, allowed in (
        ("activation", epilogue.activation, tuple(ACTIVATIONS)),
        ("gated", epilogue.gated, (False, True)),
        ("combine", epilogue.combine, tuple(COMBINES)),
        ("post", epilogue.post, POSTS),
    ):
        if value not in allowed:
            raise ValueError(f"{name} is {value!r}; it must be one of {allowed}")
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"w has shape {tuple(weight.shape)}; it must be [out, in], so pick one expert with w[e]")
    n, k = weight.shape
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last size must be the weight's {k} input features")
    if epilogue.gated and n % 2:
        raise ValueError(f"w has {n} rows; with gated=True it must have an even number, gate rows then up rows")

    leading = tuple(x.shape[:-1])
    result = (*leading, n // 2 if epilogue.gated else n)
    device = weight.device
    for name, tensor, shapes, dtypes in (
        ("x", x, [(*leading, k)], FLOATS),
        ("bias", bias, [(n,), (*leading, n)], FLOATS),
        ("residual", residual, [result], FLOATS),
        ("out", out, [result], (x.dtype,)),
    ):
        if tensor is None:
            continue
        if tuple(tensor.shape) not in shapes:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {' or '.join(map(str, shapes))}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on {device}, with the weight")
