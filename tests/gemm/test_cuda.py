"""What only a GPU can show: each schedule, graphs, streams, early reads and sizes past 32 bits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from linear_oracle import assert_product, constant_weight, randn, random_weight

import narrowgauge as ng
from narrowgauge.gemm import config, dispatch
from narrowgauge.gemm.settings import FewRows, ManyRows
from narrowgauge.runtime import card
from narrowgauge.runtime.plans import Plans

pytestmark = pytest.mark.cuda
BF16 = torch.bfloat16

# Settings, then rows, height and width that take several tiles, end off the grid and go round the ring.
# Few rows: tokens, strips, warps, stages. Many: tokens, strips, teams, cluster, stream, residents, stages.
SCHEDULES = {
    "few": ((2, 3, 8, 2), 2, 200, 5000),
    "few-tiles": ((16, 2, 4, 3), 40, 200, 2000),
    "few-one-stage": ((8, 4, 2, 1), 7, 200, 1000),
    "persistent": ((64, 8, 1, 1, False, 2, 3), 1100, 2100, 520),
    "widest": ((256, 8, 1, 1, False, 1, 4), 1100, 3500, 520),
    "narrow": ((256, 8, 1, 1, True, 1, 4), 530, 1400, 8200),
    "narrowest": ((256, 8, 1, 1, True, 1, 4), 129, 1400, 8200),
    "three-quarters": ((128, 4, 1, 1, False, 2, 3), 180, 200, 1400),
    "full-cluster": ((128, 8, 1, 2, False, 1, 3), 250, 200, 1400),
    "teams": ((16, 4, 2, 1, False, 2, 4), 13, 200, 1400),
    "teams-cluster": ((32, 4, 2, 2, False, 2, 4), 50, 200, 2700),
    "cluster": ((128, 8, 1, 2, False, 1, 3), 130, 200, 1400),
    "large-cluster": ((16, 4, 1, 8, False, 2, 3), 13, 200, 4500),
    "stream-alone": ((128, 8, 1, 1, True, 1, 4), 300, 1400, 8200),
    "stream-then-whole": ((256, 8, 1, 1, True, 1, 4), 1100, 3500, 4200),
    "cublas": (None, 100, 200, 520),
}


@pytest.fixture
def force(monkeypatch):
    def use(settings):
        if settings and len(settings) > 4 and not card.card(0).hopper:
            pytest.skip("needs wgmma")

        def choose(rows, weight, gpu):
            if settings and len(settings) > 4:
                return replace(ManyRows.of(weight, *settings[:-1]), stages=settings[-1])
            return settings and FewRows.of(weight, *settings, 2, gpu.overlaps_launches)

        def fewest_tiles_and_stream_k(settings, token_tiles, shared_tiles, *_):
            return token_tiles - 0.5 * bool(shared_tiles)

        monkeypatch.setattr(config, "choose", choose)
        monkeypatch.setattr(config, "microseconds", fewest_tiles_and_stream_k)
        monkeypatch.setattr(dispatch, "_plans", Plans(dispatch._plan))

    return use


@pytest.mark.parametrize(
    ("form", "full"),
    [({}, False), ({"bits": 8, "group_size": None, "zeros": True}, True), ({"group_size": 32, "zeros": True}, False)],
    ids=["plain", "int8-epilogue", "small-groups"],
)
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule(force, name, form, full):
    settings, rows, n, k = SCHEDULES[name]
    force(settings)
    n += 0 if full else -n % 16
    w, dense = random_weight(n, k, "cuda", **form)
    x = randn(rows, k, device="cuda")
    options = {"bias": randn(n, device="cuda"), "residual": randn(rows, n, device="cuda"), "activation": "silu"}
    options = options if full else {}
    guarded = torch.full((rows + 2, n + 8), torch.nan, dtype=BF16, device="cuda")
    y = ng.linear(x, w, **options, out=guarded[1:-1, :n])
    assert_product(y, x, dense, **options)
    assert guarded.isnan().sum() == guarded.numel() - y.numel()
    assert all(torch.equal(ng.linear(x, w, **options), y) for _ in range(3))


@pytest.mark.parametrize("name", ["persistent", "cluster", "stream-then-whole"])
def test_tiles_that_overlap_add_a_residual_in_place_once(force, name):
    settings, rows, n, k = SCHEDULES[name]
    force(settings)
    x, out = torch.ones(rows + 1, k, dtype=BF16, device="cuda"), torch.zeros(rows + 1, n, dtype=BF16, device="cuda")
    assert (ng.linear(x, constant_weight(n, k, "cuda"), residual=out, out=out) == x.new_tensor(k)).all()


def test_fp32_results_of_the_widest_tile():
    w, dense = random_weight(4096, 4096, "cuda")
    x = randn(1024, 4096, device="cuda").requires_grad_()
    assert_product(ng.linear(x, w, activation="silu", gated=True), x, dense, activation="silu", gated=True)


@pytest.mark.parametrize("rows", [3, 40, 100])
def test_the_path_of_cards_without_wgmma(monkeypatch, rows):
    older = card.card(0)._replace(shared_bytes=102400)
    monkeypatch.setattr(card.Card, "hopper", False)
    monkeypatch.setattr(card.Card, "overlaps_launches", False)
    monkeypatch.setattr(card, "card", lambda index: older)
    monkeypatch.setattr(dispatch, "_plans", Plans(dispatch._plan))
    w, dense = random_weight(75, 1003, "cuda", group_size=32, zeros=True, dtype=torch.float16, act_order=True)
    x, upstream = (randn(rows, size, device="cuda", dtype=torch.float16) for size in (1003, 75))
    y = ng.linear(x.requires_grad_(), w, upstream[0])
    assert_product(y, x, dense, upstream[0])
    assert_product(torch.autograd.grad(y, x, upstream)[0], upstream, dense.T)


@pytest.mark.parametrize("rows", [1, 16, 64, 256, 1500])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (18944, 3584)])
def test_real_layers(rows, bits, n, k):
    w, dense = random_weight(n, k, "cuda", bits, 128 if bits == 4 else None)
    x = randn(rows, k, device="cuda")
    assert_product(ng.linear(x, w), x, dense)


@pytest.mark.parametrize("rows", [2, 32])
def test_split_sums_have_the_same_bits_every_time(rows):
    w, x = random_weight(256, 8192, "cuda")[0], randn(rows, 8192, device="cuda")
    results = torch.stack([ng.linear(x, w) for _ in range(200)])
    assert (results == results[0]).all()


@pytest.mark.parametrize("name", ["few", "cluster", "stream-alone"])
def test_two_streams_do_not_share_scratch(force, name):
    settings, rows, n, _ = SCHEDULES[name]
    force(settings)
    w, streams = constant_weight(n, 8192, "cuda"), (torch.cuda.Stream(), torch.cuda.Stream())
    inputs = [torch.full((rows, 8192), value, dtype=BF16, device="cuda") for value in (1, 2)]
    torch.cuda.synchronize()
    results = [], []
    for _ in range(250):
        for stream, x, collected in zip(streams, inputs, results, strict=True):
            with torch.cuda.stream(stream):
                collected.append(ng.linear(x, w))
    torch.cuda.synchronize()
    assert (torch.stack(results[0]) == 8192).all()
    assert (torch.stack(results[1]) == 16384).all()


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("name", ["few", "teams-cluster", "stream-alone"])
def test_replay_follows_new_input_and_survives_other_shapes(force, name):
    settings, rows, n, _ = SCHEDULES[name]
    force(settings)
    w, x = constant_weight(n, 8192, "cuda"), torch.ones(rows, 8192, dtype=BF16, device="cuda")
    graph, y = capture(lambda: ng.linear(x, w))
    ng.linear(x.repeat(2, 1), w)
    guard = torch.full((1 << 22,), 7.0, device="cuda")
    for value in (2, 3):
        x.fill_(value)
        graph.replay()
        assert (y == 8192 * value).all()
    assert (guard == 7).all()


@pytest.mark.parametrize("rows", [1, 16, 100])
def test_a_chain_waits_for_each_result(rows):
    """Each call starts early, reads the last one's output, and writes where the one before that was read."""
    w, x = constant_weight(4096, 4096, "cuda", 2.0**-12), torch.ones(rows, 4096, dtype=BF16, device="cuda")
    one = torch.ones(4096, dtype=BF16, device="cuda")

    def chain():
        y = x
        for _ in range(50):
            y = ng.linear(y, w, one)
        return y

    graph, y = capture(chain)
    for start in (1, 100):
        x.fill_(start)
        graph.replay()
        assert (y == start + 50).all()


@pytest.mark.parametrize("rows", [1, 100])
def test_a_weight_packed_in_the_same_graph_is_read_after_it_is_written(rows):
    codes = torch.full((4096, 4096), 9, dtype=torch.uint8, device="cuda")
    scales, x = torch.ones(4096, 32, device="cuda"), torch.ones(rows, 4096, dtype=BF16, device="cuda")
    graph, y = capture(lambda: ng.linear(x, ng.IntWeight.from_codes(codes, scales)))
    for code in range(16):
        codes.fill_(code)
        scales.fill_(2**code)
        graph.replay()
        assert (y == 4096 * (code - 8) * 2**code).all()


def test_a_warm_bucket_compiles_nothing():
    from narrowgauge.gemm import launches

    w, x = constant_weight(208, 1096, "cuda"), torch.ones(7001, 1096, dtype=BF16, device="cuda")
    for rows in (*(1 << power for power in range(10)), 4096):
        ng.linear(x[:rows], w)
    kernels = (launches.few_rows_kernel, launches.many_rows_kernel)
    before = [kernel.cache_info().misses for kernel in kernels]
    assert all((ng.linear(x[:rows], w) == 1096).all() for rows in (*range(1, 301), 7001))
    assert [kernel.cache_info().misses for kernel in kernels] == before


def test_new_threads_can_launch():
    w, x = constant_weight(208, 1096, "cuda"), torch.ones(120, 1096, dtype=BF16, device="cuda")
    outs = [ng.linear(x[:rows], w).zero_() for rows in range(100, 104)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda out: ng.linear(x[8 : 8 + len(out)], w, out=out), outs))
    assert all((out == 1096).all() for out in outs)


@pytest.mark.parametrize("rows", [3, 300])
def test_no_call_expands_the_weight(rows):
    if not card.card(0).hopper:
        pytest.skip("other cards dequantise for many rows")
    w = constant_weight(8192, 8192, "cuda")
    assert w.nbytes == 8192 * (4096 + 64 * 2)
    x = torch.ones(rows, 8192, dtype=BF16, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ng.linear(x, w).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < w.nbytes
    assert (x.grad == 8192).all()


def needs_memory(gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GiB of free GPU memory")


def test_inputs_and_results_past_32_bits():
    needs_memory(12)
    x = torch.zeros(131080, 16384, dtype=BF16, device="cuda")
    x[-1] = 7
    for rows in (x, x[::131079]):
        y = ng.linear(rows, constant_weight(16, 16384, "cuda"))
        assert (y[-1] == 7 * 16384).all() and not y[:-1].any()
    y = ng.linear(x[:, :128], constant_weight(16384, 128, "cuda"))
    assert (y[-1] == 7 * 128).all() and not y[:-1].any()


def test_weights_past_32_bits():
    needs_memory(24)
    codes = torch.full((131088, 16384), 128, dtype=torch.uint8, device="cuda")
    codes[-1] = 129
    w = ng.IntWeight.from_codes(codes, torch.ones(131088, 1, device="cuda"), bits=8, group_size=None)
    for rows in (1, 40):
        y = ng.linear(torch.ones(rows, 16384, dtype=BF16, device="cuda"), w)
        assert (y[:, -1] == 16384).all() and not y[:, :-1].any()


def test_fp32_and_mixed_devices_are_refused():
    w = constant_weight(128, 128, "cuda")
    with pytest.raises(ValueError, match=r"x has dtype torch\.float32"):
        ng.linear(torch.ones(1, 128, device="cuda"), w)
    with pytest.raises(ValueError, match="x is on cpu"):
        ng.linear(torch.ones(1, 128, dtype=BF16), w)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_on_the_tensors_device():
    x = torch.ones(1, 128, dtype=BF16, device="cuda:1")
    assert (ng.linear(x, constant_weight(128, 128, "cuda:1")) == 128).all()
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="x is on cuda:1"):
        ng.linear(x, constant_weight(128, 128, "cuda:0"))
