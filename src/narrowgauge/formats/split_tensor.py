"""`SplitTensor`: FP8 copies of rows that are sorted by expert, with blocks that restart at each expert."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import index
from typing import Any, NamedTuple

import torch

from ..runtime.sizes import ceil_div
from ..runtime.tracing import needs_dispatcher
from .fp8_format import BLOCK, Block, dense_strides, scale_strides
from .fp8_tensor import FP8Tensor

ALIGNMENT = 32  # of each expert's first column in the column-wise copy: a sector of memory
ROWS = 1, BLOCK


class Section(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + 16 * ceil_div(self.shape[0] * self.strides[0] * self.dtype.itemsize, 16)

    def of(self, memory: torch.Tensor) -> torch.Tensor:
        return memory[self.offset : self.end].view(self.dtype).as_strided(self.shape, self.strides)


class Layout(NamedTuple):
    """A copy's bytes hold its codes, then a scale for every 1 x 128 whatever the `block`, then the counts."""

    shape: tuple[int, ...]  # [rows, in], or [experts, capacity, in]
    experts: int
    block: Block
    dtype: torch.dtype

    @property
    def packed(self) -> bool:
        return len(self.shape) == 2

    @property
    def tiles(self) -> int:
        """Of 128 rows, at most, in one matrix."""
        rows = self.shape[-2]
        return (rows + (BLOCK - 1) * (min(self.experts, rows) if self.packed else 1)) // BLOCK

    def sections(self, columnwise: bool) -> tuple[Section, Section, Section]:
        """The first two are [matrix, row, column]."""
        matrices, (rows, columns) = prod(self.shape[:-2]), self.shape[-2:]
        blocks = ceil_div(columns, BLOCK)
        if columnwise:  # an idle expert's gradient reads one block of scales, which it does not use
            padding = (ALIGNMENT - 1) * min(self.experts, rows) if self.packed else 0
            rows, columns, blocks = columns, rows + padding, self.tiles + int(self.packed)
        shapes = (matrices, rows, columns), (matrices, rows, blocks)
        data = Section(0, shapes[0], dense_strides(shapes[0], BLOCK if columnwise else 16), self.dtype)
        scales = Section(data.end, shapes[1], scale_strides(shapes[1], ROWS), torch.float32)
        return data, scales, Section(scales.end, (self.experts,), (1,), torch.int32)

    def nbytes(self, columnwise: bool) -> int:
        return self.sections(columnwise)[-1].end


_cached_sections = lru_cache(maxsize=4096)(Layout.sections)


def _sections(layout: Layout, columnwise: bool, memory: torch.Tensor) -> tuple[Section, Section, Section]:
    """Traced sizes are symbols, which cannot be looked up."""
    return layout.sections(columnwise) if needs_dispatcher(memory) else _cached_sections(layout, columnwise)


class Expert(NamedTuple):
    rowwise: FP8Tensor | None  # [rows, in]
    columnwise: FP8Tensor | None  # [in, rows]


class SplitTensor:
    """The result of `split_quantize`. `q[i]` has views of expert i's copies. All else but `splits` is internal."""

    def __init__(
        self, layout: Layout, memory: Sequence[torch.Tensor | None], listed: Sequence[int] | None = None
    ) -> None:
        self.layout, self.memory, self.listed = layout, memory, listed

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layout.shape)

    @property
    def splits(self) -> torch.Tensor:
        """Each expert's rows, as int32 on the device."""
        memory: Any = self.memory[int(self.memory[0] is None)]
        return _sections(self.layout, self.memory[0] is None, memory)[2].of(memory)

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self.memory if memory is not None)

    def whole(self, columnwise: bool, name: str = "the tensor") -> FP8Tensor:
        """One copy, padding included, in blocks of 1 x 128. Those of a packed column-wise one restart unseen."""
        memory, direction = self.memory[int(columnwise)], "columnwise" if columnwise else "rowwise"
        if memory is None:
            raise ValueError(f"{name} has no {direction} copy; make it with split_quantize(..., {direction}=True)")
        data, scales = (section.of(memory) for section in _sections(self.layout, columnwise, memory)[:2])
        return FP8Tensor.unchecked(*((data[0], scales[0]) if self.layout.packed else (data, scales)), ROWS)

    def part(self, columnwise: bool, expert: int, counts: Sequence[int]) -> FP8Tensor:
        """In blocks of 1 x 128."""
        whole, count = self.whole(columnwise), counts[expert]
        data, scales = (whole.data, whole.scales) if self.layout.packed else (whole.data[expert], whole.scales[expert])
        before = counts[:expert] if self.layout.packed else ()
        if not columnwise:
            start = sum(before)
            return FP8Tensor.unchecked(data[start : start + count], scales[start : start + count], ROWS)
        start, block = (sum([ceil_div(rows, size) for rows in before]) for size in (ALIGNMENT, BLOCK))
        data, scales = data.narrow(1, ALIGNMENT * start, count), scales.narrow(1, block, ceil_div(count, BLOCK))
        return FP8Tensor.unchecked(data, scales, ROWS)

    def differs(self, listed: Sequence[int] | None) -> bool:
        """Whether the host can tell that these are other splits."""
        known = listed is not None and self.listed is not None and not torch.compiler.is_compiling()
        return known and list(listed or ()) != list(self.listed or ())

    def _counts(self) -> Sequence[int]:
        return self.splits.tolist() if self.listed is None else self.listed

    def _expert(self, expert: int, counts: Sequence[int]) -> Expert:
        return Expert(*[
            None if memory is None else coarsened(self.part(bool(columnwise), expert, counts), self.layout.block)
            for columnwise, memory in enumerate(self.memory)
        ])  # fmt: skip

    def __len__(self) -> int:
        return self.layout.experts

    def __getitem__(self, expert: int) -> Expert:
        if not -len(self) <= index(expert) < len(self):
            raise IndexError(f"the index is {expert}; there are {len(self)} experts")
        return self._expert(index(expert) % len(self), self._counts())

    def __iter__(self) -> Iterator[Expert]:
        counts = self._counts()
        return (self._expert(expert, counts) for expert in range(len(self)))

    def __repr__(self) -> str:
        shape, experts, block, dtype = self.layout
        copies = f"rowwise={self.memory[0] is not None}, columnwise={self.memory[1] is not None}"
        return f"SplitTensor(shape={shape}, experts={experts}, block={block}, dtype={dtype}, {copies})"


def coarsened(tensor: FP8Tensor, block: Block) -> FP8Tensor:
    """A view in larger blocks, within which the scales repeat."""
    scales = tensor.scales
    if block[0] is None:
        scales = scales[..., :1, :1] if tensor.data.numel() else scales.new_ones(1, 1)
    return FP8Tensor.unchecked(tensor.data, scales[..., :: block[0] or 1, :], block)
