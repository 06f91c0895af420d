"""Stack the matrices of experts into one weight, without requantising."""

from collections.abc import Sequence

import torch

from ..runtime.fence import fence
from .fp8_format import float_scales
from .fp8_tensor import FP8Tensor
from .int_format import Planes
from .int_weight import IntWeight


def stack(matrices: Sequence[IntWeight | FP8Tensor]) -> IntWeight | FP8Tensor:
    """Raises a `ValueError` if they differ in more than their values."""
    integers = [matrix for matrix in matrices if isinstance(matrix, IntWeight)]
    floats = [matrix for matrix in matrices if isinstance(matrix, FP8Tensor)]
    if integers and floats:
        raise ValueError("the experts mix integers and FP8; they must agree to be stacked")
    return _stack_integers(integers) if integers else _stack_floats(floats)


def _stack_floats(matrices: Sequence[FP8Tensor]) -> FP8Tensor:
    if len({(matrix.shape, matrix.block, matrix.dtype) for matrix in matrices}) > 1:
        raise ValueError("the experts differ in their blocks or dtype; they must agree to be stacked")
    scales = torch.stack([float_scales(matrix.scales) for matrix in matrices])
    return FP8Tensor(torch.stack([matrix.data for matrix in matrices]), scales, matrices[0].block).prepare()


def _stack_integers(matrices: Sequence[IntWeight]) -> IntWeight:
    first = matrices[0]
    if len({(matrix.form._replace(small_scales=False), matrix.dtype) for matrix in matrices}) > 1:
        raise ValueError("the experts differ in their bits or groups; they must agree to be stacked")
    if not all(first.has_order_of(matrix) for matrix in matrices):
        raise ValueError("the experts differ in their act-order; they must agree to be stacked")
    # Both layouts pack each expert on its own, and pack zeros as they do scales.
    with torch.inference_mode(False), torch.no_grad():
        zeros = None
        if not all(matrix.symmetric for matrix in matrices):
            middle = torch.full_like(first.packed.scales, first.form.midpoint, dtype=torch.uint8)
            zeros = torch.stack([middle if m.packed.zeros is None else m.packed.zeros for m in matrices])
        codes = torch.stack([matrix.packed.codes for matrix in matrices])
        packed = Planes(codes, torch.stack([matrix.packed.scales for matrix in matrices]), zeros)
    fence(first.device)
    form = first.form._replace(small_scales=all(matrix.form.small_scales for matrix in matrices))
    return IntWeight(packed, form, first.columns)


def unstack(weight: IntWeight | FP8Tensor, expert: int) -> IntWeight | FP8Tensor:
    """One expert, as a view. Indexing an `IntWeight` would unpack them all."""
    if isinstance(weight, FP8Tensor):
        return weight[expert]
    codes, scales, zeros = weight.packed
    packed = Planes(codes[expert], scales[expert], None if zeros is None else zeros[expert])
    return IntWeight(packed, weight.form, weight.columns)
