"""The PyTorch forms of the attention ops, with the ops' own arguments and checks."""

import math
from typing import Any

import torch

from . import checks, plain
from .api import Pair, describe
from .cache import KVCache, OneOrPair, describe_append, storage_of
from .operands import Optional
from .rope import Rope, unpack


def attention(
    q: torch.Tensor,
    cache: KVCache,
    lengths: torch.Tensor,
    *,
    out: Optional = None,
    lse_out: Optional = None,
    **settings: Any,
) -> torch.Tensor | Pair:
    storage, (operands, options) = storage_of(cache), describe(q, lengths, **settings)
    checks.check_attention(storage, operands, options, out, lse_out)
    result, lse = plain.attend(storage, operands, options)
    result = result if out is None else out.copy_(result)
    lse = lse if lse_out is None else lse_out.copy_(lse)
    return (result, lse) if options.return_lse else result


def merge_attention(
    outs: torch.Tensor, stats: torch.Tensor, *, dim: int = 0, base: float = math.e, scale: float = 1.0
) -> Pair:
    checks.check_merge(outs, stats, dim, base, scale)
    return plain.merge(outs, stats, dim, base, scale)


def append(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: OneOrPair, *, rope: Rope | None = None) -> None:
    appended, style = describe_append(cache, k, v, slots, rope)
    checks.check_append(storage_of(cache), appended)
    plain.append(storage_of(cache), appended, style)


def apply_rope(rope: Rope, x: torch.Tensor) -> torch.Tensor:
    rotation, style = unpack(rope)
    checks.check_rotate(x, rotation, None)
    return plain.rotate(x, rotation, style)
