"""The PyTorch form of `split_quantize`, and the checks that both forms share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from ...formats import fp8_format
from ...formats import splits as counting
from ...formats.fp8_format import BLOCK
from ...formats.split_tensor import Layout, SplitTensor
from ...formats.splits import MOST_GROUPS, Splits
from ..fp8 import reference

Rows = torch.Tensor | Sequence[torch.Tensor]
Memory = list[torch.Tensor | None]


class Options(NamedTuple):
    rowwise: bool = True
    columnwise: bool = True
    block: Any = (1, BLOCK)
    dtype: torch.dtype = torch.float8_e4m3fn
    power_of_two: bool = True
    amax_floor: float = 0.0
    beside: bool = False  # internal: whether to run beside the previous kernel, which waited and touches none of this


def check(x: torch.Tensor, counts: torch.Tensor | None, experts: int | None, options: Options) -> Layout:
    """`experts` is the length of a list of splits."""
    block = reference.check(x, options.block, options.dtype, options.power_of_two)
    if block not in ((1, BLOCK), (BLOCK, BLOCK), (None, None)):
        raise ValueError(f"block is {options.block!r}; it must be (1, 128), (128, 128), or None for a whole expert")
    if options[:2] not in ((True, True), (True, False), (False, True)):
        raise ValueError(f"rowwise and columnwise are {options[:2]}; each must be True or False, and one True")
    if not isinstance(options.amax_floor, Real) or not 0 <= float(options.amax_floor) <= torch.finfo(torch.float32).max:
        raise ValueError(f"amax_floor is {options.amax_floor!r}; it must be a number from 0 to fp32's largest")
    if x.ndim > 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be [rows, in] or [experts, capacity, in]")
    if x.ndim == 3:
        experts = x.shape[0]
    elif counts is not None:
        experts = counts.numel()
    elif experts is None:
        raise ValueError("splits is missing; rows that are sorted by expert need each expert's count")
    if experts > MOST_GROUPS:
        raise ValueError(f"there are {experts} experts; there must be at most {MOST_GROUPS}")
    if counts is not None:
        counting.check_tensor(counts, experts, x.device)
    return Layout(tuple(x.shape), experts, block, options.dtype)


def check_separate(tensors: Any, splits: Splits | None) -> None:
    if not isinstance(tensors, list | tuple) or not all([isinstance(tensor, torch.Tensor) for tensor in tensors]):
        raise TypeError(f"x is a {type(tensors).__name__}; it must be a tensor, or a list of nothing else")
    traits = {(tensor.shape[1:], tensor.dtype, tensor.device) for tensor in tensors}
    if len(traits) != 1 or tensors[0].ndim != 2:
        found = [(tuple(tensor.shape), tensor.dtype, str(tensor.device)) for tensor in tensors]
        raise ValueError(f"x holds {found}; it must hold at least one matrix, and all must differ only in their rows")
    if splits is not None:
        raise ValueError("splits is given with a list of tensors; leave it out, as their heights are the splits")


def blank(layout: Layout, options: Options, like: torch.Tensor) -> Memory:
    return [
        like.new_zeros(layout.nbytes(columnwise), dtype=torch.uint8) if options[int(columnwise)] else None
        for columnwise in (False, True)
    ]


def quantize(x: torch.Tensor, counts: Sequence[int], layout: Layout, options: Options) -> Memory:
    memory = blank(layout, options, x)
    result = SplitTensor(layout, memory)
    for columnwise, copy in zip((False, True), memory, strict=True):
        if copy is None:
            continue
        layout.sections(columnwise)[2].of(copy).copy_(torch.tensor(counts))
        for expert, span in enumerate(counting.spans(counts, layout.packed)):
            if counts[expert]:
                rows, part = x[span].T if columnwise else x[span], result.part(columnwise, expert, counts)
                codes, scales = reference.quantize(rows, layout.block, *options[3:6])
                part.data.copy_(codes)
                part.scales.copy_(fp8_format.spread(scales, (layout.block[0], None), rows.shape))
    return memory


def split_quantize(
    x: Rows, splits: Splits | None = None, *, rowwise: bool = True, columnwise: bool = True,
    block: Sequence[int] | None = (1, BLOCK), dtype: torch.dtype = torch.float8_e4m3fn, power_of_two: bool = True,
    amax_floor: float = 0.0,
) -> SplitTensor:  # fmt: skip
    """`narrowgauge.split_quantize` on any device, bit for bit. It waits for the splits."""
    options = Options(rowwise, columnwise, block, dtype, power_of_two, amax_floor)
    if not isinstance(x, torch.Tensor):
        check_separate(x, splits)
        x, splits = torch.cat(list(x)), [len(tensor) for tensor in x]
    counts, listed = counting.take(splits, x.shape)
    layout = check(x, counts, None if listed is None else len(listed), options)
    return SplitTensor(layout, quantize(x, counting.bounded(splits, x.shape), layout, options), listed)
