"""`linear` as PyTorch custom ops, for the compiler and for autograd."""

from typing import Any

import torch

from ..formats.fp8_format import LARGEST
from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_format import IntFormat, Planes
from ..formats.int_weight import IntWeight
from . import dispatch
from .checks import Weight
from .epilogue import Epilogue
from .fp8.dispatch import flatten, unflatten

Optional = torch.Tensor | None


def flatten_weight(weight: Weight) -> tuple[Any, ...]:
    """The arguments of `unflatten_weight`. Exported programs store the last, with the shape third and fourth."""
    if isinstance(weight, FP8Tensor):
        tensors, traits = flatten(weight)
        return *tensors, None, None, [8, 0, *map(int, weight.shape[-2:]), *traits]
    return *weight.packed, weight.columns, [int(field or 0) for field in weight.form]


def unflatten_weight(
    codes: torch.Tensor, scales: torch.Tensor, zeros: Optional, columns: Optional, form: list[int]
) -> Weight:
    if codes.dtype in LARGEST:
        return unflatten((codes, scales), form[4:])
    bits, group_size, out_features, in_features, width, small_scales = form
    described = IntFormat(bits, group_size or None, out_features, in_features, width, bool(small_scales))
    return IntWeight(Planes(codes, scales, zeros), described, columns)


@torch.library.custom_op("narrowgauge::linear", mutates_args=())
def _linear(
    x: torch.Tensor,
    bias: Optional,
    residual: Optional,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: Optional,
    columns: Optional,
    form: list[int],
    activation: str | None,
    gated: bool,
    combine: str,
    post: str | None,
    dtype: torch.dtype,
    inputs: str = "auto",
) -> torch.Tensor:
    weight = unflatten_weight(codes, scales, zeros, columns, form)
    result = dispatch.run(x, weight, bias, residual, None, (activation, gated, combine, post), inputs, dtype)
    return result.detach()  # autograd would let no one write to a view


@_linear.register_fake
def _(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    form, _, gated, _, _, dtype = arguments[6:12]
    return x.new_empty((*x.shape[:-1], form[2] // 2 if gated else form[2]), dtype=dtype)


@torch.library.custom_op("narrowgauge::input_gradient", mutates_args=())
def _input_gradient(
    upstream: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: Optional,
    columns: Optional,
    form: list[int],
) -> torch.Tensor:
    return dispatch.input_gradient(upstream, unflatten_weight(codes, scales, zeros, columns, form))


@_input_gradient.register_fake
def _(upstream: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return upstream.new_empty((*upstream.shape[:-1], arguments[-1][3]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, bias, _, *planes, ctx.form = inputs[:8]
    ctx.dtype, ctx.bias_shape = x.dtype, None if bias is None else bias.shape
    ctx.affine = Epilogue(*inputs[8:12]).affine
    ctx.save_for_backward(*planes)


def _backward(ctx: Any, upstream: torch.Tensor) -> tuple[Optional, ...]:
    if not ctx.affine:  # `linear` below keeps these from autograd, unless it ran while no gradient was wanted
        raise RuntimeError("linear was traced without gradients, so its activation is fused; trace it with them")
    for_x, for_bias, for_residual = ctx.needs_input_grad[:3]
    return (
        _input_gradient(upstream.to(ctx.dtype), *ctx.saved_tensors, ctx.form) if for_x else None,
        upstream.float().sum_to_size(ctx.bias_shape) if for_bias else None,
        upstream if for_residual else None,
        *[None] * 11,
    )


_linear.register_autograd(_backward, setup_context=_save)


def linear(
    x: torch.Tensor, weight: Weight, bias: Optional, residual: Optional, epilogue: Epilogue, inputs: str,
    differentiable: bool,
) -> torch.Tensor:  # fmt: skip
    stored = flatten_weight(weight)
    if differentiable and not epilogue.affine:  # autograd needs the values that fusing would discard
        product = _linear(x, bias, None, *stored, *Epilogue(), torch.float32, inputs)
        return epilogue.apply(product, None, residual).to(x.dtype)
    return _linear(x, bias, residual, *stored, *epilogue, x.dtype, inputs)
