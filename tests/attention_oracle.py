"""Random problems for `attention`, and their results as a float64 formula that shares no code with the library.

A problem's tokens are drawn first, then scattered over pools that hold NaN everywhere else. The formula works on the
tokens as drawn, so it never reads a page table.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

import narrowgauge as ng

BF16, FP16, FP8, INT8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8
LARGEST = {FP8: 448, INT8: 127}
GUARD = 256


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def poisoned(*shape, dtype, device):
    """NaN, or 127 in int8."""
    if dtype.itemsize == 1:
        return torch.full(shape, 0x7F, dtype=INT8, device=device).view(dtype)
    return torch.full(shape, math.nan, dtype=dtype, device=device)


def randn(*shape, device, dtype=BF16, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_within(result, expected, allowed, what="values"):
    assert result.shape == expected.shape
    result = result.double()
    wrong = ~(((result - expected).abs() <= allowed) & expected.isfinite() | (result == expected))
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} {what} are wrong, first at {first}: "
            f"{float(result[first])} for {float(expected[first])}"
        )


def precision(dtype):
    """In fp32, the rounding of each logit's sum counts for more than that of the result."""
    return max(torch.finfo(dtype).eps, 2**-18)


def half_step(values, dtype):
    """The most that rounding to `dtype` moves these values, after a few fp32 operations."""
    if dtype == INT8:
        return 0.5 + 2**-20 * values.abs()
    info = torch.finfo(dtype)
    return (info.eps / 2 + 2**-20) * values.abs().clamp_min(info.tiny)


def saturate(values, dtype):
    return values.clamp(*{FP8: (-448, 448), INT8: (-128, 127)}.get(dtype, (-math.inf, math.inf)))


def assert_stored(codes, scales, values, fitted):
    """`codes` are `values` over `scales`, rounded to nearest. `fitted` scales follow each vector's largest value."""
    values, scales = values.double(), scales.double()
    if fitted:
        expected = values.abs().amax(-1) / LARGEST[codes.dtype]
        assert_within(scales, expected, 2**-21 * expected, "scales")
    expected = saturate(values / scales[..., None], codes.dtype)
    assert_within(codes, expected, half_step(expected, codes.dtype), "stored values")


def rope_tables(positions, pairs, device):
    """Of 8 significant bits, so that fp32 rotates 16-bit values with one rounding, whatever the order."""
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * 10000 ** -(torch.arange(pairs) / pairs)
    return angles.cos().to(BF16).float().to(device), angles.sin().to(BF16).float().to(device)


def rotated(x, cos, sin, positions, style):
    """`[..., heads, dim]`, as products of complex numbers."""
    width, x = 2 * cos.shape[1], x.double()
    turn = torch.complex(cos[positions].double(), sin[positions].double())[..., None, :]
    shape, axis = ((2, -1), -2) if style == "neox" else ((-1, 2), -1)
    z = torch.complex(*x[..., :width].unflatten(-1, shape).unbind(axis)) * turn
    return torch.cat([torch.stack([z.real, z.imag], axis).flatten(-2), x[..., width:]], -1)


def dense_attention(q, k, v, visible, scale=None, softcap=None, sinks=None):
    """The result, its log-sum-exp, and the root of the sum of its squared terms.

    q is `[rows, new, heads, dim]`, k and v `[rows, tokens, kv_heads, dim]`, and `visible` `[rows, new, tokens]`.
    """
    q, k, v = q.double().unflatten(2, (k.shape[2], -1)), k.double(), v.double()
    logits = torch.einsum("rnhgd,rthd->rnhgt", q, k) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.masked_fill(~visible[:, :, None, None], -math.inf)
    sink = logits.new_full((), -math.inf) if sinks is None else sinks.double().view(k.shape[2], -1, 1)
    logits = torch.cat([logits, sink.expand(*logits.shape[:-1], 1)], -1)
    top = logits.amax(-1, keepdim=True).clamp_min(-1e300)
    weights = (logits - top).exp()
    total = weights.sum(-1, keepdim=True)
    weights = weights[..., :-1] / total.clamp_min(1)
    out = torch.einsum("rnhgt,rthd->rnhgd", weights, v)
    spread = torch.einsum("rnhgt,rthd->rnhgd", weights.square(), v.square()).sqrt()
    return out.flatten(2, 3), (top + total.log()).flatten(2), spread.flatten(2, 3)


def assert_attention(out, expected, spread, dtype, out_scale=None):
    """Each element may differ by its own rounding, and by what rounding the probabilities to `dtype` does to it."""
    # Independent relative errors of at most eps / 2 in the terms: this is seven standard deviations of their sum.
    allowed = precision(dtype) * (1.5 * spread + expected.abs() + torch.finfo(dtype).tiny * (spread > 0))
    if out_scale is not None:
        expected, allowed = saturate(expected / out_scale, FP8), allowed / out_scale
        allowed = allowed + half_step(expected.abs() + allowed, FP8)
    assert out.dtype == (dtype if out_scale is None else FP8)
    assert_within(out, expected, allowed, "outputs")


def separate_pools(empty, pages, page_size, heads, dim):
    return empty(pages, page_size, heads, dim), empty(pages, page_size, heads, dim)


def vllm(empty, pages, page_size, heads, dim):
    return empty(pages, heads, page_size, 2 * dim).transpose(1, 2).chunk(2, -1)


@dataclass
class Settings:
    """Tests keep to these defaults where they can, because most changes compile another kernel."""

    lengths: tuple = (37, 1, 300, 0, 129, 64)
    new: int | tuple | None = None  # a tuple of counts packs q
    outside: tuple = (0, 0)  # tokens of a packed q before the first offset and after the last
    kv_heads: int = 2
    group: int = 4
    dim: int = 128
    value_dim: int | None = None  # for MLA
    dtype: torch.dtype = BF16
    cache_dtype: torch.dtype | None = None
    scales: str | tuple | None = None  # "tensor", "head" or "token", or one each for K and V
    addressing: str = "paged"  # "contiguous", "csr", or "pair": a table each for K and V
    page_size: int = 16
    capacity: int | None = None
    layout: Callable = separate_pools
    indices: torch.dtype = torch.int32
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: torch.dtype | None = None
    mask: torch.dtype | None = None
    mask_by_token: bool = False
    allowed: list | None = None  # the mask's truth values, in place of random ones
    beams: int | None = None
    sources: torch.Tensor | None = None  # the beam table, in place of a random one
    shared: tuple | None = None
    append: bool = False
    rope: str | None = None
    pairs: int | None = None
    positions: bool = False
    out_scale: float | torch.Tensor | None = None
    return_lse: bool = True
    values: Callable | None = None  # V from (row, position, head), and then q is 0
    v_size: float = 1.0
    seed: int = 0


def ramp(row, position, head):
    return position


class Problem:
    """The arguments of one call, as `q`, `cache`, `lengths` and `options`. Tests may change them in place."""

    def __init__(self, device, **settings):
        self.device, self.settings = device, Settings(**settings)
        s = self.settings
        self.cache_dtype, self.latent = s.cache_dtype or s.dtype, s.value_dim or 0
        self.generator = torch.Generator().manual_seed(s.seed)
        self.rows, self.longest = len(s.lengths), max(1, *s.lengths, *(s.shared or ()))
        self.lengths = self._indices(s.lengths)
        self.options = {name: getattr(s, name) for name in ("scale", "window", "softcap", "out_scale", "return_lse")}
        self.memory = []
        self._draw_queries()
        self.out_shape = (*self.q.shape[:-1], s.value_dim or s.dim)
        self._draw_mask()
        self._draw_cache()

    def _indices(self, values):
        return torch.as_tensor(values).to(self.device, self.settings.indices)

    def _arange(self, count):
        return torch.arange(count, device=self.device)

    def _randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def _rand(self, *shape):
        return torch.rand(shape, generator=self.generator).to(self.device)

    def _randint(self, end, *shape):
        return torch.randint(end, shape, generator=self.generator).to(self.device)

    def _garbage(self, *shape):
        return self._indices([-1, 0, 2**31 - 1, -(2**31), 10**6])[self._randint(5, *shape)]

    def _empty(self, *shape, dtype=None):
        self.memory.append(poisoned(math.prod(shape) + 2 * GUARD, dtype=dtype or self.cache_dtype, device=self.device))
        return self.memory[-1][GUARD:-GUARD].view(shape)

    def _draw_queries(self):
        s, heads = self.settings, self.settings.kv_heads * self.settings.group
        packed = isinstance(s.new, tuple)
        counts = s.new if packed else (s.new or 1,) * self.rows
        offsets = list(itertools.accumulate(counts, initial=s.outside[0]))
        if packed:
            self.options["q_offsets"] = self._indices(offsets)
        leading = (offsets[-1] + s.outside[1],) if packed else (self.rows, s.new) if s.new else (self.rows,)
        self.counts, self.most = self._indices(counts).long(), max(1, *counts)
        # [rows, most]: which new tokens exist, and where they lie in q.
        self.real = self._arange(self.most) < self.counts[:, None]
        self.tokens = (self._indices(offsets[:-1])[:, None] + self._arange(self.most)) * self.real

        qkv = self._randn(*leading, heads + 2 * s.kv_heads * s.append, s.dim).to(s.dtype)
        self.q = qkv[..., :heads, :]
        if s.values:
            self.q.zero_()
        if s.append:
            k, v = qkv[..., heads:, :].chunk(2, -2)
            self.options["append"] = k, (k[..., : s.value_dim] if self.latent else v).mul_(s.v_size)
        if s.sinks:
            self.options["sinks"] = (2 + 2 * self._randn(heads)).to(s.sinks)
        if s.rope:
            self.cos, self.sin = rope_tables(self.longest + 7, s.pairs or (s.dim - self.latent) // 2, self.device)
            self.positions = self._indices(self._randint(len(self.cos), *leading)) if s.positions else None
            self.options["rope"] = ng.Rope(self.cos, self.sin, style=s.rope, positions=self.positions)

    def _draw_mask(self):
        s, most = self.settings, self.most
        self.allowed = torch.ones(self.rows, most, most, dtype=torch.bool, device=self.device).tril()
        if s.mask is None:
            return
        self.allowed = mask = self._rand(self.rows, most, most) < 0.5
        if s.allowed is not None:
            self.allowed[:] = self._indices(s.allowed)
        if s.mask != torch.bool:
            width = 8 * s.mask.itemsize
            padded = torch.nn.functional.pad(self.allowed.long(), (0, -most % width), value=1)
            words = (padded.unflatten(-1, (-1, width)) << self._arange(width)).sum(-1)
            mask = words.to(torch.int32 if width == 32 else torch.int16)
        self.options["mask"] = (mask[self.real] if s.mask_by_token else mask).view(s.mask)

    def _draw_holders(self):
        """[rows, longest]: the row that holds each position, and whether it is written before the call."""
        s, position, own = self.settings, self._arange(self.longest), self._arange(self.rows)[:, None]
        first_new = (self.lengths - self.counts)[:, None]
        self.fresh = (position >= first_new) & (position < self.lengths[:, None]) & s.append
        needed = (position < self.lengths[:, None]) & (position > first_new - min(s.window or 2**30, 2**30))
        holders, in_prefix = own.expand(-1, self.longest), torch.zeros_like(needed)
        if s.shared:
            self.options["shared_lengths"], run = self._indices(s.shared), self.rows // len(s.shared)
            in_prefix = position < self.options["shared_lengths"][own // run]
        if s.beams:
            sources = self._randint(s.beams, *holders.shape) if s.sources is None else s.sources.to(self.device)
            holders = own - own % s.beams + sources
            table = self._garbage(self.rows, self.longest + 3)
            table[:, :-3] = torch.where(needed & ~self.fresh & ~in_prefix, sources, table[:, :-3])
            self.options["beam_table"] = table.view(-1, s.beams, self.longest + 3)
        if s.shared:
            holders = torch.where(in_prefix, own - own % run, holders)
        holders = torch.where(self.fresh, own, holders)
        used, read = torch.zeros_like(needed), (needed | in_prefix) & ~self.fresh
        used[holders[read], position.expand_as(read)[read]] = True
        assert not (used & self.fresh).any(), "one row would read what another appends"
        return holders, used

    def _draw_pages(self, used):
        """The number and size of the pages, and K's and V's page of each `[row, position]`."""
        s, capacity = self.settings, self.settings.capacity or self.longest + 20
        if s.addressing == "contiguous":
            return self.rows, capacity, [self._arange(self.rows)[:, None].expand_as(used)] * 2
        width, tables = -(-capacity // s.page_size), 2 if s.addressing == "pair" else 1
        padded = torch.nn.functional.pad(used, (0, width * s.page_size - self.longest))
        live = padded.view(self.rows, 1, width, s.page_size).any(-1).expand(-1, tables, -1)
        count = int(live.sum())
        self.table = self._garbage(*live.shape)
        self.table[live] = self._indices(1 + torch.randperm(count + 2, generator=self.generator)[:count])
        if s.addressing == "csr":
            listed = live[:, 0].flip(1).cumsum(1).flip(1) > 0
            listed |= self._arange(width) * s.page_size < self.lengths[:, None]
            self.page_offsets = self._indices([0, *listed.sum(1).cumsum(0).tolist()])
            self.page_indices = torch.cat([self.table[:, 0][listed], self._garbage(3)])
        entries = self._arange(self.longest) // s.page_size
        return count + 3, s.page_size, [self.table[:, which, entries].long() for which in (0, -1)]

    def _draw_tokens(self, kind, size, formula):
        """The codes of every row and position, their scales, and the scales as the cache takes them if fixed."""
        s, dtype = self.settings, self.cache_dtype
        shape = (self.rows, self.longest, s.kv_heads)
        if formula:
            given = formula(*torch.meshgrid(*map(self._arange, shape), indexing="ij"))
            values = self._rand(*shape, s.dim).copy_(torch.as_tensor(given)[..., None])
        else:
            values = self._randn(*shape, s.dim) * (0.5 + self._rand(*shape, 1)) * size
        if kind == "token":
            scales = values.abs().amax(-1).clamp_min(1e-30) / LARGEST[dtype]
        elif kind:
            scales = (0.7 + 0.6 * self._rand(*shape[2:] * (kind == "head"))) * size * 3 / LARGEST.get(dtype, 4)
        else:
            scales = values.new_ones(())
        codes = saturate(values / scales[..., None], dtype)
        return (codes.round() if dtype == INT8 else codes).to(dtype), scales.expand(shape), scales if kind else None

    def _draw_cache(self):
        s, position = self.settings, self._arange(self.longest)
        holders, used = self._draw_holders()
        pages, page_size, numbers = self._draw_pages(used | self.fresh)
        pools = s.layout(self._empty, pages, page_size, s.kv_heads, s.dim)
        kinds = s.scales if isinstance(s.scales, tuple) else (s.scales,) * 2
        self.dense, self.places, factors = [], [], []
        sides = list(zip(pools, numbers, kinds, (1, s.v_size), (None, s.values), strict=True))
        for pool, number, kind, size, formula in sides[bool(self.latent) :]:
            codes, scales, factor = self._draw_tokens(kind, size, formula)
            self.places.append(torch.stack([number, (position % page_size).expand_as(number)]))
            place = tuple(self.places[-1][:, used])
            bits(pool)[place] = bits(codes)[used]
            if kind == "token":
                factor = self._empty(*pool.shape[:3], dtype=torch.float32)
                factor[place] = scales[used]
            factors.append(factor)
            self.dense.append((codes.double() * scales.double()[..., None])[holders, position])
        if self.latent:
            pools, factors = (pools[1], pools[1][..., : s.value_dim]), (factors[0], None)
        named = {"k_scale": factors[0], "v_scale": factors[1]}
        if s.addressing == "csr":
            self.cache = ng.KVCache.from_csr(*pools, self.page_offsets, self.page_indices, **named)
        elif s.addressing == "contiguous":
            self.cache = ng.KVCache(*pools, **named)
        else:
            self.cache = ng.KVCache(
                *pools, self.table[:, 0] if s.addressing == "paged" else self.table.unbind(1), **named
            )

    def _new_positions(self):
        return (self.lengths - self.counts)[:, None] + self._arange(self.most)

    def _by_row(self, x, rotate):
        """`[rows, most, heads, dim]` from something shaped like q."""
        s, x = self.settings, x.flatten(0, -3)[self.tokens]
        if not (rotate and s.rope):
            return x
        positions = self.positions.flatten()[self.tokens] if s.positions else self._new_positions()
        turned = rotated(x[..., self.latent :], self.cos, self.sin, positions.clamp(0, len(self.cos) - 1), s.rope)
        return torch.cat([x[..., : self.latent], turned.float().to(s.dtype)], -1)

    def _halves(self):
        return zip((self.cache.k, self.cache.v), (self.cache.k_scale, self.cache.v_scale), self.places, strict=False)

    def _take_appended(self, sound):
        """Check the stored tokens, and attend to them as stored."""
        fresh = self.fresh & sound[:, None]
        drafts = self.real & (self._new_positions() >= 0) & sound[:, None]
        for which, (pool, scales, places) in enumerate(self._halves()):
            place, fitted = tuple(places[:, fresh]), scales is not None and scales.ndim == 3
            codes = bits(pool)[place].view(pool.dtype)
            scales = scales[place] if fitted else self.q.new_ones(()) if scales is None else scales
            assert_stored(codes, scales, self._by_row(self.options["append"][which], which == 0)[drafts], fitted)
            self.dense[which][fresh] = codes.double() * scales.double()[..., None]

    def _snapshot(self):
        """The cache's memory and its guards, with the new tokens' places blanked."""
        copies = {memory.untyped_storage().data_ptr(): bits(memory).clone() for memory in self.memory}
        for pool, scales, places in self._halves():
            for view in (pool, scales) if scales is not None and scales.ndim == 3 else (pool,):
                copy = copies[view.untyped_storage().data_ptr()]
                copy.as_strided(view.shape, view.stride(), view.storage_offset())[tuple(places[:, self.fresh])] = 0
        return copies.values()

    def expected(self):
        """`dense_attention` by row and new token, at the lengths as they are now."""
        s, position, mine = self.settings, self._arange(self.longest), self._new_positions()[..., None]
        draft = position - mine[:, :1]
        allowed = self.allowed.gather(2, draft.clamp(0, self.most - 1).expand(-1, self.most, -1))
        visible = (allowed | (draft < 0)) & (position < self.lengths[:, None, None]) & (mine >= 0)
        if s.window:
            visible &= mine - position < s.window
        q = self._by_row(self.q, True)
        k, v = self.dense[0], self.dense[-1][..., : s.value_dim]
        return dense_attention(q, k, v, visible, s.scale, s.softcap, self.options.get("sinks"))

    def call(self, function=ng.attention, **changes):
        return function(self.q, self.cache, self.lengths, **self.options | changes)

    def run(self, function=ng.attention):
        """Call into a guarded `out`, and see that nothing else is written but the new tokens."""
        dtype, shape = self.q.dtype if self.settings.out_scale is None else FP8, self.out_shape
        guarded = poisoned(shape[0] + 2, *shape[1:-1], shape[-1] + 16, dtype=dtype, device=self.device)
        inputs, before = [self.q, self.lengths, *self.options.get("append", ())], self._snapshot()
        copies, blank = [tensor.clone() for tensor in inputs], bits(guarded).clone()
        result = self.call(function, out=guarded[1:-1, ..., :-16])
        out, lse = result if self.settings.return_lse else (result, None)
        assert out.data_ptr() == guarded[1].data_ptr()
        blank[1:-1, ..., :-16] = bits(out)
        assert torch.equal(bits(guarded), blank), "the guards around out were written"
        assert all(map(torch.equal, before, self._snapshot())), "the cache was written outside the new tokens"
        assert all(map(same_bits, inputs, copies)), "an input was written"
        return out, lse

    def verify(self, out, lse=None, spoiled=(), ignored=()):
        """Rows in `spoiled` must be NaN, those in `ignored` may be anything, and the others must be right."""
        s, sound = self.settings, torch.ones(self.rows, dtype=torch.bool, device=self.device)
        sound[[*spoiled, *ignored]] = False
        if s.append:
            self._take_appended(sound)
        assert out.shape == self.out_shape
        kept = self.real & sound[:, None]
        lost = self.tokens[list(spoiled)][self.real[list(spoiled)]]
        expected, expected_lse, spread = self.expected()
        flat = out.flatten(0, -3)
        outside = torch.ones(len(flat), dtype=torch.bool, device=self.device)
        outside[self.tokens[self.real]] = False
        by_row = bits(flat)[self.tokens].view(out.dtype)
        out_scale = None if s.out_scale is None else float(s.out_scale)
        assert_attention(bits(by_row)[kept].view(out.dtype), expected[kept], spread[kept], s.dtype, out_scale)
        if out_scale is None and not s.values:
            error, size = (
                torch.where(kept[..., None, None], x, 0).flatten(1).norm(dim=1) for x in (by_row - expected, expected)
            )
            assert_within(error, 0 * error, 0.64 * precision(s.dtype) * size, "rows' errors")  # bf16: 0.005
        assert flat.float()[lost].isnan().all(), "a bad row is not NaN"
        assert (flat.float()[outside] == 0).all(), "a token outside q_offsets is not 0"
        if lse is not None:
            assert lse.dtype == torch.float32 and lse.shape == self.q.shape[:-1]
            lse = lse.flatten(0, -2)
            assert_within(lse[self.tokens[kept]], expected_lse[kept], 1e-3, "log-sum-exps")
            assert lse[lost].isnan().all(), "a bad row's log-sum-exp is not NaN"
            assert (lse[outside] == -math.inf).all(), "a token outside q_offsets has a log-sum-exp"

    def check(self, function=ng.attention, **rows):
        result = self.run(function)
        self.verify(*result, **rows)
        return result


def check(device, **settings):
    return Problem(device, **settings).check()


def assert_rows(result, expected, allowed=0.0):
    """Everything in `result[i]` is `expected[i]`."""
    expected = torch.tensor(expected, dtype=torch.float64, device=result.device)
    assert_within(result, expected.view(-1, *[1] * (result.ndim - 1)).expand(result.shape), allowed)


# Combinations that several files use, so that each is compiled once.
DRAFTS = {"new": 4}
TREE = {"new": 4, "mask": torch.bool}
PACKED = {"new": (3, 1, 4, 0, 2, 4)}
FP8_CACHE = {"cache_dtype": FP8, "scales": "token"}
INT8_CACHE = {"cache_dtype": INT8, "scales": "token"}
FUSED = {"append": True, "rope": "neox"}
BEAMS = {"lengths": (150,) * 4 + (33,) * 4, "beams": 4}
MLA = {"kv_heads": 1, "dim": 576, "value_dim": 512, "page_size": 64}
SHARED = {"lengths": (200, 171, 170, 333, 40, 90), "shared": (170, 21)}
