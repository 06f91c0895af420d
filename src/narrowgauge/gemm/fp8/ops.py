"""The FP8 products as PyTorch custom ops, for the compiler."""

import torch

from ...formats.split_tensor import ROWS, Layout, SplitTensor
from . import checks, dispatch
from .dispatch import unflatten

Tensors = list[torch.Tensor]


@torch.library.custom_op("narrowgauge::matmul", mutates_args=())
def matmul(a: Tensors, a_traits: list[int], b: Tensors, b_traits: list[int], dtype: torch.dtype) -> torch.Tensor:
    return dispatch.matmul(unflatten(a, a_traits), unflatten(b, b_traits), dtype, False, None)


@matmul.register_fake
def _(a: Tensors, a_traits: list[int], b: Tensors, b_traits: list[int], dtype: torch.dtype) -> torch.Tensor:
    return a[0].new_empty(checks.matmul_shape(a[0].shape, b[0].shape), dtype=dtype)


@torch.library.custom_op("narrowgauge::add_matmul", mutates_args=("out",))
def add_matmul(a: Tensors, a_traits: list[int], b: Tensors, b_traits: list[int], out: torch.Tensor) -> None:
    dispatch.matmul(unflatten(a, a_traits), unflatten(b, b_traits), out.dtype, True, out)


@torch.library.custom_op("narrowgauge::grouped_matmul", mutates_args=())
def grouped_matmul(
    a: Tensors, a_traits: list[int], b: Tensors, b_traits: list[int], counts: torch.Tensor | None, listed: list[int],
    dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    splits = listed if counts is None else counts
    return dispatch.grouped_matmul(unflatten(a, a_traits), unflatten(b, b_traits), splits, dtype, True, None)


@grouped_matmul.register_fake
def _(
    a: Tensors, a_traits: list[int], b: Tensors, b_traits: list[int], counts: torch.Tensor | None, listed: list[int],
    dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    return a[0].new_empty((*a[0].shape[:-1], b[0].shape[1]), dtype=dtype)


@torch.library.custom_op("narrowgauge::weight_gradient", mutates_args=("out",))
def weight_gradient(
    dy: torch.Tensor, dy_dtype: torch.dtype, x: torch.Tensor, x_dtype: torch.dtype, sizes: list[int], accumulate: bool,
    out: torch.Tensor,
) -> None:  # fmt: skip
    """From the memory of column-wise copies. `sizes` are the rows, and the widths of dy and of x."""
    first, second = (
        SplitTensor(Layout((sizes[0], width), len(out), ROWS, dtype), (None, memory))
        for memory, dtype, width in ((dy, dy_dtype, sizes[1]), (x, x_dtype, sizes[2]))
    )
    dispatch.weight_gradient(first, second, out.dtype, accumulate, out)
