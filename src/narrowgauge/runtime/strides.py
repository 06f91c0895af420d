"""Questions about how tensors lie in memory."""

from collections.abc import Sequence

import torch


def row_stride(tensor: torch.Tensor) -> int | None:
    """The distance between rows if the tensor can be seen as a matrix of dense rows, else None."""
    try:
        matrix = tensor.view(-1, tensor.shape[-1])
    except RuntimeError:
        return None
    if matrix.shape[1] > 1 and matrix.stride(1) != 1:
        return None
    return matrix.stride(0) if matrix.shape[0] > 1 else matrix.shape[1]


def _end(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors' address ranges meet. Interleaved views count."""
    return b.data_ptr() < _end(a) if a.data_ptr() <= b.data_ptr() else a.data_ptr() < _end(b)


def live_strides(tensor: torch.Tensor) -> list[int]:
    """An axis of one element may have any stride, which would spoil what is known of the others."""
    return [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def starts_aligned(tensor: torch.Tensor) -> bool:
    """Whether the last axis always starts on 16 bytes."""
    return tensor.data_ptr() % 16 == 0 and all(step * tensor.itemsize % 16 == 0 for step in live_strides(tensor)[:-1])


def is_aligned(tensor: torch.Tensor) -> bool:
    """And whether it is dense."""
    return live_strides(tensor)[-1] == 1 and starts_aligned(tensor)


def dense_size(shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What `card.allocate` takes."""
    return tuple(shape), torch.empty(shape, device="meta").stride()


def clobbers(out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None) -> bool:
    """A thread reads the residual at just the places that it then writes, so that alone may be `out` itself."""
    if residual is not None and not residual.is_set_to(out) and overlap(out, residual):
        return True
    return overlap(out, x) or (bias is not None and overlap(out, bias))
