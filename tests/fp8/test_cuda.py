"""What only a GPU can show of the FP8 ops: graphs, streams, early reads, memory and sizes past 32 bits."""

import pytest
import torch
from fp8_oracle import E4M3, E5M2, E8M0, TILES, assert_grouped, assert_matmul, constant_fp8, random_fp8, values_of
from linear_oracle import assert_product, randn

import narrowgauge as ng
from narrowgauge.runtime import binding

pytestmark = pytest.mark.cuda


def captured(run):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    return graph, result


@pytest.mark.parametrize("rows", [40, 900, 30000])
def test_a_graph_follows_the_splits(rows):
    x, b = randn(rows, 256, device="cuda"), random_fp8(4, 144, 256, device="cuda", block=TILES).prepare()
    counts, listed = torch.zeros(4, dtype=torch.int32, device="cuda"), [rows - 3, 0, 1, 2]
    graph, results = captured(lambda: [ng.grouped_matmul(ng.quantize_fp8(x), b, splits) for splits in (counts, listed)])
    for splits in ([0, rows, 0, 0], [1, 2, 3, rows - 6], [5, 0, 0, 1], [0] * 4):
        counts.copy_(torch.tensor(splits))
        x.mul_(-2)
        graph.replay()
        assert_grouped(results[0], ng.quantize_fp8(x), b, splits)
        assert_grouped(results[1], ng.quantize_fp8(x), b, listed)


@pytest.mark.parametrize("rows", [1, 16, 128])
def test_a_weight_is_seen_at_once_whoever_wrote_it(rows):
    """Our own kernels admit the next one early, so they are the writers that an early read would overtake."""
    dense, a = torch.ones(2048, 4096, device="cuda"), constant_fp8(rows, 4096, device="cuda")
    kept = ng.quantize_fp8(dense, block=TILES)
    writers = ng.FP8Tensor(a.data[:1, :1].expand(16, 1), dense[:16, :1], (1, 128)), constant_fp8(32, 1, device="cuda")

    def run():
        results = [ng.matmul(a, ng.quantize_fp8(dense, block=block)) for block in (TILES, (1, None))]
        ng.matmul(*writers, out=kept.scales)
        return *results, ng.matmul(a, kept) / 448

    graph, results = captured(run)
    for power in range(20):
        dense.fill_(2.0**power)
        graph.replay()
        assert all((y == 4096 * 2.0**power).all() for y in results)


@pytest.mark.parametrize(("rows", "n"), [(4, 128), (16, 128), (4096, 2112)])
def test_two_streams(rows, n):
    b, streams = constant_fp8(n, 8192, device="cuda", block=TILES).prepare(), [torch.cuda.Stream() for _ in "ab"]
    inputs = [constant_fp8(rows, 8192, device="cuda", value=value) for value in (1, 2)]
    wrong = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for turn in range(200):
        with torch.cuda.stream(streams[turn % 2]):
            wrong[turn % 2] += (ng.matmul(inputs[turn % 2], b) != 8192 << turn % 2).sum()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]


def test_a_copy_of_a_prepared_weight_is_not_read_early():
    x, w = randn(16, 1368, device="cuda"), random_fp8(4096, 2736, device="cuda", block=(1, None)).prepare()
    for part in (w[:, 1368:], w[:, 1:1369]) * 5:
        assert_matmul(ng.linear(x, part), x, part)


@pytest.mark.parametrize(("n", "k"), [(2048, 4096), (4096, 1536), (7168, 1536)])
def test_spare_blocks_add_no_second_product(n, k):
    x, w = randn(1, k, device="cuda").fill_(1 / k), constant_fp8(n, k, device="cuda", block=TILES).prepare()
    total = x.new_zeros(1, n)
    for _ in range(100):
        ng.linear(x, w, residual=total, out=total)
    assert (total == 100).all()


def test_experts_past_32_bits():
    data = torch.zeros(130, 4096, 4096, dtype=E4M3, device="cuda")
    data[129] = 1
    b = ng.FP8Tensor(data, torch.ones(130, 32, 32, device="cuda"), TILES)
    assert (ng.grouped_matmul(constant_fp8(1, 4096, device="cuda"), b, [0] * 129 + [1]) == 4096).all()


def test_rows_past_32_bits():
    a, b = constant_fp8(131080, 16384, device="cuda", value=0), constant_fp8(128, 16384, device="cuda", block=TILES)
    a.data[-1] = 1
    assert ng.matmul(a, b)[:, 5].nonzero().tolist() == [[131079]]
    assert ng.matmul(b[:1], a).nonzero().tolist() == [[0, 131079]]
    y = ng.matmul(a[:, :128], constant_fp8(16384, 128, device="cuda", block=TILES))
    assert (y[-1] == 128).all() and not y[:-1].any()


@pytest.mark.parametrize("rows", [3, 100, 2048])
def test_nothing_but_the_result_is_allocated(rows):
    a, b = random_fp8(rows, 1024, device="cuda", scales=E8M0), random_fp8(2048, 1024, device="cuda", block=TILES)
    torch.cuda.reset_peak_memory_stats()
    y = ng.matmul(a, b)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert_matmul(y, a, b)


def test_new_row_counts_and_splits_compile_nothing():
    b = random_fp8(8, 256, 512, device="cuda", block=TILES)

    def run(rows):
        x = randn(rows, 512, device="cuda")
        ng.linear(x, b[0])
        ng.grouped_matmul(ng.quantize_fp8(x), b, torch.randint(rows, (8,), device="cuda"))

    for rows in (1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 8192):
        run(rows)
    compiled = binding._compile.cache_info().misses
    for rows in (*range(1, 301), 7001):
        run(rows)
    assert binding._compile.cache_info().misses == compiled


@pytest.mark.parametrize("codes", [E4M3, E5M2])
def test_the_path_of_cards_without_fp8(as_ampere, codes):
    w, counts = random_fp8(3, 75, 1003, device="cuda", block=TILES, dtype=codes), [7, 0, 30]
    x = randn(100, 1003, device="cuda")
    a = ng.reference.quantize_fp8(x[:40])
    assert_matmul(ng.linear(x[:40], w[0]), x[:40], w[0])
    assert_matmul(ng.linear(x[:40], w[0], inputs="fp8"), a, w[0])
    assert_product(ng.linear(x, w[0]), x, values_of(w[0]))
    assert_grouped(ng.grouped_matmul(a, w, torch.tensor(counts, device="cuda")), a, w, counts)
    every = torch.arange(256, dtype=torch.uint8, device="cuda").view(codes)[:, None]
    y = ng.linear(x.new_ones(16, 1), ng.FP8Tensor(every, x.new_ones(2, 1).float(), TILES))
    torch.testing.assert_close(y, every.T.to(y.dtype).expand(16, -1), rtol=0, atol=0, equal_nan=True)
