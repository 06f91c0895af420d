"""Runs the attention ops on real tensors. Triton is imported only for a GPU: it is slow to, and only Linux has it."""

from collections.abc import Hashable
from functools import partial

import torch

from ..runtime.plans import Plan, Plans, kinds
from . import checks, plain
from .operands import Appended, Operands, Optional, Options, Rotation, Storage, result_dtype, result_shape

Pair = tuple[torch.Tensor, torch.Tensor]


def _attend_plainly(options: Options, cache: Storage, operands: Operands, out: Optional, lse_out: Optional) -> Pair:
    result, lse = plain.attend(cache, operands, options)
    return result if out is None else out.copy_(result), lse if lse_out is None else lse_out.copy_(lse)


def _attend_to_nothing(dtype: torch.dtype, cache: Storage, operands: Operands, out: Optional, _: Optional) -> Pair:
    q, shape = operands.q, result_shape(operands.q, cache.v.shape[3])
    return q.new_empty(shape, dtype=dtype) if out is None else out, q.new_empty(shape[:-1], dtype=torch.float32)


def _plan_attention(cache: Storage, operands: Operands, options: Options, out: Optional, lse_out: Optional) -> Plan:
    checks.check_attention(cache, operands, options, out, lse_out)
    if operands.q.numel() == 0:
        return partial(_attend_to_nothing, result_dtype(operands, options))
    if not cache.k.is_cuda:
        return partial(_attend_plainly, options)
    from .cuda_attend import Attend

    return Attend(cache, operands, options, out, lse_out)


def _plan_append(cache: Storage, appended: Appended, style: str | None) -> Plan:
    checks.check_append(cache, appended)
    if not cache.k.is_cuda:
        return partial(plain.append, style=style)
    from .cuda_tokens import Append

    return Append(cache, appended, style)


def _plan_rotate(x: torch.Tensor, rotation: Rotation, style: str, out: Optional) -> Plan:
    checks.check_rotate(x, rotation, out)
    if not x.is_cuda:
        return partial(plain.rotate, style=style)
    from .cuda_tokens import Rotate

    return Rotate(x, rotation, style)


def _plan_merge(outs: torch.Tensor, stats: torch.Tensor, dim: int, base: float, scale: float) -> Plan:
    checks.check_merge(outs, stats, dim, base, scale)
    if not outs.is_cuda:
        return partial(plain.merge, dim=dim, base=base, scale=scale)
    from .cuda_merge import Merge

    return Merge(outs, stats, dim, base, scale)


_attention, _append = Plans(_plan_attention), Plans(_plan_append)
_rotate, _merge = Plans(_plan_rotate), Plans(_plan_merge)


def attend(
    cache: Storage, cache_kind: Hashable, operands: Operands, options: Options, out: Optional, lse_out: Optional
) -> Pair:
    """The log-sum-exp may be missing unless it was asked for."""
    key = cache_kind, kinds(operands), (out is None and lse_out is None) or kinds((out, lse_out)), options
    return _attention.find(key, cache, operands, options, out, lse_out)(cache, operands, out, lse_out)


def append(cache: Storage, cache_kind: Hashable, appended: Appended, style: str | None) -> None:
    _append.find((cache_kind, kinds(appended), style), cache, appended, style)(cache, appended)


def rotate(x: torch.Tensor, rotation: Rotation, style: str, out: Optional) -> torch.Tensor:
    result = _rotate.find((kinds((x, out, *rotation)), style), x, rotation, style, out)(x, rotation)
    return result if out is None else out.copy_(result)


def merge(outs: torch.Tensor, stats: torch.Tensor, dim: int, base: float, scale: float) -> Pair:
    return _merge.find((kinds((outs, stats)), dim, base, scale), outs, stats, dim, base, scale)(outs, stats)
