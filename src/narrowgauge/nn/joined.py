"""Linear layers that take the same input, such as q, k and v, kept as one weight so that one product serves them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_weight import IntWeight
from ..gemm.api import linear
from ..gemm.checks import Weight
from .linear import QuantizedLinear, autocast


class Join:
    """While `sharing` is a list, the first part to meet an input leaves all the parts' outputs there."""

    def __init__(self, layers: Sequence[QuantizedLinear], weights: Sequence[Any]) -> None:
        self.weight: Weight = type(weights[0]).cat(weights)
        self.biases: list[Any] = [layer.bias for layer in layers]
        self.sizes = [layer.out_features for layer in layers]
        # Joining FP8 weights may spread their scales, so each keeps its own.
        self._scales = [(w.scales, w.block) for w in weights if isinstance(w, FP8Tensor)]
        self.sharing: list[Any] | None = None
        self._kept: torch.Tensor | None = None

    def part(self, index: int) -> Weight:
        rows = slice(*list(pairwise([0, *accumulate(self.sizes)]))[index])
        if isinstance(self.weight, IntWeight):
            return self.weight[rows]
        return FP8Tensor.unchecked(self.weight.data[rows], *self._scales[index], prepared=True)

    def bias(self) -> torch.Tensor | None:
        return None if self.biases[0] is None else torch.cat(self.biases)

    def kept_bias(self) -> torch.Tensor | None:
        """The present values, in memory that stays the same for graphs to read."""
        if self.biases[0] is None:
            return None
        with torch.inference_mode(False), torch.no_grad():
            kept = self._kept if self._kept is not None and self._kept.dtype == self.biases[0].dtype else None
            self._kept = torch.cat(self.biases, out=kept)
        return self._kept

    def outputs(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        sharing = self.sharing
        if sharing and sharing[0] is x:
            return sharing[1]
        outputs = linear(autocast(x), self.weight, self.bias()).split_with_sizes(self.sizes, -1)
        if sharing is not None:
            self.sharing = [x, outputs]
        return outputs


class JoinedLinear(QuantizedLinear):
    """A layer in a `Join`. Reading `weight` copies its rows, and setting it makes the layer plain again."""

    join: Join
    index: int

    @property  # type: ignore[override]
    def weight(self) -> Weight:
        return self.join.part(self.index)

    @weight.setter
    def weight(self, weight: Weight) -> None:
        del self.join, self.index
        self.__class__ = QuantizedLinear  # type: ignore[assignment]
        self.weight = weight

    @property
    def compute_dtype(self) -> torch.dtype:
        return QuantizedLinear.compute_dtype.fget(self.join)  # type: ignore[attr-defined, no-any-return]

    @property
    def intact(self) -> bool:
        return self.join.biases[self.index] is self.bias

    def forward(self, input: torch.Tensor, **options: Any) -> torch.Tensor:
        if options or not self.intact:
            self.weight = self.weight
            return self.forward(input, **options)
        output = self.join.outputs(input)[self.index]
        # Adapters and hooks may write to it, which autograd allows to no share of a tensor.
        alone = self.join.sharing is None or output.requires_grad
        return output.clone(memory_format=torch.contiguous_format) if alone else output

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> QuantizedLinear:
        device = self.join.weight.device
        if fn(torch.empty(1, dtype=torch.uint8, device=device)).device != device:
            self.weight = self.weight
            return self._apply(fn, recurse)
        return torch.nn.Module._apply(self, fn, recurse)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles are plain layers."""
        state = {name: value for name, value in self.__getstate__().items() if name not in ("join", "index")}
        return object.__new__, (QuantizedLinear,), state | {"weight": self.weight}


def join_of(layers: Sequence[Any]) -> Join | None:
    """The join that consists of just these layers."""
    if not all(isinstance(layer, JoinedLinear) and layer.intact for layer in layers):
        return None
    join: Join = layers[0].join
    return join if [(part.join, part.index) for part in layers] == [(join, i) for i in range(len(join.sizes))] else None


def _traits(layer: QuantizedLinear, weight: Weight) -> tuple[Any, ...]:
    """What must agree if each weight is to come back out of the join unchanged."""
    common = type(weight), weight.shape[1], weight.dtype, weight.device, layer.bias is None or layer.bias.dtype
    if isinstance(weight, FP8Tensor):
        return *common, weight.block[1]
    columns = None if weight.columns is None else tuple(weight.columns.tolist())
    return *common, weight.bits, weight.group_size, weight.symmetric, columns


def join_layers(layers: Sequence[Any]) -> None:
    """In place, if they are quantised alike."""
    if not all(type(layer) in (QuantizedLinear, JoinedLinear) for layer in layers):
        return
    weights = [layer.weight for layer in layers]
    if weights[0].device.type != "meta" and len(set(map(_traits, layers, weights))) == 1:
        join = Join(layers, weights)
        for index, layer in enumerate(layers):
            vars(layer).pop("weight", None)
            layer.__class__, layer.join, layer.index = JoinedLinear, join, index
