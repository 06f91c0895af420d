"""The FP8 products on an NVIDIA GPU: fits the caller's tensors to a kernel."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from ...device.upload import upload
from ...formats.fp8_format import dense_strides
from ...formats.fp8_tensor import FP8Tensor
from ...formats.routed import Routed
from ...runtime import card as cards
from ...runtime.strides import clobbers, dense_size, starts_aligned
from ..epilogue import Epilogue
from . import launches
from .launches import Rows, Side, Sink, Tensors

Optional = torch.Tensor | None


def _matrices(tensor: torch.Tensor, flat: bool) -> torch.Tensor | None:
    """[group, row, column], or None if that takes a copy. `flat` makes one matrix of all rows."""
    try:
        matrices = tensor.view(1, -1, tensor.shape[-1]) if flat or tensor.ndim == 2 else tensor
    except RuntimeError:
        return None
    (_, rows, columns), (_, stride, step) = matrices.shape, matrices.stride()
    return matrices if (step == 1 or columns == 1) and (stride >= columns or rows == 1) else None


def _blank(tensor: torch.Tensor, multiple: int, device: Any) -> torch.Tensor:
    strides = dense_strides(tensor.shape, multiple) if tensor.ndim > 1 else (1,)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)


class Product(cards.OnDevice):
    """Everything about a call that its operands' shapes, strides, dtypes and alignment decide.

    It is called with the fields of `Tensors`. Those that no kernel can address are copied first.
    """

    def __init__(
        self, a: FP8Tensor | torch.Tensor, b: FP8Tensor, shape: Sequence[int], dtype: torch.dtype, epilogue: Epilogue,
        *, counts: Optional = None, zero_unused: bool = False, bias: Optional = None, residual: Optional = None,
        out: Optional = None, flat: bool = False, routed: Routed | None = None, depth: int | None = None,
        makes_room: bool = False, eps: float | None = None,
    ) -> None:  # fmt: skip
        self._device, self._result, self._flat = b.device.index, (*dense_size(shape), dtype), flat
        self._copied: list[tuple[int, int]] = []
        x = (
            Side(self._fit("x", a.data, True), a.scales, a.block)
            if isinstance(a, FP8Tensor)
            else Side(self._fit("x", a, True), None, (1, None))
        )
        w = Side(self._fit("w", b.data, True), b.scales, b.block)
        settled = b.settled and not w.codes.is_meta  # a copy was written just before the launch
        result = None if out is None else _matrices(out, flat)
        self._in_place = result is not None
        if result is None:
            result = self._fit("out", torch.empty(shape, dtype=dtype, device="meta"), False)
        bias_rows = bias is not None and bias.ndim > 1 and flat
        bias = None if bias is None else self._fit("bias", bias, False)
        residual = None if residual is None else self._fit("residual", residual, False)
        sink = Sink(result, bias, residual, bias_rows, epilogue, zero_unused)
        division = Rows(counts, len(a.shape) == 2, routed, depth, makes_room)
        self._bound, zeroes = launches.bind(self._device, x, w, settled, division, sink, eps)
        self._clears = zero_unused and not zeroes

    def _fit(self, name: str, tensor: torch.Tensor, codes: bool) -> torch.Tensor:
        matrices = _matrices(tensor, self._flat)
        if matrices is not None and (not codes or starts_aligned(matrices)):
            return matrices
        multiple = 16 // tensor.itemsize if codes else 1
        self._copied.append((Tensors._fields.index(name), multiple))
        return _matrices(_blank(tensor, multiple, "meta"), self._flat)  # type: ignore[return-value]

    def _run(self, *given: Any) -> torch.Tensor:
        tensors, out = list(given), given[-1]
        for index, multiple in self._copied:
            tensors[index] = _blank(given[index], multiple, given[index].device).copy_(given[index].detach())
        if type(tensors[4]) is array:
            tensors[4] = upload(tensors[4], self._device)
        if not self._in_place:
            tensors[-1] = cards.allocate(*self._result)
        elif clobbers(out, tensors[0], tensors[5], tensors[6]):
            tensors[-1] = cards.allocate(self._result[0], out.stride(), out.dtype)
        else:
            torch.autograd.graph.increment_version(out)
        if self._clears:
            tensors[-1].zero_()
        self._bound(cards.current_stream(self._device), tensors)
        return tensors[-1] if out is None or out is tensors[-1] else out.copy_(tensors[-1])
