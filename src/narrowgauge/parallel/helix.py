"""`Helix`: attention over a cache that is sharded along the sequence."""

from typing import Any

import torch
import torch.distributed as dist

from ..attention.api import attention, merge_attention
from ..attention.cache import KVCache
from ..attention.checks import check_shard
from ..attention.shard import Shard
from ..runtime.checks import expect_tensor
from .ranks import Ranks

Pair = tuple[torch.Tensor, torch.Tensor]


def _fields(buffer: torch.Tensor, dim: int) -> Pair:
    """In a buffer, each head's output for a token is followed by 16 bytes that start with its log-sum-exp."""
    return buffer[..., :dim], buffer[..., dim:].view(torch.float32)[..., 0]


def attend_to_shard(
    q: torch.Tensor, cache: KVCache, lengths: torch.Tensor, shard: Shard, **options: Any
) -> torch.Tensor:
    """The send buffer. Heads are outermost, so each rank's part of it lies together."""
    dim = cache.v.shape[-1]
    sent = q.new_empty(q.shape[-2], *q.shape[:-2], dim + 16 // q.itemsize)
    out, lse = _fields(sent.movedim(0, -2), dim)
    attention(q, cache, lengths, shard=shard, out=out, lse_out=lse, **options)
    return sent


def merge_shards(received: torch.Tensor) -> Pair:
    """From `[ranks, heads, ..., bytes]`."""
    return merge_attention(*_fields(received.movedim(1, -2), received.shape[-1] - 16 // received.itemsize))


class Helix:
    """Every rank of `group` attends with all `heads` over its shard, and ends with the result for its own `heads`.

    Sequences are dealt out in runs of `block` tokens. All ranks must make this together, with the same arguments.
    """

    def __init__(self, heads: int, group: Any = None, *, block: int = 64) -> None:
        self._ranks = Ranks(group)
        with self._ranks.together() as facts:
            facts.update(heads=heads, block=block)
            self.heads, self._all_heads = self._ranks.share("heads", heads), heads
            self.shard = Shard(self._ranks.rank, self._ranks.size, block)
            check_shard(self.shard)

    def allocate(self, batch: int, max_len: int, kv_heads: int, dim: int, **options: Any) -> KVCache:
        """This rank's part of `KVCache.allocate`, for sequences of `max_len` tokens in all."""
        return KVCache.allocate(batch, max(self.shard.held(max_len), 1), kv_heads, dim, **options)

    def attention(
        self, q: torch.Tensor, cache: KVCache, lengths: torch.Tensor, *, return_lse: bool = False, **options: Any
    ) -> torch.Tensor | Pair:
        """`narrowgauge.attention`, for whole `lengths`. Every rank gives the same arguments, but for its cache."""
        expect_tensor("q", q)
        if q.ndim < 3 or q.shape[-2] != self._all_heads:
            raise ValueError(f"q has shape {list(q.shape)}; it must have all {self._all_heads} heads")
        if refused := {"out", "lse_out", "out_scale", "shard"} & options.keys():
            raise TypeError(f"Helix.attention takes no {refused.pop()}")
        sent = attend_to_shard(q, cache, lengths, self.shard, **options)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._ranks.group)
        out, lse = merge_shards(received.unflatten(0, (self._ranks.size, len(sent) // self._ranks.size)))
        return (out, lse) if return_lse else out
