"""The attention ops in plain PyTorch, on checked records. This is the path off the GPU."""

import math

import torch

from .operands import (
    FP8,
    LARGEST_CODE,
    MOST_TOKENS,
    Appended,
    Operands,
    Optional,
    Options,
    Rotation,
    Storage,
    mask_bits,
    result_dtype,
    result_shape,
)
from .shard import Shard

SMALLEST_SCALE = 2.0**-126


def rotate(x: torch.Tensor, rotation: Rotation, style: str | None) -> torch.Tensor:
    cos, sin, positions = rotation
    if cos is None or sin is None or positions is None:
        return x
    cos, sin = look_up(cos, sin, positions.reshape(x.shape[:-2]))
    return turn(x, cos, sin, style)


def _rotate_tail(x: torch.Tensor, cache: Storage, rotation: Rotation, style: str | None) -> torch.Tensor:
    """The last `cache.tail` channels, which without a tail is all."""
    return rotate(x[..., -cache.tail :], rotation, style)


def look_up(cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Both, as fp32 `[*positions.shape, 1, pairs]`."""
    known = (positions >= 0) & (positions < len(cos))
    angle = cos.new_full((2, *positions.shape, 1, cos.shape[1]), math.nan, dtype=torch.float32)
    angle[:, known] = torch.stack([cos[positions[known]], sin[positions[known]]])[:, :, None].float()
    return angle


def turn(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, style: str | None) -> torch.Tensor:
    pairs = cos.shape[-1]
    first, second = (
        (slice(pairs), slice(pairs, 2 * pairs)) if style == "neox" else (slice(i, 2 * pairs, 2) for i in (0, 1))
    )
    a, b, turned = x[..., first].float(), x[..., second].float(), x.clone(memory_format=torch.contiguous_format)
    turned[..., first], turned[..., second] = a * cos - b * sin, a * sin + b * cos
    return turned


def _narrow(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scaled = values.float() / scale
    if dtype == torch.int8:
        return scaled.nan_to_num(0).round().clamp(-128, 127).to(dtype)
    if dtype == FP8:
        return torch.where(values.isfinite(), scaled.clamp(-448, 448), math.nan).to(dtype)
    return scaled.to(dtype)


def _store(
    pool: torch.Tensor, scales: Optional, place: tuple[torch.Tensor, torch.Tensor], values: torch.Tensor
) -> None:
    scale = values.new_ones((), dtype=torch.float32) if scales is None else scales
    if scale.ndim == 3:
        largest = values.float().abs().amax(-1)
        fitted = (largest / largest.new_tensor(LARGEST_CODE[pool.dtype])).clamp_min(SMALLEST_SCALE)
        scale[place] = fitted = torch.where(largest.isfinite(), fitted, math.nan)
        scale = fitted
    pool[place] = _narrow(values, scale[..., None], pool.dtype)


def _load(pool: torch.Tensor, scales: Optional, place: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    values = pool[place].float()
    return values if scales is None else values * (scales[place] if scales.ndim == 3 else scales)[..., None]


def append(cache: Storage, appended: Appended, style: str | None) -> None:
    pages, page_size = cache.k.shape[:2]
    k_slots, v_slots = appended.k_slots.flatten().long(), appended.v_slots.flatten().long()
    kept = (torch.minimum(k_slots, v_slots) >= 0) & (torch.maximum(k_slots, v_slots) < pages * page_size)
    k_place, v_place = ((slots[kept] // page_size, slots[kept] % page_size) for slots in (k_slots, v_slots))
    keys = _rotate_tail(appended.new_k, cache, Rotation(*appended[-3:]), style)
    keys, values = (x.reshape(-1, *x.shape[-2:])[kept] for x in (keys, appended.new_v))
    if cache.tail:
        _store(cache.k, cache.k_scale, k_place, torch.cat([values, keys], -1))
        if cache.k_scale is not None and cache.v_scale is not None and cache.v_scale.ndim == 3:
            cache.v_scale[k_place] = cache.k_scale[k_place]
    else:
        _store(cache.k, cache.k_scale, k_place, keys)
        _store(cache.v, cache.v_scale, v_place, values)


def find_slots(cache: Storage, rows: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of K and of V, or -1 where the tables give none. It does not synchronise."""
    pages, page_size = cache.k.shape[:2]
    rows, positions = torch.broadcast_tensors(rows.long(), positions.long())
    known = (rows >= 0) & (rows < cache.rows) & (positions >= 0) & (positions < cache.capacity)
    if cache.rows == 0 or cache.capacity == 0:
        return (torch.full_like(rows, -1),) * 2
    rows, entries = rows * known, positions * known // page_size
    if cache.k_table is None:
        k_pages = v_pages = rows
    elif cache.page_offsets is None:
        k_pages = cache.k_table[rows, entries].long()
        v_pages = k_pages if cache.v_table is None else cache.v_table[rows, entries].long()
    else:
        entries = entries + cache.page_offsets[rows]
        known = known & (entries >= 0) & (entries < cache.page_offsets[rows + 1]) & (entries < len(cache.k_table))
        k_pages = v_pages = cache.k_table[entries * known].long()
    known = known & (torch.minimum(k_pages, v_pages) >= 0) & (torch.maximum(k_pages, v_pages) < pages)
    within = positions % page_size
    return torch.where(known, k_pages * page_size + within, -1), torch.where(known, v_pages * page_size + within, -1)


class _Request:
    """One row of a batch."""

    def __init__(self, cache: Storage, operands: Operands, row: int, tokens: slice, length: int, shard: Shard) -> None:
        self.cache, self.operands, self.row, self.tokens, self.length = cache, operands, row, tokens, length
        self.shard = shard
        self.new = tokens.stop - tokens.start
        self.positions = torch.arange(length - self.new, length, device=operands.q.device)
        beams, shared, mask = operands.beam_table, operands.shared_lengths, operands.mask
        self.sharers = 1 if shared is None else cache.rows // len(shared)
        self.shared = 0 if shared is None else int(shared[row // self.sharers])
        self.mask = None if mask is None else mask[tokens] if mask.ndim == 2 else mask[row, : self.new]
        capacity = cache.capacity if beams is None else min(cache.capacity, beams.shape[2])
        shared_fits = 0 <= self.shared <= capacity
        if cache.page_offsets is not None:
            start, end = cache.page_offsets[row : row + 2].tolist()
            capacity = min(capacity, max(end - start, 0) * cache.k.shape[1])
        self.leader_appends_from = MOST_TOKENS  # from there on, the prefix cannot be read in the same call
        self.sound = (
            0 <= length <= MOST_TOKENS
            and shard.held(length) <= capacity
            and shared_fits
            and (self.mask is None or min(len(self.mask), self.mask.shape[1] * mask_bits(self.mask)) >= self.new)
        )

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(-1, *tensor.shape[-2:])[self.tokens]

    def rotation(self) -> Rotation:
        cos, sin, given = self.operands[-3:]
        return Rotation(cos, sin, self.positions if given is None else given.flatten()[self.tokens])

    def append(self, k: torch.Tensor, v: torch.Tensor, style: str | None) -> None:
        slots = find_slots(self.cache, self.positions.new_tensor(self.row), self.shard.places(self.positions))
        append(self.cache, Appended(self.own(k), self.own(v), *slots, *self.rotation()), style)

    def holders(self, cached: torch.Tensor) -> torch.Tensor:
        """The row that holds each position."""
        rows, table = torch.full_like(cached, self.row), self.operands.beam_table
        if table is not None:
            request, own = divmod(self.row, table.shape[1])
            beams = table[request, own, cached]
            rows = torch.where((beams >= 0) & (beams < table.shape[1]), rows - own + beams, -1)
        leader = torch.where(cached < self.leader_appends_from, self.row - self.row % self.sharers, -1)
        rows = torch.where(cached < self.shared, leader, rows)
        return rows if self.operands.new_k is None else torch.where(cached >= self.positions[0], self.row, rows)

    def visible(self, cached: torch.Tensor, window: int) -> torch.Tensor:
        """[new, cached]"""
        behind = self.positions[:, None] - cached
        if self.mask is None:
            return (behind >= 0) & (behind < window)
        drafts, bits = (cached - self.positions[0]).clamp_min(0), mask_bits(self.mask)
        allowed = (self.mask.long()[:, drafts // bits] >> drafts % bits & 1).bool()
        return (allowed | (cached < self.positions[0])) & (behind < window) & (self.positions[:, None] >= 0)

    def attend(self, options: Options) -> tuple[torch.Tensor, torch.Tensor] | None:
        """None if a table leads out of the cache."""
        cache, (_, page_size, kv_heads, dim) = self.cache, self.cache.k.shape
        window = min(options.window or 1 << 62, 1 << 62)
        span = max(self.length - self.new + 1 - window, 0), self.length
        places = torch.arange(self.shard.held(span[0]), self.shard.held(span[1]), device=self.positions.device)
        cached = self.shard.positions(places)
        k_slots, v_slots = find_slots(cache, self.holders(cached), places)
        if (k_slots < 0).any():
            return None
        k = _load(cache.k, cache.k_scale, (k_slots // page_size, k_slots % page_size))
        v = _load(cache.v, cache.v_scale, (v_slots // page_size, v_slots % page_size))
        q = self.own(self.operands.q)
        q = torch.cat([q[..., : -cache.tail], _rotate_tail(q, cache, self.rotation(), options.style)], -1)
        q = q.float().unflatten(1, (kv_heads, -1))
        logits = torch.einsum("nhgd,thd->nhgt", q, k) * (dim**-0.5 if options.scale is None else options.scale)
        if options.softcap is not None:
            logits = options.softcap * (logits / options.softcap).tanh()
        logits = torch.where(self.visible(cached, window)[:, None, None], logits, -math.inf)
        if self.operands.sinks is not None:
            sinks = self.operands.sinks.float().reshape(kv_heads, -1, 1)
            logits = torch.cat([logits, sinks.expand(self.new, -1, -1, -1)], -1)
        lse = logits.logsumexp(-1, keepdim=True)
        out = torch.einsum("nhgt,thd->nhgd", logits.softmax(-1)[..., : len(v)], v)
        lse = torch.where(lse == math.inf, math.nan, lse)
        return torch.where(lse == -math.inf, 0, out).flatten(1, 2), lse.flatten(1)


def _requests(cache: Storage, operands: Operands, tokens: int, shard: Shard) -> list[_Request]:
    if operands.q_offsets is None:
        edges = [row * tokens // max(cache.rows, 1) for row in range(cache.rows + 1)]
    else:
        edges = operands.q_offsets.clamp(0, tokens).tolist()
    return [
        _Request(cache, operands, row, slice(edges[row], edges[row + 1]), length, shard)
        for row, length in enumerate(operands.lengths.tolist())
        if edges[row] < edges[row + 1]
    ]


def attend(cache: Storage, operands: Operands, options: Options) -> tuple[torch.Tensor, torch.Tensor]:
    q, shape = operands.q, result_shape(operands.q, cache.v.shape[3])
    out = q.new_zeros((q.shape[:-2].numel(), *shape[-2:]), dtype=torch.float32)
    lse = out.new_full(out.shape[:-1], -math.inf)
    requests = _requests(cache, operands, len(out), options.shard or Shard())
    for request in requests:
        if request.sound and operands.new_k is not None and operands.new_v is not None:
            request.append(operands.new_k, operands.new_v, options.style)
            if request.shared and request.row % request.sharers == 0 and request.length > 0:
                for other in requests:
                    if other.row // request.sharers == request.row // request.sharers:
                        other.leader_appends_from = request.length - request.new
    with torch.autocast(q.device.type, enabled=False):
        for request in requests:
            result = request.attend(options) if request.sound else None
            out[request.tokens], lse[request.tokens] = result or (math.nan, math.nan)
    scale = out.new_tensor(options.out_factor or 1.0) if operands.out_scale is None else operands.out_scale
    return _narrow(out, scale, result_dtype(operands, options)).view(shape), lse.view(q.shape[:-1])


def merge(
    outs: torch.Tensor, stats: torch.Tensor, dim: int, base: float, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    dim, stats = dim % outs.ndim, stats.float()
    if stats.ndim == outs.ndim:
        logs = torch.where(stats[..., 0].isinf(), -math.inf, stats[..., 0] * math.log(base) + stats[..., 1].log())
    else:
        logs = torch.where(stats.isinf(), -math.inf, stats * math.log(base))
    terms = torch.where(logs[..., None] == -math.inf, 0, outs.float() * logs.softmax(dim)[..., None])
    return (terms.sum(dim) * scale).to(outs.dtype).contiguous(), (logs.logsumexp(dim) / math.log(base)).contiguous()
