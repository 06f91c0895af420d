"""The attention ops as PyTorch custom ops, for the compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from ..runtime.plans import kinds
from . import aliasing, dispatch
from .checks import check_latent_memory
from .operands import Appended, Operands, Options, Rotation, Storage, result_dtype, result_shape
from .shard import Shard

Pair = tuple[torch.Tensor, torch.Tensor]
_WRITTEN = ("k", "v", "k_scale", "v_scale")
_STORAGE = (
    "Tensor{0} k, Tensor{1} v, Tensor? k_table, Tensor? v_table, Tensor? page_offsets, "
    "Tensor{2}? k_scale, Tensor{3}? v_scale"
)
_READS, _WRITES = _STORAGE.format(*[""] * 4), _STORAGE.format("(a!)", "(b!)", "(c!)", "(d!)")
_ATTEND = (
    "Tensor?[] operands, float? scale, SymInt? window, float? softcap, float? out_factor, str? style, "
    "int[]? shard"
    ") -> (Tensor, Tensor)"
)
_APPEND = "Tensor?[] appended, str? style) -> ()"


def _records(arguments: tuple[Any, ...]) -> tuple[Storage, Operands, Options]:
    *options, shard = arguments[8:]
    return Storage(*arguments[:7]), Operands(*arguments[7]), Options._make((*options, shard and Shard(*shard), True))


def _attend(*arguments: Any) -> Pair:
    cache, operands, options = _records(arguments)
    return dispatch.attend(cache, kinds(cache), operands, options, None, None)


def _attend_fake(*arguments: Any) -> Pair:
    cache, operands, options = _records(arguments)
    q, shape = operands.q, result_shape(operands.q, cache.v.shape[3])
    return q.new_empty(shape, dtype=result_dtype(operands, options)), q.new_empty(shape[:-1], dtype=torch.float32)


def _append(*arguments: Any) -> None:
    cache = Storage(*arguments[:7])
    dispatch.append(cache, kinds(cache), Appended(*arguments[7]), arguments[8])


attend = torch.library.custom_op("narrowgauge::attend", _attend, mutates_args=(), schema=f"({_READS}, {_ATTEND}")
append_and_attend = torch.library.custom_op(
    "narrowgauge::append_and_attend",
    _attend,
    mutates_args=_WRITTEN,
    schema=f"({_WRITES}, {_ATTEND}",
)
append = torch.library.custom_op("narrowgauge::append", _append, mutates_args=_WRITTEN, schema=f"({_WRITES}, {_APPEND}")
attend.register_fake(_attend_fake)
append_and_attend.register_fake(_attend_fake)


def _write_through_buffers(op: Any, name: str, rest: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Have the compiler replace `op` with one that takes each buffer once, and the views as numbers."""

    def on_views(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(*aliasing.join(*arguments[:4]), *arguments[4:])

    schema = f"(Tensor(a!)[] buffers, int[] owners, SymInt[] geometry, Tensor?[] others, {rest}"
    whole = torch.library.custom_op(f"narrowgauge::{name}", on_views(run), mutates_args=("buffers",), schema=schema)
    whole.register_fake(on_views(fake))

    @op.register_torch_dispatch(FunctionalTensorMode)
    def _(mode: Any, function: Any, types: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        with mode:
            return whole(*aliasing.split(Storage(*arguments[:7]), mode), *arguments[7:])


_write_through_buffers(append_and_attend, "append_and_attend_in_buffers", _ATTEND, _attend, _attend_fake)
_write_through_buffers(append, "append_in_buffers", _APPEND, _append, lambda *arguments: None)


# The compiler traces this and then drops it. Later stages could not check it, as they may make v a copy.
expect_latent = torch.library.custom_op("narrowgauge::expect_latent", check_latent_memory, mutates_args=())
expect_latent.register_fake(check_latent_memory)


@torch.library.custom_op("narrowgauge::rotate", mutates_args=())
def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, style: str) -> torch.Tensor:
    return dispatch.rotate(x, Rotation(cos, sin, positions), style, None)


@rotate.register_fake
def _(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("narrowgauge::merge", mutates_args=())
def merge(outs: torch.Tensor, stats: torch.Tensor, dim: int, base: float, scale: float) -> Pair:
    return dispatch.merge(outs, stats, dim, base, scale)


@merge.register_fake
def _(outs: torch.Tensor, stats: torch.Tensor, dim: int, *arguments: Any) -> Pair:
    shape = [size for axis, size in enumerate(outs.shape) if axis != dim % outs.ndim]
    return outs.new_empty(shape), outs.new_empty(shape[:-1], dtype=torch.float32)
