"""How each rival of `attention` is given the same batch. Their planning calls are not timed."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from .attention_cases import Case, Data
from .timing import copies

Pool = tuple[torch.Tensor, torch.Tensor]
Attend = Callable[[torch.Tensor, Pool], torch.Tensor]  # takes [tokens, heads, dim]
Builder = Callable[[Case, Data], Attend]
SDPA = "sdpa"
PACKAGES = {"flashinfer": "flashinfer-python", "fa3_fwd_interface": "fa3-fwd", "flash_mla": "tokenspeed-flashmla"}


def versions() -> dict[str, str]:
    return {
        name: importlib.metadata.version(name) for module, name in PACKAGES.items() if importlib.util.find_spec(module)
    }


def builders(case: Case) -> Iterator[tuple[str, Builder]]:
    """The installed peers that can run a case."""
    plain, wide = case.new == 1 and case.window is None, case.cache.itemsize == 2
    if case.value_dim:
        if wide and "tokenspeed-flashmla" in versions():  # whose FP8 cache is for sparse attention alone
            yield "flashmla", _flash_mla
        return
    if "flashinfer-python" in versions() and case.flashinfer:
        yield "xqa", _xqa
        if case.sharers > 1:
            yield "cascade", _cascade
        elif plain:
            yield "flashinfer", _decode
            yield "flashinfer-balanced", _balanced
    if wide and case.sharers == 1 and not case.step:
        if "fa3-fwd" in versions() and case.window is None:  # its published build has no windows
            yield "fa3", _flash_attention_3
        if versions().keys() <= {"tokenspeed-flashmla"} and plain and len(set(case.lengths)) == 1:
            yield SDPA, _sdpa


def calls(builder: Builder, case: Case, data: Data) -> list[Callable[[], torch.Tensor]]:
    if builder in (_flash_attention_3, _sdpa):  # their own copies are padded to the longest row
        data = data._replace(pools=data.pools[: copies(case.bytes_read)])
    attend = _after_append(builder(case, data), case, data) if case.step else builder(case, data)
    q = data.q.flatten(0, 1)

    def call(pool: Pool) -> torch.Tensor:
        return attend(q, pool).view(*data.q.shape[:-1], -1)

    return [partial(call, pool) for pool in data.pools]


def _workspace() -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def _page_lists(
    table: torch.Tensor, lengths: torch.Tensor, page: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Offsets, pages, and the tokens in each last page."""
    counts = (lengths + page - 1) // page
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return F.pad(counts.cumsum(0), (1, 0)).int(), table[used], (lengths - 1) % page + 1


def _every(step: int, end: int) -> torch.Tensor:
    return torch.arange(0, end + 1, step, dtype=torch.int32, device="cuda")


def _dtypes(case: Case) -> dict[str, Any]:
    return {"q_data_type": torch.bfloat16, "kv_data_type": case.cache}


def _xqa(case: Case, data: Data) -> Attend:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    options: dict[str, Any] = {"window_left": (case.window or 0) - 1}
    if case.new > 1:
        causal = (2 << torch.arange(case.new, device="cuda")) - 1
        mask = causal.int().repeat(len(case.lengths), 1)[..., None].view(torch.uint16)
        options |= {"q_len_per_req": case.new, "mask": mask}
    tables = _workspace(), data.table, data.lengths, max(case.lengths)
    return lambda q, pool: xqa_batch_decode_with_kv_cache(q, pool, *tables, case.dim**-0.5, **options)


def _decode(case: Case, data: Data) -> Attend:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    wrapper = BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True)
    wrapper.plan(
        *_page_lists(data.table, data.lengths, case.page),
        data.q.shape[2],
        case.kv_heads,
        case.dim,
        case.page,
        **_dtypes(case),
    )
    return wrapper.run


def _balanced(case: Case, data: Data) -> Attend:
    from flashinfer import BatchAttention

    wrapper, (offsets, pages, _) = BatchAttention(), _page_lists(data.table, data.lengths, case.page)
    sizes = data.q.shape[2], case.kv_heads, case.dim, case.dim, case.page
    wrapper.plan(_every(1, len(data.q)), offsets, pages, data.lengths, *sizes, **_dtypes(case))
    return lambda q, pool: wrapper.run(q, pool)[0]


def _cascade(case: Case, data: Data) -> Attend:
    from flashinfer import MultiLevelCascadeAttentionWrapper

    leaders = data.table[:: case.sharers]
    shared = _page_lists(leaders, data.lengths.new_full((len(leaders),), case.prefix), case.page)
    own = _page_lists(data.table[:, case.prefix // case.page :], data.lengths - case.prefix, case.page)
    rows = [_every(case.sharers, len(data.q)), _every(1, len(data.q))]
    wrapper = MultiLevelCascadeAttentionWrapper(2, _workspace())
    wrapper.plan(
        rows, *zip(shared, own, strict=True), data.q.shape[2], case.kv_heads, case.dim, case.page, **_dtypes(case)
    )
    return wrapper.run


def _flash_mla(case: Case, data: Data) -> Attend:
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    found = data.table, data.lengths, case.value_dim, get_mla_metadata()[0]  # the first call fills in the plan
    return lambda q, pool: flash_mla_with_kvcache(data.q, pool[0], *found, causal=case.new > 1)[0]


def _unpaged(data: Data) -> dict[int, Pool]:
    """[batch, tokens, kv_heads, dim] for each pool, by its address."""
    return {k.data_ptr(): (k[data.table].flatten(1, 2), v[data.table].flatten(1, 2)) for k, v in data.pools}


def _flash_attention_3(case: Case, data: Data) -> Attend:
    """On a contiguous cache, because its published build has no paging."""
    from fa3_fwd_interface import flash_attn_with_kvcache, get_scheduler_metadata

    caches, (batch, new, heads, dim) = _unpaged(data), data.q.shape
    options: dict[str, Any] = {"causal": new > 1, "window_size": (case.window - 1, 0) if case.window else (-1, -1)}
    longest = data.table.shape[1] * case.page
    plan = get_scheduler_metadata(batch, new, longest, heads, case.kv_heads, dim, data.lengths, **options)
    options |= {"cache_seqlens": data.lengths, "scheduler_metadata": plan}
    return lambda q, pool: flash_attn_with_kvcache(data.q, *caches[pool[0].data_ptr()], **options)


def _sdpa(case: Case, data: Data) -> Attend:
    caches = {key: [t.transpose(1, 2).contiguous() for t in pool] for key, pool in _unpaged(data).items()}

    def attend(q: torch.Tensor, pool: Pool) -> torch.Tensor:
        k, v = caches[pool[0].data_ptr()]
        return F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)

    return attend


def _after_append(attend: Attend, case: Case, data: Data) -> Attend:
    """FlashInfer's RoPE and append, for one new token."""
    from flashinfer import append_paged_kv_cache, apply_rope_with_cos_sin_cache

    (k, v), positions, rows = data.appended, data.lengths - 1, _every(1, len(data.q) - 1)
    offsets, pages, last = _page_lists(data.table, data.lengths, case.page)

    def step(q: torch.Tensor, pool: Pool) -> torch.Tensor:
        turned, keys = apply_rope_with_cos_sin_cache(positions, q.flatten(1), k.flatten(1), q.shape[2], data.cos_sin)
        append_paged_kv_cache(keys.view(v[:, 0].shape), v[:, 0], rows, positions, pool, pages, offsets, last)
        return attend(turned.view(q.shape), pool)

    return step
