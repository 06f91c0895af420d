"""Each way that the FP8 kernels can cut up a product, at sizes that end off the grid and go round the ring."""

import pytest
import torch
from fp8_oracle import E5M2, E8M0, TILES, assert_grouped, assert_matmul, random_fp8, with_dense_scales
from linear_oracle import randn

import narrowgauge as ng
from narrowgauge.gemm import dispatch as linear_dispatch
from narrowgauge.gemm.fp8 import config, dispatch
from narrowgauge.gemm.settings import FewRows, Product
from narrowgauge.runtime import card

pytestmark = pytest.mark.cuda
BF16 = torch.bfloat16


def tiled(tokens, features, swapped, warpgroups, **more):
    return {"tokens": tokens, "features": features, "swapped": swapped, "warpgroups": warpgroups, **more}


# For few rows the settings are tokens, strips, warps and stages. Then come the rows, the height and the width.
SCHEDULES = {
    "few": ((2, 3, 8, 2), 2, 208, 5000),
    "few-tiles": ((16, 2, 4, 3), 40, 208, 2003),
    "cluster": (tiled(16, 64, True, 1, blocks=2, cluster=8, residents=2), 13, 208, 9000),
    "four-residents": (tiled(16, 128, True, 1, cluster=1, residents=4), 20, 400, 500),
    "two-parts": (tiled(32, 128, True, 1, residents=2), 50, 400, 2700),
    "swapped": (tiled(16, 64, True, 1, blocks=2, residents=2), 70, 8400, 700),
    "swapped-square": (tiled(128, 128, True, 2), 300, 8400, 700),
    "narrow": (tiled(128, 64, False, 2, blocks=2), 700, 2112, 900),
    "narrow-cluster": (tiled(128, 64, False, 2, blocks=2, cluster=4), 100, 256, 2200),
    "square-cluster": (tiled(128, 128, False, 2, cluster=2), 130, 208, 2000),
    "square": (tiled(128, 128, False, 2), 1100, 2112, 900),
    "largest": (tiled(256, 128, False, 2), 1100, 3520, 520),
    "stream": (tiled(256, 128, False, 2, stream=True), 1100, 3520, 4200),
    "stream-last-wave": (tiled(128, 128, False, 2, stream=True), 700, 3520, 2000),
}


@pytest.fixture
def force(monkeypatch):
    def forget():
        for plans in (dispatch._matmul_plans, dispatch._grouped_plans, linear_dispatch._plans):
            plans.clear()

    def use(name):
        settings, *sizes = SCHEDULES[name]
        if isinstance(settings, dict) and not card.card(0).hopper:
            pytest.skip("needs wgmma")

        def choose(problem, shape, gpu):
            if isinstance(settings, dict):
                return config.fitted(problem, gpu, **settings)
            weight = Product(shape.height, shape.width, 8, 128, problem.formats.w_slot, False)
            return FewRows.of(weight, *settings, 1, gpu.overlaps_launches)

        monkeypatch.setattr(config, "choose", choose)
        forget()
        return sizes

    yield use
    forget()


def guarded(*shape, dtype=BF16, margin=8):
    around = torch.full((*shape[:-2], shape[-2] + 2, shape[-1] + margin), torch.nan, dtype=dtype, device="cuda")
    return around, around[..., 1:-1, : shape[-1]]


@pytest.mark.parametrize("name", SCHEDULES)
def test_dense(force, name):
    rows, n, k = force(name)
    a, b = random_fp8(rows, k, device="cuda"), random_fp8(n, k, device="cuda", block=TILES, seed=1)
    around, out = guarded(rows, n)
    assert_matmul(ng.matmul(a, b, out=out), a, b)
    assert around.isnan().sum() == around.numel() - out.numel()
    assert all(torch.equal(ng.matmul(a, weight), out) for weight in (b, b.prepare(), b.prepare()))
    assert torch.equal(ng.matmul(with_dense_scales(a), b), out)


@pytest.mark.parametrize("name", ["square-cluster", "square", "stream-last-wave"])
def test_dense_scales_for_each_row_of_both(force, name):
    rows, n, k = force(name)
    a, b = random_fp8(2, rows + 1, k, device="cuda"), random_fp8(2, n - 3, k, device="cuda", seed=1)
    assert_matmul(ng.matmul(with_dense_scales(a), with_dense_scales(b)), a, b)


@pytest.mark.parametrize("name", ["few-tiles", "cluster", "swapped", "square-cluster", "square"])
def test_batches_of_other_formats_accumulate_off_the_grid(force, name):
    rows, n, k = force(name)
    a = random_fp8(2, rows, k, device="cuda", dtype=E5M2, scales=BF16)
    b = random_fp8(2, n - 3, k, device="cuda", scales=E8M0, seed=1)
    around, out = guarded(2, rows, n - 3, dtype=torch.float32, margin=2)
    before = randn(*out.shape, device="cuda", dtype=torch.float32)
    assert_matmul(ng.matmul(a, b, accumulate=True, out=out.copy_(before)), a, b, residual=before)
    assert around.isnan().sum() == around.numel() - out.numel()


@pytest.mark.parametrize("masked", [False, True], ids=["packed", "masked"])
@pytest.mark.parametrize("name", ["few-tiles", "swapped", "square", "largest"])
def test_groups(force, name, masked):
    force(name)
    counts = [0, 70, 1, 0, 300, 128, *[3, 0] * 64, 193, 0]
    a = random_fp8(*((len(counts), 300) if masked else (sum(counts) + 21,)), 400, device="cuda")
    b = random_fp8(len(counts), 336, 400, device="cuda", block=TILES, seed=1)
    around, out = guarded(*a.shape[:-1], 336)
    assert_grouped(ng.grouped_matmul(a, b, torch.tensor(counts, device="cuda"), out=out), a, b, counts)
    assert around.isnan().sum() == around.numel() - out.numel()
    assert torch.equal(ng.grouped_matmul(with_dense_scales(a), b, torch.tensor(counts, device="cuda")), out)


@pytest.mark.parametrize("name", ["few-tiles", "swapped", "square", "largest"])
def test_counts_are_bounded(force, name):
    force(name)
    a = with_dense_scales(random_fp8(901, 400, device="cuda"))
    b = random_fp8(4, 336, 400, device="cuda", block=TILES, seed=1)
    for given, used in (([-5, 301, 2**40, 7], [0, 301, 600, 0]), ([0, -1, 0, 0], [0] * 4)):
        around, out = guarded(901, 336)
        assert_grouped(ng.grouped_matmul(a, b, torch.tensor(given, device="cuda"), out=out), a, b, used)
        assert around.isnan().sum() == around.numel() - out.numel()


@pytest.mark.parametrize("name", ["swapped", "square", "largest"])
def test_more_short_tiles_than_a_block_has_tickets(force, name):
    force(name)
    counts = [(37 * group) % 400 for group in range(300)]
    a = with_dense_scales(random_fp8(sum(counts), 128, device="cuda"))
    b = random_fp8(len(counts), 1920, 128, device="cuda", block=TILES, seed=1)
    assert_grouped(ng.grouped_matmul(a, b, counts), a, b, counts)


@pytest.mark.parametrize(
    ("name", "inputs", "gated"),
    [
        *((name, "16bit", True) for name in ("few", "few-tiles", "cluster", "two-parts")),
        *((name, "16bit", False) for name in ("swapped", "swapped-square")),
        ("swapped", "fp8", False),
        *((name, "fp8", True) for name in ("two-parts", "four-residents", "square-cluster", "square", "stream")),
        *((name, "fp8", True) for name in ("narrow", "narrow-cluster")),
        ("largest", "fp8", False),
    ],
)
def test_epilogues(force, name, inputs, gated):
    rows, n, k = force(name)
    n += -n % 128 * (name in ("stream", "narrow"))  # those have no registers for a scale for each row
    x, w = randn(rows, k, device="cuda"), random_fp8(n, k, device="cuda", block=TILES).prepare()
    residual = randn(rows, n // 2 if gated else n, device="cuda", seed=2)
    options = {"bias": randn(n, device="cuda"), "residual": residual, "activation": "silu", "gated": gated}
    around, out = guarded(*residual.shape)
    y = ng.linear(x, w, **options, inputs=inputs, out=out)
    assert_matmul(y, ng.reference.quantize_fp8(x) if inputs == "fp8" else x, w, **options)
    assert around.isnan().sum() == around.numel() - out.numel()
