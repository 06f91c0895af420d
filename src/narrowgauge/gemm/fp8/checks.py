"""The argument checks of `matmul` and `grouped_matmul`, which their PyTorch forms share."""

from collections.abc import Sequence

import torch

from ...formats.fp8_tensor import FP8Tensor
from ...formats.int_format import FLOATS
from ...formats.split_tensor import SplitTensor
from ...formats.splits import MOST_GROUPS, Splits, check_list, check_tensor

Optional = torch.Tensor | None


def check_kinds(a: object, b: object, out: object) -> None:
    """What must hold before the arguments can be described at all. This runs on every call."""
    if not isinstance(a, FP8Tensor) or not isinstance(b, FP8Tensor):
        name, value = ("b", b) if isinstance(a, FP8Tensor) else ("a", a)
        raise TypeError(f"{name} is a {type(value).__name__}; it must be an FP8Tensor (see quantize_fp8)")
    if out is not None and not isinstance(out, torch.Tensor):
        raise TypeError(f"out is a {type(out).__name__}; it must be a tensor or None")
    if torch.is_grad_enabled() and (
        a.data.requires_grad
        or a.scales.requires_grad
        or b.data.requires_grad
        or b.scales.requires_grad
        or (out is not None and out.requires_grad)
    ):
        raise ValueError("an argument requires a gradient, and FP8 products have none; detach it, or use linear")


def unpacked(a: FP8Tensor | SplitTensor, b: FP8Tensor, splits: Splits | None) -> tuple[FP8Tensor, Splits]:
    """The rows and the splits of a grouped product. A `SplitTensor` has its own."""
    if isinstance(a, SplitTensor):
        if isinstance(b, FP8Tensor) and len(b.shape) == 3 and b.shape[0] != len(a):
            raise ValueError(f"a is split among {len(a)} experts and b has {b.shape[0]}; they must be the same")
        if isinstance(splits, torch.Tensor):
            check_tensor(splits, len(a), a.splits.device)
        elif splits is not None and a.differs(check_list(splits, len(a), a.shape)):
            raise ValueError(f"splits is {splits}; it must be what a was split by, or be left out")
        return a.whole(False, "a"), a.splits
    if splits is None:
        raise ValueError("splits is missing; only a SplitTensor has its own")
    return a, splits


def result_dtype(out_dtype: torch.dtype | None, out: Optional) -> torch.dtype:
    return out_dtype or (torch.bfloat16 if out is None else out.dtype)


def _check_product(a: FP8Tensor, b: FP8Tensor, shape: tuple[int, ...], dtype: torch.dtype, out: Optional) -> None:
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; their last sizes must be the same")
    if a.device != b.device:
        raise ValueError(f"a is on {a.device}; it must be on {b.device}, with b")
    if dtype not in FLOATS:
        raise ValueError(f"the result's dtype is {dtype!r}; it must be {' or '.join(map(str, FLOATS))}")
    if out is not None and (tuple(out.shape), out.dtype, out.device) != (shape, dtype, a.device):
        raise ValueError(
            f"out is {tuple(out.shape)} of {out.dtype} on {out.device}; it must be {shape} of {dtype} on {a.device}"
        )
    if (
        out is not None
        and out.numel()
        and any(size > 1 and not step for size, step in zip(shape, out.stride(), strict=True))
    ):
        raise ValueError(f"out has strides {out.stride()}; it must not be expanded, as each result needs a place")


def _check_accumulate(accumulate: bool, out: Optional) -> None:
    if accumulate not in (False, True) or (accumulate and out is None):
        raise ValueError(f"accumulate is {accumulate!r}; it must be False, or True with an `out` to add to")


def matmul_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    return *(b[:-2] if len(a) == 2 else a[:-2]), a[-2], b[-2]


def check_matmul(a: FP8Tensor, b: FP8Tensor, dtype: torch.dtype, accumulate: bool, out: Optional) -> None:
    if max(len(a.shape), len(b.shape)) > 3 or (len(a.shape) == len(b.shape) == 3 and a.shape[0] != b.shape[0]):
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; each must be a matrix or a batch of them, "
            "and two batches must be equally long"
        )
    _check_accumulate(accumulate, out)
    _check_product(a, b, matmul_shape(a.shape, b.shape), dtype, out)


def check_grouped(
    a: FP8Tensor, b: FP8Tensor, counts: Optional, dtype: torch.dtype, zero_unused: bool, out: Optional
) -> None:
    if len(b.shape) != 3 or b.shape[0] > MOST_GROUPS:
        raise ValueError(
            f"b has shape {tuple(b.shape)}; it must be [groups, out, in], with at most {MOST_GROUPS} groups"
        )
    groups = b.shape[0]
    if len(a.shape) > 3 or (len(a.shape) == 3 and a.shape[0] != groups):
        raise ValueError(f"a has shape {tuple(a.shape)}; it must be [rows, in] or [{groups}, capacity, in]")
    if zero_unused not in (False, True):
        raise ValueError(f"zero_unused is {zero_unused!r}; it must be True or False")
    if counts is not None:
        check_tensor(counts, groups, a.device)
    _check_product(a, b, (*a.shape[:-1], b.shape[1]), dtype, out)


def column_copies(
    dy: SplitTensor, x: SplitTensor, out_dtype: torch.dtype | None, accumulate: bool, out: Optional
) -> tuple[FP8Tensor, FP8Tensor, torch.dtype]:
    """The checked operands of `weight_gradient`, and its dtype."""
    for name, value in (("dy", dy), ("x", x)):
        if not isinstance(value, SplitTensor):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a SplitTensor (see split_quantize)")
    if (
        not (dy.layout.packed and x.layout.packed)
        or (len(dy), dy.shape[0]) != (len(x), x.shape[0])
        or x.differs(dy.listed)
    ):
        raise ValueError(f"dy is a {dy} and x a {x}; they must be matrices with the same rows and splits")
    a, b = dy.whole(True, "dy"), x.whole(True, "x")
    check_kinds(a, b, out)
    dtype = result_dtype(out_dtype, out)
    _check_accumulate(accumulate, out)
    _check_product(a, b, (len(x), a.shape[0], b.shape[0]), dtype, out)
    return a, b, dtype
