"""`FP8Tensor`: wrapping, slicing, joining, storing, and when it may be read early."""

import copy
import io
import pickle

import pytest
import torch
from fp8_oracle import E4M3, E5M2, E8M0, ROWS, TILES, random_fp8, same_bits, values_of

import narrowgauge as ng

BLOCKS = [ROWS, TILES, (1, None), (None, None)]


@pytest.mark.parametrize("scales", [torch.float32, torch.bfloat16, torch.float16, E8M0])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_values(device, block, scales):
    t = random_fp8(2, 130, 300, device=device, block=block, scales=scales)
    assert torch.equal(t.dequantize(), values_of(t).float())
    assert t.dequantize(torch.bfloat16).dtype == torch.bfloat16 and t.dequantize().is_contiguous()


def test_it_wraps_the_callers_memory():
    data, scales = torch.ones(2, 128).to(E4M3), torch.tensor([[127], [130]], dtype=torch.uint8)
    t = ng.FP8Tensor(data, scales, (1, 128))
    assert t.data is data and t.scales is scales and t.nbytes == 258
    assert t.dequantize()[:, 0].tolist() == [1, 8]
    assert (ng.FP8Tensor(data, torch.tensor(0.5), None).dequantize() == 0.5).all()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    "key",
    [
        1,
        -1,
        torch.tensor(1),
        (..., slice(128, 300), slice(None)),
        (0, slice(7, 200, 2)),
        (slice(1), slice(5), slice(128, 200)),
        (0, slice(0)),
    ],
    ids=str,
)
def test_slices_keep_their_values(block, key):
    t = random_fp8(2, 300, 400, device="cpu", block=block)
    part = t[key]
    assert torch.equal(ng.FP8Tensor(part.data, part.scales, part.block).dequantize(), t.dequantize()[key])


@pytest.mark.parametrize(("block", "axes"), [(ROWS, (0, 1)), ((1, None), (-2, 0)), (TILES, (1, 2))])
def test_transposing(block, axes):
    t = random_fp8(2, 300, 400, device="cpu", block=block)
    assert torch.equal(t.transpose(*axes).dequantize(), t.dequantize().transpose(*axes))


@pytest.mark.parametrize(("block", "axes"), [(ROWS, (1, 2)), (ROWS, (0, 2)), (TILES, (0, 1))])
def test_blocks_limit_transposing(block, axes):
    with pytest.raises(ValueError, match="cannot follow that swap"):
        random_fp8(2, 3, 400, device="cpu", block=block).transpose(*axes)


def test_columns_cannot_be_cut_inside_a_block():
    with pytest.raises(ValueError, match="start at a multiple of 128"):
        random_fp8(4, 256, device="cpu")[:, 64:]


@pytest.mark.parametrize(
    ("block", "heights", "joined"),
    [(TILES, (256, 70), TILES), (TILES, (70, 256), ROWS), ((None, None), (3, 4), (1, None)), (ROWS, (3, 4), ROWS)],
)
def test_joining(device, block, heights, joined):
    parts = [random_fp8(height, 200, device=device, block=block, seed=height) for height in heights]
    whole = ng.FP8Tensor.cat(parts)
    assert whole.block == joined and torch.equal(whole.dequantize(), torch.cat([part.dequantize() for part in parts]))


@pytest.mark.parametrize("other", [{"dtype": E5M2}, {"block": (1, None)}])
def test_only_like_tensors_join(other):
    with pytest.raises(ValueError, match="differ only in their rows"):
        ng.FP8Tensor.cat([random_fp8(4, 256, device="cpu"), random_fp8(4, 256, device="cpu", **other)])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_untouched_storage_of_our_own_is_read_early(device, mode):
    with mode():
        x = torch.ones(130, 200, device=device)
        w, a = ng.quantize_fp8(x, block=TILES), ng.quantize_fp8(x)
        assert w.settled and w[:128].settled and w.prepare() is w and a.prepare().settled
        assert not a.settled and not ng.FP8Tensor(w.data, w.scales, w.block).settled
        w.scales.mul_(2)
        assert not w.settled and not w[:128].settled
        assert w.prepare().settled and torch.equal(w.prepare().dequantize(), w.dequantize())


def test_copies_keep_every_bit(device):
    w, file = random_fp8(130, 200, device=device, block=TILES, scales=E8M0).prepare(), io.BytesIO()
    torch.save(w, file)
    for other in (
        copy.deepcopy(w),
        pickle.loads(pickle.dumps(w)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        w.to("cpu").to(device),
    ):
        assert other.settled and other.block == w.block
        assert same_bits(other.data, w.data) and same_bits(other.scales, w.scales)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": [1]}, TypeError, "data is a list"),
        ({"scales": 1.0}, TypeError, "scales is a float"),
        ({"data": torch.ones(200, 256)}, ValueError, "data has dtype torch.float32"),
        ({"scales": torch.ones(2, 200)}, ValueError, r"scales has shape \(2, 200\).*must be \(200, 2\)"),
        ({"block": TILES}, ValueError, r"in blocks of \(128, 128\) it must be \(2, 2\)"),
        ({"block": (1, 32)}, ValueError, r"block is \(1, 32\)"),
        ({"scales": torch.ones(200, 2).double()}, ValueError, "scales has dtype torch.float64"),
        ({"scales": torch.ones(200, 2, device="meta")}, ValueError, "scales is on meta"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        ng.FP8Tensor(**{"data": torch.ones(200, 256).to(E4M3), "scales": torch.ones(200, 2), "block": ROWS} | changes)
