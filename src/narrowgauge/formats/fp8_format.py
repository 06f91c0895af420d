"""The vocabulary that `FP8Tensor`, its quantiser and its kernels share."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from ..runtime.sizes import ceil_div

BLOCK = 128
LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8)
MOST_ROWS = 1 << 28  # of all matrices in a tensor together
MOST_COLUMNS = 1 << 28
Block = tuple[int | None, int | None]  # None is the whole axis


def check_shape(name: str, shape: torch.Size) -> None:
    if len(shape) < 2 or prod(shape[:-1]) > MOST_ROWS or shape[-1] > MOST_COLUMNS:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; it must be [..., rows, columns], "
            f"with at most {MOST_ROWS} rows in all and {MOST_COLUMNS} columns"
        )


def check_block(block: Any, shape: torch.Size) -> Block:
    """With None for a size that spans its axis and is not one of the usual ones."""
    if block is None:
        return None, None
    if isinstance(block, Sequence) and len(block) == 2 and all(size is None or isinstance(size, int) for size in block):
        rows, columns = block
        usual = rows in (None, 1, BLOCK), columns in (None, BLOCK)
        if (usual[0] or rows >= max(shape[-2], 1)) and (usual[1] or columns >= max(shape[-1], 1)):
            return rows if usual[0] else None, columns if usual[1] else None
    raise ValueError(
        f"block is {block!r}; it must be (rows, columns) with rows of 1, 128 or None and columns of 128 or None, "
        "where None is the whole axis"
    )


def scales_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    counts = [1 if step is None else ceil_div(size, step) for size, step in zip(shape[-2:], block, strict=True)]
    return *shape[:-2], *counts


def fills_blocks(shape: Sequence[int]) -> bool:
    return shape[-2] % BLOCK == shape[-1] % BLOCK == 0


def float_scales(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def spread(scales: torch.Tensor, block: Block, shape: Sequence[int]) -> torch.Tensor:
    """One value for each block, as a tensor that broadcasts against the matrices."""
    if block[0] == BLOCK:
        scales = scales.repeat_interleave(BLOCK, -2)[..., : shape[-2], :]
    if block[1] == BLOCK:
        scales = scales.repeat_interleave(BLOCK, -1)[..., : shape[-1]]
    return scales


def dense_strides(shape: Sequence[int], multiple: int, transposed: bool = False) -> tuple[int, ...]:
    """With each row, or each column if they are `transposed`, padded to a multiple of so many elements."""
    *leading, lines, length = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    strides = [max(multiple * ceil_div(length, multiple), 1), 1]
    for size in reversed((*leading, lines)[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return (*strides[:-2], 1, strides[-2]) if transposed else tuple(strides)


def data_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Kernels need each row to start on 16 bytes."""
    return dense_strides(shape, 16)


def scale_strides(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Rows' scales for one block of columns lie together, as a product reads them."""
    return dense_strides(shape, 4, transposed=True) if block == (1, BLOCK) else dense_strides(shape, 1)
