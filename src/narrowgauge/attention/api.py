"""`attention` and `merge_attention`."""

import math

import torch

from ..runtime.tracing import needs_dispatcher
from . import dispatch, ops
from .cache import KVCache, storage_of
from .checks import check_attention, check_merge, pair, refuse_gradients
from .operands import Operands, Optional, Options
from .rope import Rope, unpack
from .shard import Shard

Pair = tuple[torch.Tensor, torch.Tensor]


def attention(
    q: torch.Tensor,
    cache: KVCache,
    lengths: torch.Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Optional = None,
    softcap: float | None = None,
    mask: Optional = None,
    q_offsets: Optional = None,
    beam_table: Optional = None,
    shared_lengths: Optional = None,
    append: Pair | None = None,
    rope: Rope | None = None,
    out_scale: float | Optional = None,
    shard: Shard | None = None,
    return_lse: bool = False,
    out: Optional = None,
    lse_out: Optional = None,
) -> torch.Tensor | Pair:
    """Each row's new tokens attend to its cached ones, which end with them. A row with a bad length or page gives NaN.

    Args:
        q: `[batch, heads, dim]`, `[batch, new, heads, dim]`, or `[tokens, heads, dim]` with `q_offsets`.
        lengths: `[batch]`, counting the new tokens.
        scale: Of the logits, in place of 1 / sqrt(dim).
        window: How many tokens a query sees, itself included.
        sinks: `[heads]`, logits that take a share of the weight and have no value.
        softcap: Logits become softcap * tanh(logit / softcap).
        mask: Which new tokens see which, in place of causality: boolean `[batch, new, new]`, or bits in integer words.
        q_offsets: `[batch + 1]`, where each row's tokens start in q.
        beam_table: `[requests, beams, max_len]`, the beam that holds each position of each row.
        shared_lengths: `[groups]`. The rows are that many equal runs, whose first row holds their common prefix.
        append: The new tokens' k and v, to be stored first.
        rope: Rotates q, and the appended k. For MLA, it rotates the channels that follow the values'.
        out_scale: Makes the result FP8 e4m3, divided by this number or fp32 tensor.
        shard: The part of each sequence that the cache holds. Lengths, windows and positions are of the whole.
        return_lse: Also return the log-sum-exp: fp32, base e, of shape `q.shape[:-1]`.
        out: Where to put the result.
        lse_out: Where to put the log-sum-exp.
    """
    storage = storage_of(cache)
    operands, options = describe(
        q, lengths, scale, window, sinks, softcap, mask, q_offsets, beam_table, shared_lengths, append, rope, out_scale,
        shard, return_lse or lse_out is not None,
    )  # fmt: skip
    given = [t for t in (*operands, *storage, out, lse_out) if t is not None]
    refuse_gradients("attention", *given)
    if not needs_dispatcher(*given):
        result, lse = dispatch.attend(storage, cache._kind, operands, options, out, lse_out)
    else:
        check_attention(storage, operands, options, out, lse_out)
        op = ops.attend if append is None else ops.append_and_attend
        result, lse = op(*storage, list(operands), *options[:-2], shard and list(shard))
        lse = lse if lse_out is None else lse_out.copy_(lse)
        result = result if out is None else out.copy_(result)
    return (result, lse) if return_lse else result


def describe(
    q: torch.Tensor,
    lengths: torch.Tensor,
    scale: float | None = None,
    window: int | None = None,
    sinks: Optional = None,
    softcap: float | None = None,
    mask: Optional = None,
    q_offsets: Optional = None,
    beam_table: Optional = None,
    shared_lengths: Optional = None,
    append: Pair | None = None,
    rope: Rope | None = None,
    out_scale: float | Optional = None,
    shard: Shard | None = None,
    return_lse: bool = False,
) -> tuple[Operands, Options]:
    new_k, new_v = (None, None) if append is None else pair("append", append)
    (cos, sin, positions), style = unpack(rope)
    factor = None if out_scale is None or isinstance(out_scale, torch.Tensor) else out_scale
    factors = out_scale if factor is None else None
    if isinstance(shard, Shard) and shard.rank:  # or the merge would count them once for each rank
        sinks = None
    tensors = q, lengths, sinks, mask, q_offsets, beam_table, shared_lengths, factors, new_k, new_v, cos, sin, positions
    options = scale, window, softcap, factor, style, shard, return_lse
    # Without the records' constructors, which would take a tenth of a call's host time.
    return tuple.__new__(Operands, tensors), tuple.__new__(Options, options)


def merge_attention(
    outs: torch.Tensor, stats: torch.Tensor, *, dim: int = 0, base: float = math.e, scale: float = 1.0
) -> Pair:
    """Combine attention over parts of a sequence into attention over all of it, and its log-sum-exp.

    Args:
        outs: Each part's normalised result, with the values on the last axis. Any strides.
        stats: Log-sum-exps, of the shape of `outs` without its last axis, or (max, sum) pairs, with 2 in its place.
            An infinite one marks an empty part, whose values may be anything.
        dim: The axis of `outs` that the parts lie along.
        base: Of `stats`, and of the log-sum-exp that is returned.
        scale: Multiplies the result.
    """
    refuse_gradients("merge_attention", outs, stats)
    if not needs_dispatcher(outs, stats):
        return dispatch.merge(outs, stats, dim, base, scale)
    check_merge(outs, stats, dim, base, scale)
    return ops.merge(outs, stats, dim, base, scale)
