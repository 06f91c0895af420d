"""`IntWeight`: an int4 or int8 weight, packed for its device."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch

from ..runtime.fence import fence
from . import cpu_layout, fragments
from .indexing import Index, full_index
from .int_format import FLOATS, SMALL_SCALE, IntFormat, Planes, check_scheme, check_weight_shape, count_groups, decode
from .regroup import regroup, stored_positions


def _layout(device: torch.device) -> ModuleType:
    return fragments if device.type == "cuda" else cpu_layout


class IntWeight:
    """An immutable `[out, in]` or `[experts, out, in]` weight whose values are (code - zero) * scale.

    Make one with `quantize_weight` or `from_codes`. `form`, `packed`, `columns` and `kind` are internal.
    """

    __slots__ = ("columns", "form", "kind", "packed")

    def __init__(self, packed: Planes, form: IntFormat, columns: torch.Tensor | None) -> None:
        self.packed = packed
        self.form = form
        self.columns = columns  # the input column behind each stored one, where they differ
        codes, scales, zeros = packed
        # All but the values.
        self.kind = (*form, *codes.shape[:-2], codes.device, scales.dtype, zeros is None, columns is None)

    @classmethod
    def _pack(cls, plain: Planes, form: IntFormat, columns: torch.Tensor | None) -> IntWeight:
        # Ordinary tensors, even in inference mode, so that the weight can later be saved for a backward pass.
        with torch.inference_mode(False), torch.no_grad():
            device = plain.codes.device
            small = device.type == "cuda" and _readable(plain.scales) and bool(plain.scales.abs().max() < SMALL_SCALE)
            form = form._replace(small_scales=small)
            weight = cls(_layout(device).pack(plain, form), form, None if columns is None else columns.clone())
        fence(device)
        return weight

    @classmethod
    def from_codes(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        bits: int = 4,
        group_size: int | None = 128,
        group_index: torch.Tensor | None = None,
    ) -> IntWeight:
        """Pack a copy of uint8 `codes`, with `scales` and `zeros` of shape `[..., out, groups]`.

        `zeros` default to 2^(bits-1). `group_index` names each column's group (GPTQ's act-order).
        """
        _check_codes(codes, scales, zeros, bits, group_size, group_index)
        form = IntFormat(bits, group_size, codes.shape[-2], codes.shape[-1], codes.shape[-1])
        plain = Planes(codes, scales.detach(), None if zeros is None else zeros.to(torch.uint8))
        return cls._pack(plain, form, None) if group_index is None else cls._pack(*regroup(plain, form, group_index))

    @classmethod
    def cat(cls, weights: Sequence[IntWeight]) -> IntWeight:
        """Join weights along `out`, without requantising."""
        if not weights or not all(isinstance(weight, IntWeight) for weight in weights):
            kinds = [type(weight).__name__ for weight in weights]
            raise ValueError(f"weights holds {kinds}; it must hold at least one IntWeight, and nothing else")
        first = weights[0]
        for other in weights[1:]:
            _check_joinable(first, other)
        form = first.form._replace(out_features=sum(weight.form.out_features for weight in weights))
        if _layout(first.device) is cpu_layout and len({weight.symmetric for weight in weights}) == 1:
            with torch.inference_mode(False):
                packed = cpu_layout.cat([(weight.packed, weight.form) for weight in weights], form)
            if packed is not None:
                return cls(packed, form, first.columns)
        parts = [weight._unpack() for weight in weights]
        zeros = None
        if any(part.zeros is not None for part in parts):
            symmetric = [torch.full_like(part.scales, first.form.midpoint, dtype=torch.uint8) for part in parts]
            zeros = torch.cat([s if p.zeros is None else p.zeros for p, s in zip(parts, symmetric, strict=True)], -2)
        plain = Planes(torch.cat([p.codes for p in parts], -2), torch.cat([p.scales for p in parts], -2), zeros)
        return cls._pack(plain, form, first.columns)

    @property
    def bits(self) -> int:
        return self.form.bits

    @property
    def group_size(self) -> int | None:
        return self.form.group_size

    @property
    def symmetric(self) -> bool:
        return self.packed.zeros is None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.packed.codes.shape[:-2], self.form.out_features, self.form.in_features))

    @property
    def device(self) -> torch.device:
        return self.packed.codes.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the scales. `quantize_weight` keeps that of the dense weight."""
        return self.packed.scales.dtype

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.packed, self.columns) if tensor is not None)

    @property
    def group_index(self) -> torch.Tensor | None:
        """Each column's group, or None if groups are consecutive runs of `group_size`."""
        if self.columns is None or self.group_size is None:
            return None
        return (stored_positions(self.columns, self.form.in_features) // self.group_size).int()

    def to_codes(self) -> Planes:
        """Copies of the `codes`, `scales` and `zeros` that `from_codes` would take, beside `group_index`."""
        plain = self._unpack()
        return plain._replace(codes=self.in_input_order(plain.codes))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.in_input_order(decode(self._unpack(), self.form)).to(dtype)

    def to(self, device: torch.device | str | int) -> IntWeight:
        if isinstance(device, torch.dtype):
            raise ValueError(f"device is {device}; an IntWeight cannot change its dtype (see dequantize)")
        target = torch.empty(0, device=device).device
        if target == self.device:
            return self
        codes, scales, zeros = self._unpack()
        plain = Planes(codes.to(target), scales.to(target), None if zeros is None else zeros.to(target))
        return self._pack(plain, self.form, None if self.columns is None else self.columns.to(target))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> IntWeight:
        """A copy of some rows, columns or experts, without requantising."""
        *rows, columns = full_index(key, len(self.shape))
        codes, scales, zeros = self.to_codes()
        group_index = self.group_index
        if self.group_size is not None:
            if group_index is None:
                group_index = torch.arange(self.form.in_features) // self.group_size
            group_index = group_index[columns]
        codes = codes[(*rows, columns)]
        check_weight_shape("the slice", codes.shape)
        zeros = None if zeros is None else zeros[tuple(rows)]
        return self.from_codes(codes, scales[tuple(rows)], zeros, self.bits, self.group_size, group_index)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles hold plain codes, because packed layouts change between releases and devices."""
        return IntWeight.from_codes, (*self.to_codes(), self.bits, self.group_size, self.group_index)

    def __deepcopy__(self, memo: dict[int, Any]) -> IntWeight:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Having this also turns off the fast paths of `nn.Transformer`, which read their layers' weights."""
        raise TypeError(
            f"{func.__name__} was given an IntWeight; use narrowgauge.linear, IntWeight.cat or dequantize(), "
            "or name the layer in `skip` if a model reads its weight directly"
        )

    def __repr__(self) -> str:
        return (
            f"IntWeight(shape={tuple(self.shape)}, bits={self.bits}, group_size={self.group_size}, "
            f"symmetric={self.symmetric}, device='{self.device}')"
        )

    def _unpack(self) -> Planes:
        return _layout(self.device).unpack(self.packed, self.form)

    def has_order_of(self, other: IntWeight) -> bool:
        ours, theirs = self.columns, other.columns
        return ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)

    def in_input_order(self, stored: torch.Tensor) -> torch.Tensor:
        if self.columns is None:
            return stored.contiguous()
        return stored[..., stored_positions(self.columns, self.form.in_features)]


def _check_joinable(first: IntWeight, other: IntWeight) -> None:
    def traits(weight: IntWeight) -> dict[str, object]:
        return {
            "bits": weight.bits,
            "group_size": weight.group_size,
            "in_features": weight.shape[-1],
            "experts": tuple(weight.shape[:-2]),
            "device": weight.device,
        }

    for (name, ours), theirs in zip(traits(first).items(), traits(other).values(), strict=True):
        if ours != theirs:
            raise ValueError(f"weights differ in {name} ({ours} and {theirs}); they must agree to be joined")
    if not first.has_order_of(other):
        raise ValueError("weights differ in group_index; they must agree to be joined")


def _check_codes(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bits: int,
    group_size: int | None,
    group_index: torch.Tensor | None,
) -> None:
    check_scheme(bits, group_size)
    for name, value in (("codes", codes), ("scales", scales), ("zeros", zeros), ("group_index", group_index)):
        if not isinstance(value, torch.Tensor) and (value is not None or name in ("codes", "scales")):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    check_weight_shape("codes", codes.shape)
    if codes.dtype != torch.uint8:
        raise ValueError(f"codes has dtype {codes.dtype}; it must be torch.uint8")
    if scales.dtype not in FLOATS:
        raise ValueError(f"scales has dtype {scales.dtype}; it must be float16, bfloat16 or float32")
    groups = count_groups(codes.shape[-1], group_size)
    if group_index is not None:
        if group_size is None:
            raise ValueError("group_index is given but group_size is None; per-channel weights have no groups")
        if group_index.shape != codes.shape[-1:]:
            raise ValueError(f"group_index has shape {tuple(group_index.shape)}; it must be ({codes.shape[-1]},)")
        if scales.ndim == codes.ndim:
            groups = scales.shape[-1]  # a shard's columns may use any of the whole layer's groups
        _check_whole_numbers("group_index", group_index, groups)
    expected = (*codes.shape[:-1], groups)
    for name, tensor in (("scales", scales), ("zeros", zeros)):
        if tensor is not None and tensor.shape != expected:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {expected}, one per row and group")
        if tensor is not None and tensor.device != codes.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on {codes.device}, with codes")
    _check_whole_numbers("codes", codes, 1 << bits)
    if zeros is not None:
        _check_whole_numbers("zeros", zeros, 1 << bits)


def _readable(values: torch.Tensor) -> bool:
    return not values.is_meta and not (values.is_cuda and torch.cuda.is_current_stream_capturing())


def _check_whole_numbers(name: str, values: torch.Tensor, limit: int) -> None:
    if not _readable(values):
        return
    low, high = (bound.item() for bound in values.aminmax())
    if not 0 <= low <= high < limit or (values.is_floating_point() and values.frac().any()):
        raise ValueError(f"{name} has values from {low} to {high}; they must be whole numbers from 0 to {limit - 1}")
