"""Questions about how tensors lie in memory."""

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
