"""`FP8Tensor`: FP8 codes, and a scale for each block of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import torch

from ..runtime.checks import expect_tensor
from ..runtime.fence import fence
from ..runtime.plans import kinds
from . import fp8_format
from .fp8_format import BLOCK, LARGEST, SCALE_DTYPES, Block, float_scales, scales_shape
from .indexing import Index, full_index


class FP8Tensor:
    """`[..., rows, columns]` values that are data * scale. It wraps the caller's memory, whatever its strides.

    `scales` is `[..., row blocks, column blocks]`, in fp32, bf16, fp16 or e8m0 (which may come as uint8).
    `block` is (1 or 128 rows, 128 columns), with None for a whole axis.
    """

    __slots__ = ("_block", "_data", "_kind", "_scales", "prepared")

    def __init__(self, data: torch.Tensor, scales: torch.Tensor, block: Sequence[int | None] | None) -> None:
        for name, value in (("data", data), ("scales", scales)):
            expect_tensor(name, value)
        if data.dtype not in LARGEST:
            raise ValueError(f"data has dtype {data.dtype}; it must be torch.float8_e4m3fn or torch.float8_e5m2")
        fp8_format.check_shape("data", data.shape)
        checked = fp8_format.check_block(block, data.shape)
        if scales.dtype not in SCALE_DTYPES:
            raise ValueError(f"scales has dtype {scales.dtype}; it must be {' or '.join(map(str, SCALE_DTYPES))}")
        if scales.device != data.device:
            raise ValueError(f"scales is on {scales.device}; it must be on {data.device}, with data")
        expected = scales_shape(data.shape, checked)
        if checked == (None, None) and scales.shape in ((), (1,)):
            scales = scales.expand(expected)
        if scales.shape != expected:
            raise ValueError(
                f"scales has shape {tuple(scales.shape)}; for data of {tuple(data.shape)} in blocks of {checked} "
                f"it must be {expected}"
            )
        self._data, self._scales, self._block, self.prepared = data, scales, checked, False
        self._kind: Hashable = None

    @classmethod
    def unchecked(cls, data: torch.Tensor, scales: torch.Tensor, block: Block, prepared: bool = False) -> FP8Tensor:
        """Internal."""
        self = object.__new__(cls)
        self._data, self._scales, self._block, self.prepared, self._kind = data, scales, block, prepared, None
        return self

    @classmethod
    def cat(cls, tensors: Sequence[FP8Tensor]) -> FP8Tensor:
        """Join along the rows, without requantising. Where that would cut a block, each row gets its own scales."""
        if not tensors or not all(isinstance(tensor, FP8Tensor) for tensor in tensors):
            found = [type(tensor).__name__ for tensor in tensors]
            raise ValueError(f"tensors holds {found}; it must hold at least one FP8Tensor, and nothing else")
        traits = {(*t.shape[:-2], t.shape[-1], t.block[1], t.dtype, t.device) for t in tensors}
        if len(traits) > 1:
            raise ValueError(f"tensors holds {list(tensors)}; they must differ only in their rows to be joined")
        if any(t.block[0] != BLOCK for t in tensors) or any(t.shape[-2] % BLOCK for t in tensors[:-1]):
            tensors = [tensor._by_row() for tensor in tensors]
        scales = torch.cat([float_scales(tensor.scales) for tensor in tensors], -2)
        return cls(torch.cat([tensor.data for tensor in tensors], -2), scales, tensors[0].block).prepare()

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def scales(self) -> torch.Tensor:
        return self._scales

    @property
    def block(self) -> Block:
        return self._block

    @property
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._scales.nbytes

    @property
    def settled(self) -> bool:
        """Whether kernels may read this early: it was prepared, and PyTorch has seen no write to it since."""
        try:
            return self.prepared and not (self._data._version or self._scales._version)
        except RuntimeError:  # the compiler's copy of it, made in inference mode
            return False

    @property
    def kind(self) -> Hashable:
        """Internal: all that a plan may depend on."""
        if self._kind is None:
            self._kind = kinds((self._data, self._scales)), self._block
        return self._kind, self.settled

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        scales = fp8_format.spread(float_scales(self._scales), self._block, self.shape)
        return (self._data.float() * scales).to(dtype).contiguous()

    def prepare(self) -> FP8Tensor:
        """A copy that kernels can start to read while the previous kernel still runs, or this if it is one already."""
        return self if torch.compiler.is_compiling() or self.settled else self._copy_to(self.device)

    def to(self, device: torch.device | str | int) -> FP8Tensor:
        if isinstance(device, torch.dtype):
            raise ValueError(f"device is {device}; an FP8Tensor cannot change its dtype (see dequantize)")
        target = torch.empty(0, device=device).device
        return self if target == self.device else self._copy_to(target)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> FP8Tensor:
        """Some rows, columns or matrices, without requantising. It is a view unless it cuts a block of rows."""
        *leading, rows, columns = full_index(key, len(self.shape))
        if self._block[0] == BLOCK and not _starts_a_block(rows, self.shape[-2]):
            return self._by_row()[key]
        if self._block[1] == BLOCK and not _starts_a_block(columns, self.shape[-1]):
            raise ValueError(f"the columns are {columns}; they must be consecutive, and start at a multiple of {BLOCK}")
        blocks = map(_blocks, (rows, columns), self._block, self.shape[-2:])
        data, scales = self._data[(*leading, rows, columns)], self._scales[(*leading, *blocks)]
        return self.unchecked(data, scales, self._block, self.prepared)

    def transpose(self, first: int, second: int) -> FP8Tensor:
        """A view with two axes swapped. Rows can change places with an earlier axis if each has its own scales."""
        block = [1] * (len(self.shape) - 2) + list(self._block)
        block[first], block[second] = block[second], block[first]
        if any(size != 1 for size in block[:-2]) or block[-1] == 1:
            raise ValueError(f"the axes are {first} and {second}; blocks of {self._block} cannot follow that swap")
        data, scales = self._data.transpose(first, second), self._scales.transpose(first, second)
        return self.unchecked(data, scales, (block[-2], block[-1]), self.prepared)

    def __reduce__(self) -> tuple[Any, ...]:
        """As integers, because pickle cannot read FP8 tensors back."""
        planes = [(t.view(torch.uint8) if t.itemsize == 1 else t, t.dtype) for t in (self._data, self._scales)]
        return _restore, (planes, self._block, self.prepared)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Having this also turns off the fast paths of `nn.Transformer`, which read their layers' weights."""
        raise TypeError(
            f"{func.__name__} was given an FP8Tensor; use narrowgauge.linear, narrowgauge.matmul or dequantize(), "
            "or name the layer in `skip` if a model reads its weight directly"
        )

    def __repr__(self) -> str:
        return f"FP8Tensor(shape={tuple(self.shape)}, block={self._block}, dtype={self.dtype}, device='{self.device}')"

    def _by_row(self) -> FP8Tensor:
        scales = fp8_format.spread(float_scales(self._scales), (self._block[0], None), self.shape)
        return FP8Tensor(self._data, scales.expand(*self.shape[:-1], -1), (1, self._block[1]))

    def _copy_to(self, device: torch.device) -> FP8Tensor:
        strides = fp8_format.data_strides(self.shape), fp8_format.scale_strides(self._scales.shape, self._block)
        # Ordinary tensors, even in inference mode, so that they count writes and can be saved for a backward pass.
        with torch.inference_mode(False), torch.no_grad():
            copies = [
                torch.empty_strided(source.shape, steps, dtype=source.dtype, device=device).copy_(source).data
                for source, steps in zip((self._data, self._scales), strides, strict=True)
            ]  # `.data` counts from 0 again
        return seal(copies[0], copies[1], self._block)


def seal(data: torch.Tensor, scales: torch.Tensor, block: Block) -> FP8Tensor:
    """Prepare new tensors that nothing else refers to."""
    fence(data.device)
    for tensor in (data, scales):
        tensor.untyped_storage().sealed = True  # type: ignore[attr-defined]
    return FP8Tensor.unchecked(data, scales, block, True)


def is_sealed(tensor: torch.Tensor) -> bool:
    """A compiled graph may put a new buffer in the place of a prepared tensor that it writes to."""
    return hasattr(tensor.untyped_storage(), "sealed")


def _restore(planes: list[tuple[torch.Tensor, torch.dtype]], block: Block, prepared: bool) -> FP8Tensor:
    data, scales = (tensor.view(dtype) for tensor, dtype in planes)
    return FP8Tensor(data, scales, block).prepare() if prepared else FP8Tensor(data, scales, block)


def _span(part: slice, size: int) -> range:
    """`slice.indices` in a form that the compiler can trace."""
    return range(size)[part]


def _starts_a_block(part: slice, size: int) -> bool:
    return part == slice(None) or (_span(part, size).start % BLOCK == 0 and part.step in (None, 1))


def _blocks(part: slice, block: int | None, size: int) -> slice:
    if block != BLOCK or part == slice(None):
        return part if block else slice(None)
    span = _span(part, size)
    return slice(span.start // BLOCK, -(-max(span.stop, span.start) // BLOCK))
