"""The attention kernels compile, fit the card and use the intended instructions. The common ones do not spill."""

import pytest
import torch

pytest.importorskip("triton")

from compile_only import CARDS, compile_only, misencoded_copies, sass, spilled_bytes

import narrowgauge as ng
from narrowgauge.attention import api, cache, cuda_attend, cuda_merge, cuda_tokens, rope
from narrowgauge.runtime.card import HANDOVER_BYTES, RESERVED_BYTES

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def compile_attention(capability, rows=8, new=1, group=4, dim=128, dtype=BF16, fused=False, **settings):
    storage = cache.storage_of(ng.KVCache.allocate(rows, 32, 8, dim, dtype=dtype, page_size=16))
    if fused:
        settings |= {
            "append": torch.zeros(2, rows, new, 8, dim, dtype=BF16).unbind(),
            "rope": ng.Rope.from_theta(dim, 32),
        }
    return compile_call(
        capability, storage, torch.zeros(rows, new, 8 * group, dim, dtype=BF16), indices(rows), **settings
    )


def compile_call(capability, storage, q, lengths, **settings):
    operands, options = api.describe(q, lengths, **settings)
    with compile_only(capability) as kernels:
        cuda_attend.Attend(storage, operands, options, None)(storage, operands, None)
    for kernel in kernels:
        assert kernel.shared_bytes + RESERVED_BYTES <= CARDS[capability].shared_bytes
        assert not misencoded_copies(kernel)
    return kernels


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": FP8, "fused": True},
        {"dtype": torch.int8, "dim": 64, "group": 7},
        {"dim": 256},
        {"new": 4, "rows": 100},
    ],
    ids=["bf16", "fused-fp8", "int8-64", "256", "drafts-many-rows"],
)
def test_few_queries_on_hopper(settings):
    (kernel,) = compile_attention(90, **settings)
    code = sass(kernel)
    assert spilled_bytes(kernel) == 0
    assert "HMMA.16816" in code and "LDGSTS.E.BYPASS.128" in code
    assert kernel.compiled.metadata.shared == 4, "a buffer of Gluon's would overwrite the ring"


def test_a_prefix_of_many_rows_takes_wgmma():
    over_prefixes, own = compile_attention(90, rows=64, shared_lengths=indices(1))
    code = sass(over_prefixes)
    assert code.count("HGMMA") >= 4 * code.count("WARPGROUP.ARRIVE") > 0
    assert spilled_bytes(over_prefixes) == spilled_bytes(own) == 0
    assert over_prefixes.compiled.metadata.shared == 5 * 64 * 256, "Gluon's one buffer must be the ring and the queries"


def test_the_largest_tile():
    (kernel,) = compile_attention(90, new=64)
    code = sass(kernel)
    loop = code[code.index("HGMMA") : code.rindex("HGMMA")]
    assert_no_spills_between(code, "HGMMA")
    assert "BAR.SYNC" not in loop, "the warpgroups must not meet after a product"
    assert 0 < kernel.compiled.metadata.shared - 5 * 128 * 256 <= HANDOVER_BYTES, "the ring must be the one buffer"


@pytest.mark.parametrize(
    ("capability", "settings"),
    [(80, {"dtype": torch.int8, "fused": True}), (89, {"dtype": FP8}), (100, {"fused": True}), (120, {"dim": 256})],
)
def test_attention_is_portable(capability, settings):
    (kernel,) = compile_attention(capability, **settings)
    ptx = kernel.compiled.asm["ptx"]
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert ("griddepcontrol" in ptx) == (capability >= 90)


@pytest.mark.parametrize("capability", CARDS)
def test_the_small_kernels_are_portable(capability):
    pool, turn = ng.KVCache.allocate(2, 32, 2, 128, dtype=torch.int8), ng.Rope.from_theta(128, 32).at(indices(5))
    k, outs, stats = torch.zeros(5, 2, 128, dtype=BF16), torch.zeros(8, 4, 512, dtype=BF16), torch.zeros(8, 4)
    storage, (appended, style) = cache.storage_of(pool), cache.describe_append(pool, k, k, indices(5), turn)
    rotation = rope.unpack(turn)[0]
    with compile_only(capability) as kernels:
        cuda_tokens.Append(storage, appended, style)(storage, appended)
        cuda_tokens.Rotate(k, rotation, style)(k, rotation)
        cuda_merge.Merge(outs, stats, 0, 2.0, 1.0)(outs, stats)
    assert [spilled_bytes(kernel) for kernel in kernels] == [0, 0, 0]
    assert sass(kernels[2]).count("LDG.E.EF.128") == 8


def compile_latent(capability, heads, dtype=BF16):
    storage = cache.storage_of(ng.KVCache.allocate(8, 64, 1, 576, value_dim=512, dtype=dtype, page_size=64))
    return compile_call(capability, storage, torch.zeros(8, heads, 576, dtype=BF16), indices(8))


def assert_no_spills_between(code, instruction):
    loop = code[code.index(instruction) : code.rindex(instruction)]
    assert "LDL" not in loop and "STL" not in loop, "it may spill only outside the main loop"


@pytest.mark.parametrize(("capability", "dtype"), [(90, BF16), (80, torch.int8), (120, FP8)])
def test_latent_attention_for_few_heads(capability, dtype):
    kernel, combine = compile_latent(capability, 16, dtype)
    assert kernel.compiled.metadata.shared == 4 and combine.compiled.metadata.shared == 0
    if capability == 90:
        assert_no_spills_between(sass(kernel), "HMMA.16816")
        assert spilled_bytes(combine) == 0


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_latent_attention_for_many_heads(dtype):
    kernel, _ = compile_latent(90, 128, dtype)
    code = sass(kernel)
    assert (code.count("HGMMA"), code.count("WARPGROUP.ARRIVE")) == (36 + 8, 3)
    assert_no_spills_between(code, "HGMMA.64x64x16")
    assert_no_spills_between(code, "HGMMA.64x128x16")
    assert 0 < kernel.compiled.metadata.shared - 3 * 64 * 1152 <= HANDOVER_BYTES, (
        "the tiles must be Gluon's only buffers"
    )


@pytest.mark.parametrize("capability", [80, 90])
def test_a_shard(capability):
    (kernel,) = compile_attention(capability, fused=True, shard=ng.parallel.Shard(1, 8, 64))
    assert capability != 90 or spilled_bytes(kernel) == 0
