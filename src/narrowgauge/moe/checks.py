"""The argument checks of `permute`, `combine` and `moe`, which their PyTorch forms share."""

from numbers import Integral
from typing import NamedTuple

import torch

from ..formats.fp8_format import MOST_ROWS
from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_format import FLOATS
from ..formats.int_weight import IntWeight
from ..formats.routed import Routed
from ..formats.splits import MOST_GROUPS
from ..gemm.checks import Weight
from ..gemm.epilogue import ACTIVATIONS
from ..runtime.checks import expect_tensor


class Routing(NamedTuple):
    """What `permute` did with each *slot*, which is token * top_k + choice. All three are int32."""

    splits: torch.Tensor  # [experts]
    slots: torch.Tensor  # [tokens * top_k]: each row's, or -1 past the splits
    rows: torch.Tensor  # [..., top_k]: each slot's, or -1 if its expert is not here

    @classmethod
    def of(cls, memory: torch.Tensor, ids: torch.Tensor, experts: int) -> "Routing":
        splits, slots, rows = memory.split(Routed(experts, ids.numel()).lengths)
        return cls(splits, slots, rows.view(ids.shape))


def check_tensors(**tensors: object) -> None:
    for name, value in tensors.items():
        expect_tensor(name, value)


def _check(
    name: str, tensor: torch.Tensor, shape: torch.Size, dtypes: tuple[torch.dtype, ...], like: torch.Tensor
) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != like.device:
        raise ValueError(
            f"{name} is {tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}; "
            f"it must be {tuple(shape)} of {' or '.join(map(str, dtypes))} on {like.device}"
        )


def check_permute(x: torch.Tensor, ids: torch.Tensor, experts: int) -> int:
    """Gives `experts` as a plain integer."""
    check_tensors(x=x, expert_ids=ids)
    if x.ndim == 0 or ids.ndim != x.ndim or ids.shape[-1] == 0 or ids.numel() > MOST_ROWS:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and expert_ids {tuple(ids.shape)}; they must be [..., in] and [..., top_k], "
            f"with a top_k of 1 or more and at most {MOST_ROWS} ids"
        )
    _check("x", x, x.shape, FLOATS, x)
    _check("expert_ids", ids, torch.Size((*x.shape[:-1], ids.shape[-1])), (torch.int32, torch.int64), x)
    if not isinstance(experts, Integral) or not 0 < experts <= MOST_GROUPS:
        raise ValueError(f"experts is {experts!r}; it must be a whole number from 1 to {MOST_GROUPS}")
    return int(experts)


def check_combine(y: torch.Tensor, routing: Routing, weights: torch.Tensor | None) -> None:
    check_tensors(y=y)
    if not isinstance(routing, Routing):
        raise TypeError(f"routing is a {type(routing).__name__}; it must be the Routing that permute returned")
    _check("y", y, torch.Size((routing.rows.numel(), y.shape[-1] if y.ndim else 1)), FLOATS, routing.rows)
    _check("routing.slots", routing.slots, y.shape[:1], (torch.int32,), y)
    _check("routing.rows", routing.rows, routing.rows.shape, (torch.int32,), y)
    if weights is not None:
        check_tensors(expert_weights=weights)
        _check("expert_weights", weights, routing.rows.shape, FLOATS, y)


def check_weights(gate_up: object, down: object) -> None:
    """What must hold before the weights can be described at all. This runs on every call."""
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, (IntWeight, FP8Tensor)):
            raise TypeError(f"{name} is a {type(weight).__name__}; it must be an IntWeight or an FP8Tensor")
        if isinstance(weight, FP8Tensor) and (weight.data.requires_grad or weight.scales.requires_grad):
            raise ValueError(f"{name} requires a gradient, which moe has only for x and expert_weights; detach it")


def check_moe(
    x: torch.Tensor, gate_up: Weight, down: Weight, ids: torch.Tensor, weights: torch.Tensor,
    activation: str | None, inputs: str, out: torch.Tensor | None,
) -> None:  # fmt: skip
    check_tensors(x=x, expert_ids=ids, expert_weights=weights)
    shape = tuple(down.shape)
    if len(shape) != 3 or 0 in shape or tuple(gate_up.shape) != (shape[0], 2 * shape[2], shape[1]):
        raise ValueError(
            f"gate_up has shape {tuple(gate_up.shape)} and down {shape}; "
            "they must be [experts, 2 * inner, hidden] and [experts, hidden, inner]"
        )
    if not x.device == gate_up.device == down.device:
        raise ValueError(f"x is on {x.device}, gate_up on {gate_up.device} and down on {down.device}; they must agree")
    check_permute(x, ids, int(shape[0]))
    _check("x", x, torch.Size((*x.shape[:-1], shape[1])), FLOATS, x)
    _check("expert_weights", weights, ids.shape, FLOATS, x)
    if out is not None:
        check_tensors(out=out)
        _check("out", out, x.shape, (x.dtype,), x)
    if activation not in tuple(ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}; it must be one of {tuple(ACTIVATIONS)}")
    allowed = ("auto", "16bit") + ("fp8",) * (isinstance(gate_up, FP8Tensor) and isinstance(down, FP8Tensor))
    if inputs not in allowed:
        raise ValueError(f"inputs is {inputs!r}; with these weights it must be one of {allowed}")
