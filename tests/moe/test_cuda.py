"""What only a GPU can show of the ops for experts: graphs, launches, memory and sizes past 32 bits."""

import pytest
import torch
from fp8_oracle import E4M3, TILES, constant_fp8
from linear_oracle import randn
from moe_oracle import assert_moe, random_layer, random_routing

import narrowgauge as ng
from narrowgauge.runtime import binding, launch

pytestmark = pytest.mark.cuda


def captured(run):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        result = run()
    return graph, result


@pytest.mark.parametrize("tokens", [1, 7, 50, 1100])
@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_a_graph_follows_the_routing(kind, tokens):
    """Two layers, the second with routing weights that one of our kernels has only just written."""
    weights, _ = random_layer(kind, 12, 640, 384, "cuda")
    x, (ids, shares) = randn(tokens, 640, device="cuda"), random_routing(tokens, 3, 12, "cuda")

    def run():
        y = ng.moe(x, *weights, ids, shares)
        return ng.moe(y, *weights, ids, y[:, :3])

    graph, y = captured(run)
    for seed in range(1, 8):
        ids.copy_(random_routing(tokens, 3, 12 if seed % 3 else 1, "cuda", seed)[0] - 99 * (seed == 4))
        graph.replay()
        first = ng.moe(x, *weights, ids, shares)
        torch.cuda.synchronize()
        assert torch.equal(y, ng.moe(first, *weights, ids, first[:, :3]))


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_a_training_step_in_a_graph(precision):
    layer = ng.nn.GroupedLinear(5, 272, 144, True, precision=precision, device="cuda", dtype=torch.bfloat16)
    x, (ids, shares) = randn(200, 272, device="cuda"), random_routing(200, 2, 5, "cuda")

    def run():
        inputs = x.detach().requires_grad_(), shares.detach().requires_grad_(), *layer.parameters()
        rows, routing = ng.permute(inputs[0], ids, 5)
        y = ng.combine(layer(rows, routing.splits), routing, inputs[1]) + layer(inputs[0], [100, 0, 0, 99, 1])
        return y.detach(), *torch.autograd.grad(y.square().sum(), inputs)

    graph, results = captured(run)
    for seed, experts in enumerate((5, 1, 3)):
        ids.copy_(random_routing(200, 2, experts, "cuda", seed)[0])
        layer.weight.data.mul_(1.3)
        graph.replay()
        assert all(map(torch.equal, results, run()))


@pytest.mark.parametrize("form", ["tensor", "list", "separate"])
def test_splitting_is_one_launch(monkeypatch, form):
    x, launched, call = randn(1024, 392, device="cuda"), [], launch.Kernel.__call__
    given = {"tensor": (x, torch.full((256,), 4, device="cuda")), "list": (x, [4] * 256), "separate": (x.split(4),)}
    monkeypatch.setattr(launch.Kernel, "__call__", lambda *passed: launched.append(call(*passed)))
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    ng.split_quantize(*given[form])
    assert len(launched) == 1 and torch.cuda.memory_stats()["allocation.all.allocated"] - before == 2


def test_splitting_past_32_bits():
    x = torch.zeros(131080, 16384, dtype=torch.bfloat16, device="cuda")
    x[-1] = 7
    q = ng.split_quantize(x, [131079, 1])
    assert all((copy.scales == 2**-6).all() and (copy.data.float() == 448).all() for copy in q[1])
    sums = ng.weight_gradient(q, ng.split_quantize(x[:, :128], [131079, 1]))
    assert (sums[1] == 49).all() and not sums[0].any()


@pytest.mark.parametrize("tokens", [1, 500])
def test_experts_past_32_bits(tokens):
    data = torch.zeros(130, 4096, 4096, dtype=E4M3, device="cuda")
    data[129] = 1
    gate_up = ng.FP8Tensor(data, torch.full((130, 32, 32), 2**-12, device="cuda"), TILES)
    x, down = (
        torch.ones(tokens, 4096, dtype=torch.bfloat16, device="cuda"),
        constant_fp8(4096, 2048, device="cuda", block=TILES),
    )
    down = ng.FP8Tensor(down.data.expand(130, -1, -1), down.scales.expand(130, -1, -1), TILES)
    assert (ng.moe(x, gate_up, down, x[:, :1].long() * 129, x[:, :1], activation="relu") == 2048).all()


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_new_token_counts_compile_nothing(kind):
    weights, _ = random_layer(kind, 12, 640, 384, "cuda")

    def run(tokens):
        ng.moe(randn(tokens, 640, device="cuda"), *weights, *random_routing(tokens, 3, 12, "cuda"))

    for tokens in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 8192):
        run(tokens)
    compiled = binding._compile.cache_info().misses
    for tokens in (*range(1, 301), 7001):
        run(tokens)
    assert binding._compile.cache_info().misses == compiled


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_the_path_of_cards_without_wgmma(as_ampere, kind):
    weights, dense = random_layer(kind, 12, 640, 384, "cuda")
    x, routing = randn(300, 640, device="cuda"), random_routing(300, 3, 12, "cuda")
    assert_moe(ng.moe(x, *weights, *routing), x, dense, *routing)
