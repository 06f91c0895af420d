"""The batches that attention is timed on, over shuffled pages."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..attention.operands import FP8
from .timing import copies

FEWEST_COPIES = 8  # our kernel prefetches only its first tokens, and those of fewer copies could all stay in L2
NAMES = {torch.bfloat16: "bf16", FP8: "fp8", torch.int8: "int8"}


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    cache: torch.dtype = torch.bfloat16
    kv_heads: int = 8
    group: int = 4  # query heads for each of those
    dim: int = 128
    value_dim: int | None = None  # for MLA
    page: int = 16
    new: int = 1
    window: int | None = None
    sharers: int = 1  # each run of this many rows has `prefix` tokens in common
    prefix: int = 0
    step: bool = False  # whether RoPE and the append are part of the call
    token_scales: bool = False  # as `KVCache.allocate` makes them
    flashinfer: bool = True  # which compiles for minutes for each head size, group and number of drafts

    @property
    def cache_name(self) -> str:
        return NAMES[self.cache] + "+scales" * self.token_scales

    @property
    def tokens_read(self) -> int:
        own = sum(min(length - self.prefix, self.window or length) for length in self.lengths)
        return own + len(self.lengths) // self.sharers * self.prefix

    @property
    def bytes_read(self) -> int:
        sides = 1 if self.value_dim else 2
        return sides * self.tokens_read * self.kv_heads * (self.dim * self.cache.itemsize + 4 * self.token_scales)

    @property
    def flops(self) -> int:
        seen = sum(min(length, self.window or length) for length in self.lengths)
        return 2 * seen * self.new * self.kv_heads * self.group * (self.dim + (self.value_dim or self.dim))


class Data(NamedTuple):
    q: torch.Tensor  # [batch, new, heads, dim]
    pools: list[tuple[torch.Tensor, torch.Tensor]]  # copies of K and V
    scales: tuple[torch.Tensor | None, ...]
    table: torch.Tensor
    lengths: torch.Tensor
    appended: tuple[torch.Tensor, torch.Tensor]  # [batch, new, kv_heads, dim]
    cos_sin: torch.Tensor  # [positions, dim]


def _batches() -> dict[str, tuple[int, ...]]:
    draw = random.Random(0)
    even = [(1, 1024), (1, 8192), (1, 131072), (8, 4096), (64, 1024), (64, 4096)]
    ragged = tuple(min(32768, int(draw.lognormvariate(7, 1.3)) + 1) for _ in range(64))
    return {f"{batch}x{length}": (length,) * batch for batch, length in even} | {"64-ragged": ragged}


def latent_case(
    batch: str, lengths: tuple[int, ...], heads: int, cache: torch.dtype = torch.bfloat16, **rest: Any
) -> Case:
    name = f"mla-{batch}-{heads}h"
    return Case(name, lengths, cache, 1, heads, dim=576, value_dim=512, page=64, flashinfer=False, **rest)


def _latent_cases() -> list[Case]:
    batches = _batches()
    return [
        *(
            latent_case(name, batches[name], heads, cache)
            for cache in (torch.bfloat16, FP8)
            for heads in (16, 128)
            for name in ("1x1024", "1x8192", "1x131072", "8x4096", "64x4096", "64-ragged")
        ),
        *(latent_case("64x4096", batches["64x4096"], heads) for heads in (8, 32, 64)),
        *(latent_case("64x4096", batches["64x4096"], heads, FP8, token_scales=True) for heads in (16, 128)),
        *(latent_case("2-drafts", (4096,) * 24, heads, new=2) for heads in (16, 128)),
        *(latent_case("512x300", (300,) * 512, heads) for heads in (16, 128)),
    ]


def standard_cases() -> list[Case]:
    batches = _batches()
    large = batches["64x4096"]
    caches = [(torch.bfloat16, False), (FP8, False), (torch.int8, False), (FP8, True), (torch.int8, True)]
    return [
        *(
            Case(name, lengths, cache, token_scales=scales, flashinfer=not scales and cache != torch.int8)
            for cache, scales in caches
            for name, lengths in batches.items()
        ),
        Case("16x4-beams", (4096 + 128,) * 64, sharers=4, prefix=4096),
        Case("64-on-prefix", (8192 + 256,) * 64, sharers=64, prefix=8192),
        Case("fused-1x1024", (1024,), step=True),
        Case("4-drafts", batches["8x4096"], new=4),
        *(Case(f"{new}-drafts", batches["8x4096"], new=new, flashinfer=False) for new in (16, 64)),
        Case("window-1", (131072,), window=4096),
        Case("1x4096", (4096,)),
        Case("window-8", (131072,) * 8, window=4096, flashinfer=False),
        *(Case(f"dim-{dim}", large, dim=dim, flashinfer=False) for dim in (64, 256)),
        *(Case(f"group-{group}", large, group=group, flashinfer=False) for group in (1, 7, 16)),
        Case("2048x128", (128,) * 2048),
        Case("3x20000-2kv", (20000,) * 3, kv_heads=2),
        Case("21x700-5kv", (700,) * 21, kv_heads=5),
        *_latent_cases(),
    ]


def build(case: Case) -> Data:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, case.dim, dtype=torch.bfloat16, device="cuda")

    batch, shared = len(case.lengths), case.prefix // case.page
    counts = [shared] * (batch // case.sharers) + [-(-length // case.page) - shared for length in case.lengths]
    lists = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    rows = [torch.cat([lists[row // case.sharers], own]) for row, own in enumerate(lists[-batch:])]
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).cuda()
    spread = 24 if case.cache == torch.int8 else 1
    k, v = ((draw(sum(counts), case.page, case.kv_heads) * spread).to(case.cache) for _ in "kv")
    scale = None if case.cache.itemsize == 2 else torch.full((), 1 / spread, device="cuda")
    by_token = ((torch.rand(sum(counts), case.kv_heads, case.page, device="cuda").mT + 0.5) / spread for _ in "kv")
    keys = [k.clone() for _ in range(max(copies(case.bytes_read), FEWEST_COPIES))]
    pools = [(k, k[..., : case.value_dim] if case.value_dim else v.clone()) for k in keys]
    scales = tuple(by_token) if case.token_scales else (scale, scale)
    angles = torch.outer(torch.arange(max(case.lengths) * case.step), 1e4 ** -torch.arange(0, 1, 2 / case.dim)).cuda()
    return Data(
        draw(batch, case.new, case.kv_heads * case.group),
        pools,
        (scales[0], None) if case.value_dim else scales,
        table,
        torch.tensor(case.lengths, dtype=torch.int32, device="cuda"),
        (draw(batch, case.new, case.kv_heads), draw(batch, case.new, case.kv_heads)),
        torch.cat([angles.cos(), angles.sin()], 1),
    )
