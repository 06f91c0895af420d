"""`GroupedLinear`: a linear layer for each expert, trained in block-scaled FP8."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..formats import splits as counting
from ..formats.int_format import FLOATS
from ..formats.splits import MOST_GROUPS, Splits
from ..quantize.split.api import split_quantize
from ..runtime.checks import expect_tensor
from .grouped_ops import TILES, GroupedProduct
from .linear import autocast

PRECISIONS = "fp8", "bf16"


class GroupedLinear(torch.nn.Module):
    """Each expert's rows times its own `weight[expert].T`, plus its `bias[expert]`.

    With "fp8", the result and both gradients are block-scaled FP8 products. With "bf16" nothing is quantised.
    If `gradient_buffer` is set to an fp32 tensor of the weight's shape, backward adds to that, not to `weight.grad`.
    """

    def __init__(
        self, experts: int, in_features: int, out_features: int, bias: bool = False, *, precision: str = "fp8",
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if min(experts, in_features, out_features) < 1 or experts > MOST_GROUPS:
            raise ValueError(
                f"experts, in_features and out_features are {experts}, {in_features} and {out_features}; "
                f"each must be 1 or more, with at most {MOST_GROUPS} experts"
            )
        self.experts, self.in_features, self.out_features = experts, in_features, out_features
        self.precision = _checked(precision)
        self.weight = torch.nn.Parameter(torch.empty(experts, out_features, in_features, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(experts, out_features)) if bias else None
        self.gradient_buffer: torch.Tensor | None = None
        self._frozen: list[torch.Tensor | None] | None = None  # the weight's two FP8 copies, once they are made
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert as `nn.Linear` does it."""
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -(self.in_features**-0.5), self.in_features**-0.5)

    @contextmanager
    def frozen_weights(self) -> Iterator[None]:
        """Quantise the weight once, at the first call, for all calls inside. It must not change meanwhile."""
        outer, self._frozen = self._frozen, self._frozen or [None, None]
        try:
            yield
        finally:
            self._frozen = outer

    def forward(self, x: torch.Tensor, splits: Splits) -> torch.Tensor:
        """x is `[rows, in]`, sorted by expert. `splits` counts each expert's rows, in a list or on the device."""
        expect_tensor("x", x)
        x, weight, fp8 = autocast(x), self.weight, _checked(self.precision) == "fp8"
        self._check(x)
        counts, listed = (splits, None) if isinstance(splits, torch.Tensor) else (None, splits)
        if counts is None:
            listed = list(counting.check_list(splits, weight.shape[0], x.shape))
        else:
            counting.check_tensor(counts, weight.shape[0], x.device)
        frozen = self._frozen_copies(torch.is_grad_enabled() and x.requires_grad) if fp8 else (None, None)
        trains = torch.is_grad_enabled() and weight.requires_grad
        return GroupedProduct.apply(x, weight, self.bias, counts, listed, *frozen, self.gradient_buffer, fp8, trains)

    def _frozen_copies(self, transposed: bool) -> tuple[torch.Tensor | None, ...]:
        kept = self._frozen
        if kept is None:
            return None, None
        missing = kept[0] is None, transposed and kept[1] is None
        if any(missing):
            made = split_quantize(self.weight, rowwise=missing[0], columnwise=missing[1], block=TILES).memory
            kept[:] = [new if old is None else old for old, new in zip(kept, made, strict=True)]
        return tuple(kept)

    def _check(self, x: torch.Tensor) -> None:
        weight, buffer = self.weight, self.gradient_buffer
        if x.ndim != 2 or x.shape[1] != weight.shape[2] or x.dtype not in FLOATS or x.device != weight.device:
            raise ValueError(
                f"x is {tuple(x.shape)} of {x.dtype} on {x.device}; "
                f"it must be [rows, {weight.shape[2]}] of {' or '.join(map(str, FLOATS))} on {weight.device}"
            )
        if weight.dtype not in FLOATS:
            raise ValueError(f"the weight has dtype {weight.dtype}; it must be {' or '.join(map(str, FLOATS))}")
        if buffer is not None and (buffer.shape, buffer.dtype, buffer.device) != (
            weight.shape,
            torch.float32,
            x.device,
        ):
            raise ValueError(
                f"gradient_buffer is {tuple(buffer.shape)} of {buffer.dtype} on {buffer.device}; "
                f"it must be {tuple(weight.shape)} of torch.float32 on {x.device}"
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not frozen, as nothing would thaw it."""
        return super().__getstate__() | {"_frozen": None}

    def extra_repr(self) -> str:
        sizes = f"experts={self.experts}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, precision={self.precision!r}"


def _checked(precision: str) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; it must be one of {PRECISIONS}")
    return precision
