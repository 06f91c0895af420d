"""Bad values spoil their own row and nothing else. Bad arguments raise."""

import math

import pytest
import torch
from attention_oracle import BEAMS, BF16, DRAFTS, FP8, FP8_CACHE, FP16, FUSED, PACKED, SHARED, Problem, same_bits

import narrowgauge as ng

INT32_MAX = 2**31 - 1
INT64 = {"page_size": 256, "indices": torch.int64}
KINDS = {
    "paged": {},
    "contiguous": {"addressing": "contiguous"},
    "csr": {"addressing": "csr"},
    "window": {"window": 10},
    "drafts": DRAFTS,
    "fused": FUSED | FP8_CACHE,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_length(device, kind):
    problem = Problem(device, lengths=(37, 64, 20, 5), capacity=64, **KINDS[kind])
    problem.lengths[1] = -1
    problem.check(spoiled=[1])
    before = [memory.clone() for memory in problem.memory]
    for length in (65, 10**6, INT32_MAX, -INT32_MAX - 1):
        problem.lengths[1] = length
        problem.check(spoiled=[1])
    assert all(map(same_bits, before, problem.memory))


def test_a_length_beyond_its_page_list_appends_nothing(device):
    problem = Problem(device, lengths=(37, 61, 20), addressing="csr", append=True, **DRAFTS)
    problem.lengths[1] = 66
    problem.check(spoiled=[1])


def test_every_length_bad(device):
    problem = Problem(device, **FUSED)
    before = [memory.clone() for memory in problem.memory]
    problem.lengths.fill_(INT32_MAX)
    problem.check(spoiled=range(problem.rows))
    assert all(map(same_bits, before, problem.memory))


def test_64_bit_indices_do_not_wrap(device):
    problem = Problem(device, **INT64)
    problem.lengths[0] += 2**32
    problem.table[2, 0, 1] += 2**32
    problem.table[4, 0, 0] -= 2**32
    problem.check(spoiled=[0, 2, 4])


@pytest.mark.parametrize("entry", [0, 60, 124], ids=["first", "middle", "last"])
@pytest.mark.parametrize("kind", ["paged", "csr", "pair-k", "pair-v", "fused"])
def test_a_bad_page(device, kind, entry):
    problem = Problem(device, lengths=(37, 2000, 20), **KINDS.get(kind, {"addressing": "pair"}))
    pages = problem.page_indices[3:] if kind == "csr" else problem.table[1, int(kind == "pair-v")]
    for page in (-1, len(problem.cache.k), INT32_MAX, -INT32_MAX - 1):
        pages[entry] = page
        problem.check(spoiled=[1])


def test_a_bad_page_spoils_the_drafts_that_see_it(device):
    problem = Problem(device, lengths=(37, 34, 20), **DRAFTS)
    problem.table[1, 0, 2] = -1
    out, lse = problem.check(ignored=[1])
    assert out[1, 2:].isnan().all() and lse[1, 2:].isnan().all()


def test_a_pool_of_no_pages(device):
    problem = Problem(device, lengths=(5, 0))
    cache = ng.KVCache(problem.cache.k[:0], problem.cache.v[:0], problem.cache.page_table)
    problem.verify(*ng.attention(problem.q, cache, problem.lengths, return_lse=True), spoiled=[0])


def test_bad_page_offsets(device):
    for end, value in ((0, -5), (0, INT32_MAX), (-1, 0), (-1, -INT32_MAX)):
        problem = Problem(device, lengths=(37, 64, 20), addressing="csr")
        problem.page_offsets[end] = value
        problem.check(spoiled=[end])
    problem.page_offsets[-1] = INT32_MAX
    problem.lengths[-1] = 150
    problem.check(spoiled=[-1])


@pytest.mark.parametrize("addressing", ["paged", "contiguous"])
def test_a_bad_beam(device, addressing):
    problem = Problem(device, **BEAMS, addressing=addressing)
    for beam in (-1, 4, INT32_MAX):
        problem.options["beam_table"][0, 3, 77] = problem.options["beam_table"][1, 0, 0] = beam
        problem.check(spoiled=[3, 4])


def test_a_length_beyond_the_beam_table(device):
    problem = Problem(device, **BEAMS)
    problem.options["beam_table"] = problem.options["beam_table"][..., :149]
    problem.check(spoiled=range(4))


def test_a_bad_shared_length_spoils_its_group(device):
    problem = Problem(device, **SHARED)
    for length in (-1, 10**6, INT32_MAX):
        problem.options["shared_lengths"][0] = length
        problem.check(spoiled=range(3))


def test_a_bad_page_of_a_prefix_spoils_its_group(device):
    problem = Problem(device, **SHARED)
    problem.table[0, 0, 4] = -1
    problem.check(spoiled=range(3))


def test_a_first_row_with_a_bad_length_still_holds_the_prefix(device):
    problem = Problem(device, **SHARED)
    problem.lengths[0] = -1
    problem.check(spoiled=[0])


def test_a_bad_position(device):
    settings = {"append": True, "rope": "gptj", "pairs": 12, "positions": True, "dim": 64, "dtype": FP16}
    problem = Problem(device, **settings)
    for position in (-1, len(problem.cos), INT32_MAX):
        problem.positions[2] = position
        problem.check(spoiled=[2])


def test_a_length_beyond_the_rope_tables(device):
    problem = Problem(device, **FUSED)
    problem.options["rope"] = ng.Rope(problem.cos[:299], problem.sin[:299])
    problem.check(spoiled=[2])


def test_query_offsets_are_kept_inside_q(device):
    problem = Problem(device, **PACKED)
    problem.options["q_offsets"][0], problem.options["q_offsets"][-1] = -7, INT32_MAX
    problem.check()


def test_query_offsets_out_of_order_leave_other_rows_alone(device):
    problem = Problem(device, **PACKED)
    problem.options["q_offsets"][1:3] = torch.tensor([4, 2])
    problem.check(ignored=[0, 1, 2])


def test_more_new_tokens_than_the_mask_holds(device):
    problem = Problem(device, **PACKED, mask=torch.bool)
    problem.options["mask"] = problem.options["mask"][:, :3, :3]
    problem.check(spoiled=[2, 5])


def zeros(*shape, dtype=BF16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def indices(*shape):
    return zeros(*shape, dtype=torch.int32)


POOL, TABLE, NEW = zeros(5, 4, 2, 32), indices(3, 2), zeros(3, 2, 32)
BYTES, ANGLES = POOL.to(FP8), zeros(8, 16, dtype=torch.float32)
CACHE, ROPE = ng.KVCache(POOL, POOL.clone(), TABLE), ng.Rope(ANGLES, ANGLES)


@pytest.mark.parametrize("function", [ng.attention, ng.reference.attention], ids=["op", "reference"])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(2, 4, 32)}, ValueError, r"q has shape \[2, 4, 32\]; it must be \[3, heads, 32\]"),
        ({"q": zeros(3, 4, 16)}, ValueError, "q has shape"),
        ({"q": zeros(3, 32)}, ValueError, "q has shape"),
        ({"q": zeros(3, 3, 32)}, ValueError, "q has 3 heads"),
        ({"q": zeros(3, 0, 32)}, ValueError, "q has 0 heads"),
        ({"q": zeros(3, 4, 32, dtype=FP16)}, ValueError, "q has dtype torch.float16; it must be torch.bfloat16"),
        ({"q": zeros(3, 4, 32, device="meta")}, ValueError, "q is on meta"),
        ({"q": None}, TypeError, "q is a NoneType"),
        ({"cache": (POOL, POOL)}, TypeError, "cache is a tuple"),
        ({"lengths": [1, 1, 1]}, TypeError, "lengths is a list"),
        ({"lengths": indices(4)}, ValueError, "lengths has shape"),
        ({"lengths": zeros(3)}, ValueError, "lengths has dtype"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": torch.ones(())}, ValueError, "scale is tensor"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": -1}, ValueError, "window is -1"),
        ({"window": 2.5}, ValueError, "window is 2.5"),
        ({"window": (4, 0)}, ValueError, r"window is \(4, 0\)"),
        ({"window": [4, 0]}, ValueError, r"window is \[4, 0\]"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0"),
        ({"sinks": zeros(2)}, ValueError, "sinks has shape"),
        ({"sinks": 1.0}, TypeError, "sinks is a float"),
        ({"mask": zeros(3, 2, 2, dtype=torch.bool)}, ValueError, "mask has shape"),
        ({"mask": zeros(3, 1, 1)}, ValueError, "mask has dtype"),
        ({"q": zeros(3, 33, 4, 32), "mask": indices(3, 33, 1)}, ValueError, "mask has 1 words"),
        ({"q_offsets": indices(3)}, ValueError, "q_offsets has shape"),
        ({"q_offsets": indices(4), "q": zeros(3, 1, 4, 32)}, ValueError, "q has shape"),
        ({"beam_table": indices(3, 8)}, ValueError, "beam_table has shape"),
        ({"beam_table": indices(1, 2, 8)}, ValueError, r"requests \* beams must be the 3 rows"),
        ({"shared_lengths": indices(2)}, ValueError, "shared_lengths has 2 groups"),
        ({"shared_lengths": indices(0)}, ValueError, "shared_lengths has 0 groups"),
        ({"append": NEW}, TypeError, "append is a Tensor"),
        ({"append": (NEW, NEW[:, :1])}, ValueError, "append's v has shape"),
        ({"append": (NEW.half(), NEW)}, ValueError, "append's k has dtype"),
        ({"append": (NEW, NEW), "cache": ng.KVCache(POOL, POOL[:1].expand_as(POOL), TABLE)}, ValueError, "expanded"),
        ({"rope": (ANGLES, ANGLES)}, TypeError, "rope is a tuple"),
        ({"rope": ng.Rope.from_theta(64, 8)}, ValueError, "rope has 32 pairs"),
        ({"rope": ROPE.at(indices(2))}, ValueError, "rope's positions has shape"),
        ({"out_scale": 0.0}, ValueError, "out_scale is 0.0"),
        ({"out_scale": torch.ones(4)}, ValueError, "out_scale has shape"),
        ({"out_scale": 1.0, "out": zeros(3, 4, 32)}, ValueError, "out has dtype"),
        ({"out": zeros(3, 128)}, ValueError, "out has shape"),
        ({"out": zeros(32).expand(3, 4, 32)}, ValueError, "out is expanded"),
        ({"return_lse": "yes"}, ValueError, "return_lse is 'yes'"),
        ({"causal": True}, TypeError, "causal"),
    ],
)
def test_bad_arguments_of_attention(function, changes, error, message):
    arguments = {"q": zeros(3, 4, 32), "cache": CACHE, "lengths": indices(3)}
    function(**arguments)
    with pytest.raises(error, match=message):
        function(**arguments | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ng.KVCache(POOL[0], POOL[0]), ValueError, r"must be \[batch, max_len, kv_heads, dim\]"),
        (lambda: ng.KVCache(POOL, POOL[1:]), ValueError, "v has shape"),
        (lambda: ng.KVCache(POOL, POOL.half()), ValueError, "v has dtype"),
        (lambda: ng.KVCache(POOL, None), TypeError, "v is a NoneType"),
        (lambda: ng.KVCache(POOL.byte(), POOL.byte()), ValueError, "k has dtype torch.uint8"),
        (lambda: ng.KVCache(POOL[..., :24], POOL[..., :24]), ValueError, "head size of 24"),
        (lambda: ng.KVCache.allocate(1, 1, 1, 272), ValueError, "head size of 272"),
        (lambda: ng.KVCache.allocate(1, 8, 1, 16, page_size=0), ValueError, "must be positive"),
        (lambda: ng.KVCache(POOL[:, :0], POOL[:, :0], TABLE), ValueError, "one token in a page"),
        (lambda: ng.KVCache(POOL, POOL, TABLE[0]), ValueError, "page_table has shape"),
        (lambda: ng.KVCache(POOL, POOL, TABLE.short()), ValueError, "page_table has dtype"),
        (lambda: ng.KVCache(POOL, POOL, (TABLE, TABLE[1:])), ValueError, "V's page_table has shape"),
        (lambda: ng.KVCache(POOL, POOL, [[0, 1], [2, 3]]), TypeError, "page_table is a list"),
        (lambda: ng.KVCache(POOL, POOL, k_scale=torch.ones(5, 4, 2)), ValueError, "k_scale has shape"),
        (lambda: ng.KVCache(BYTES, BYTES, v_scale=torch.ones(3)), ValueError, "v_scale has shape"),
        (lambda: ng.KVCache(BYTES, BYTES, k_scale=zeros(2)), ValueError, "k_scale has dtype"),
        (lambda: ng.KVCache(BYTES, BYTES, k_scale=0.5), TypeError, "k_scale is a float"),
        (lambda: ng.KVCache.from_csr(POOL, POOL, indices(0), indices(2)), ValueError, "page_offsets is empty"),
        (lambda: ng.KVCache.from_csr(POOL, POOL, indices(3), TABLE), ValueError, "page_indices has shape"),
        (lambda: ng.KVCache.from_csr(POOL, POOL, None, indices(2)), TypeError, "page_offsets is a NoneType"),
        (lambda: CACHE.append(NEW[:, :1], NEW[:, :1], indices(3)), ValueError, "k has shape"),
        (lambda: CACHE.append(NEW, NEW.half(), indices(3)), ValueError, "v has dtype"),
        (lambda: CACHE.append(NEW, NEW, indices(2)), ValueError, "slots has shape"),
        (lambda: CACHE.append(NEW, NEW, None), TypeError, "slots is a NoneType"),
        (lambda: CACHE.append(NEW, NEW, indices(3), rope=ROPE), ValueError, "rope has no positions"),
        (lambda: CACHE.append(NEW.clone().requires_grad_(), NEW, indices(3)), RuntimeError, "no backward pass"),
        (lambda: ng.KVCache(POOL, POOL, (TABLE, TABLE)).append(NEW, NEW, indices(3)), TypeError, "pair of tensors"),
        (lambda: CACHE.slots(0, indices(3)), TypeError, "rows is a int"),
        (lambda: CACHE.slots(indices(2), indices(3)), ValueError, "must broadcast"),
        (lambda: ng.Rope(ANGLES, ANGLES[1:]), ValueError, "sin has shape"),
        (lambda: ng.Rope(ANGLES, ANGLES, style="llama"), ValueError, "style is 'llama'"),
        (lambda: ng.Rope.from_table(ANGLES[:, :15]), ValueError, "table has shape"),
        (lambda: ng.Rope.from_theta(15, 8), ValueError, "width even"),
        (lambda: ROPE.apply(NEW), ValueError, "rope has no positions"),
        (lambda: ROPE.at(zeros(3)).apply(NEW), ValueError, "rope's positions has dtype"),
        (lambda: ROPE.at(indices(3)).apply(NEW[..., :16]), ValueError, "rope has 16 pairs"),
        (lambda: ROPE.at(indices(3)).apply(NEW, out=NEW[1:]), ValueError, "out has shape"),
        (lambda: ROPE.at(indices(3)).apply(NEW.clone().requires_grad_()), RuntimeError, "no backward pass"),
        (lambda: ng.merge_attention(NEW, zeros(3)), ValueError, "stats has shape"),
        (lambda: ng.merge_attention(NEW, zeros(3, 2, 3)), ValueError, "stats has shape"),
        (lambda: ng.merge_attention(NEW, indices(3, 2)), ValueError, "stats has dtype"),
        (lambda: ng.merge_attention([NEW, NEW], zeros(3, 2)), TypeError, "outs is a list"),
        (lambda: ng.merge_attention(zeros(4), zeros()), ValueError, "outs has shape"),
        (lambda: ng.merge_attention(NEW, zeros(3, 2), dim=2), ValueError, "dim is 2"),
        (lambda: ng.merge_attention(NEW, zeros(3, 2), dim=-1), ValueError, "dim is -1"),
        (lambda: ng.merge_attention(NEW, zeros(3, 2), base=1), ValueError, "base is 1"),
        (lambda: ng.merge_attention(NEW, zeros(3, 2), scale=None), ValueError, "scale is"),
        (lambda: ng.merge_attention(NEW, zeros(3, 2, requires_grad=True)), RuntimeError, "no backward pass"),
    ],
)
def test_bad_arguments_of_the_other_ops(call, error, message):
    with pytest.raises(error, match=message):
        call()
