"""Other libraries' caches, used in place, and tensors with any strides."""

import pytest
import torch
from attention_oracle import BEAMS, DRAFTS, FP8, FP8_CACHE, FUSED, TREE, Problem, bits, check, poisoned, vllm
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import narrowgauge as ng


def vllm_tokens_first(empty, pages, page_size, heads, dim):
    return empty(pages, page_size, heads, 2 * dim).chunk(2, -1)


def vllm_older(empty, pages, page_size, heads, dim):
    return empty(2, pages, page_size, heads, dim).unbind(0)


def sglang(empty, slots, page_size, heads, dim):
    return empty(slots, heads, dim)[:, None], empty(slots, heads, dim)[:, None]


def flashinfer_nhd(empty, pages, page_size, heads, dim):
    return empty(pages, 2, page_size, heads, dim).unbind(1)


def flashinfer_hnd(empty, pages, page_size, heads, dim):
    return empty(pages, 2, heads, page_size, dim).transpose(2, 3).unbind(1)


def xqa_contiguous(beams):
    def layout(empty, rows, max_len, heads, dim):
        return empty(rows // beams, beams, 2, heads, max_len, dim).flatten(0, 1).transpose(2, 3).unbind(1)

    return layout


def xqa_paged(empty, pages, page_size, heads, dim):
    pool = empty(pages, heads, page_size, dim).transpose(1, 2)
    return pool, pool


XQA_BEAMS = BEAMS | {"shared": (100, 32)}
ENGINES = {
    "vllm": {"layout": vllm},
    "vllm-fp8": {"layout": vllm, "cache_dtype": FP8, "scales": "tensor"},
    "vllm-fused": FUSED | {"layout": vllm},
    "vllm-tokens-first": {"layout": vllm_tokens_first},
    "vllm-older": {"layout": vllm_older},
    "sglang-table": {"layout": sglang, "page_size": 1},
    "sglang-csr": {"layout": sglang, "page_size": 1, "addressing": "csr"},
    "flashinfer-nhd": {"layout": flashinfer_nhd, "addressing": "csr"},
    "flashinfer-hnd": {"layout": flashinfer_hnd, "addressing": "csr"},
    "xqa-contiguous": {"layout": xqa_contiguous(1), "addressing": "contiguous"},
    "xqa-contiguous-beams": XQA_BEAMS | {"layout": xqa_contiguous(4), "addressing": "contiguous"},
    "xqa-paged": {"layout": xqa_paged, "addressing": "pair"},
    "xqa-paged-beams": XQA_BEAMS | {"layout": xqa_paged, "addressing": "pair"},
}


@pytest.mark.parametrize("name", ENGINES)
def test_an_engines_cache_is_used_in_place(device, name):
    problem = Problem(device, **ENGINES[name])
    out, _ = problem.check()
    assert out[0].isfinite().all()
    for memory in problem.memory:
        bits(memory).copy_(bits(poisoned(1, dtype=memory.dtype, device=device)))
    assert problem.call()[0][0].isnan().all()


def arranged(order=(0, 1, 2), offset=0, padding=0, step=1):
    """Pools whose first three axes lie in this order in memory, and whose channels are `step` apart."""

    def pool(empty, shape):
        memory = empty(*(shape[axis] for axis in order), offset + shape[3] * step + padding)
        return memory[..., offset : offset + shape[3] * step : step].permute(*map(order.index, range(3)), 3)

    return lambda empty, *shape: (pool(empty, shape), pool(empty, shape))


def channels_first(empty, pages, page_size, heads, dim):
    return empty(pages, page_size, heads, dim), empty(pages, heads, dim, page_size).permute(0, 3, 1, 2)


AWKWARD = {
    "misaligned-start": arranged(offset=1, padding=15),
    "misaligned-rows": arranged(padding=1),
    "every-other-channel": arranged(step=2),
    "v-transposed": channels_first,
}


@pytest.mark.parametrize("features", [{}, FUSED | FP8_CACHE], ids=["bf16", "fused-fp8"])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_caches_after_a_plain_one(device, name, features):
    check(device, **features)
    check(device, **features, layout=AWKWARD[name])


def displaced(tensor, offset=1, step=2):
    """The same values, off their alignment and with a gap after each."""
    memory = tensor.new_full((*tensor.shape[:-1], offset + tensor.shape[-1] * step), 77)
    return memory[..., offset::step].copy_(tensor)


def test_every_operand_may_be_strided(device):
    problem = Problem(device, **TREE, window=30)
    problem.q, problem.lengths = displaced(problem.q), displaced(problem.lengths)
    problem.options["mask"] = problem.options["mask"].mT.contiguous().mT
    problem.cache = ng.KVCache(problem.cache.k, problem.cache.v, displaced(problem.cache.page_table))
    problem.check()
    out = displaced(torch.full_like(problem.q, torch.nan))
    problem.verify(*problem.call(out=out))


def test_strided_operands_of_the_fused_step(device):
    problem = Problem(device, **FUSED, **FP8_CACHE)
    problem.q = problem.q.transpose(0, 1).contiguous().transpose(0, 1)
    problem.options["append"] = tuple(map(displaced, problem.options["append"]))
    problem.options["rope"] = ng.Rope.from_table(
        torch.stack([problem.cos, problem.sin], -1).flatten(1), interleaved=True
    )
    problem.check()


def test_strided_lists_and_sinks(device):
    problem = Problem(device, addressing="csr")
    pools = problem.cache.k, problem.cache.v
    problem.cache = ng.KVCache.from_csr(*pools, displaced(problem.page_offsets), displaced(problem.page_indices))
    problem.check()
    problem = Problem(device, sinks=torch.float32)
    problem.options["sinks"] = displaced(problem.options["sinks"])
    problem.check()


def test_expanded_operands(device):
    problem = Problem(device, lengths=(70, 70, 70), **TREE, allowed=[1, 0, 1, 1])
    problem.q, problem.lengths = problem.q[:1].expand_as(problem.q), problem.lengths[:1].expand(3)
    problem.options["mask"] = problem.options["mask"][:1, :1].expand(3, 4, 4)
    problem.cache = ng.KVCache(problem.cache.k, problem.cache.v, problem.cache.page_table[:1].expand(3, -1))
    problem.dense = [values[:1].expand_as(values) for values in problem.dense]
    problem.check()


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.integers(0, 70) | st.integers(0, 700), min_size=1, max_size=9),
    kv_heads=st.integers(1, 3),
    spare=st.integers(0, 100),
    order=st.permutations(range(3)),
    gaps=st.sampled_from([(0, 0), (0, 16), (16, 32), (1, 0)]),
    features=st.sampled_from([{}, FUSED | FP8_CACHE, {"addressing": "csr"}, {"addressing": "contiguous"}, DRAFTS]),
    seed=st.integers(0, 1000),
)
def test_any_lengths_batch_and_strides(device, lengths, kv_heads, spare, order, gaps, features, seed):
    # Misalignment compiles other kernels, so it is drawn only where other tests have compiled them.
    layout = arranged(order, *gaps) if gaps[0] != 1 or features in ({}, FUSED | FP8_CACHE) else arranged(order)
    sizes = {"lengths": tuple(lengths), "kv_heads": kv_heads, "capacity": max(1, *lengths) + spare}
    check(device, **sizes, **features, layout=layout, seed=seed)
