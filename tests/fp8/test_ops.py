"""The FP8 ops under torch.compile."""

import pytest
import torch
from fp8_oracle import TILES, random_fp8
from linear_oracle import randn

import narrowgauge as ng
from narrowgauge.gemm.fp8 import dispatch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_any_row_count(device, backend):
    w, experts = (ng.quantize_fp8(randn(*shape, 144, 200, device=device), block=TILES) for shape in ((), (2,)))

    def run(x, counts):
        a = ng.quantize_fp8(x)
        wrapped = ng.FP8Tensor(a.data, a.scales, (1, 128))
        total = ng.matmul(wrapped, w, out_dtype=torch.float32)
        ng.matmul(a, w, accumulate=True, out=total)
        return total, ng.grouped_matmul(a, experts, counts), ng.linear(x, w), ng.linear(x, w, inputs="fp8")

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=backend)
    for rows in (512, 2, 33):
        arguments = randn(rows, 200, device=device), torch.tensor([1, rows - 1], device=device)
        with torch.compiler.set_stance("default" if rows == 512 else "fail_on_recompile"):
            assert all(map(torch.equal, compiled(*arguments), run(*arguments)))


def test_fp8_tensors_enter_and_leave_a_graph(device):
    a, b = random_fp8(9, 128, device=device), randn(2, 128, 128, device=device)

    def run(a, b, splits):
        weights = ng.quantize_fp8(b, block=TILES)
        return ng.grouped_matmul(a, weights, splits), weights

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for splits in ([4, 5], [9, 0], [2, 7]):
        with torch.inference_mode():
            (y, weights), (expected, others) = compiled(a, b, splits), run(a, b, splits)
        assert torch.equal(y, expected) and torch.equal(ng.matmul(a, weights), ng.matmul(a, others))
    with pytest.raises(ValueError, match="splits sums to 3"):
        compiled(a, b, [1, 2])


def test_views_are_traced():
    a, experts = random_fp8(9, 2, 256, device="cpu"), random_fp8(2, 300, 256, device="cpu", block=TILES)

    def run(a):
        return ng.matmul(a.transpose(0, 1)[1], experts[0, 128:].prepare())

    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(a), run(a))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_weight_that_a_graph_writes_is_not_read_early(monkeypatch, backend):
    a, w = random_fp8(9, 128, device="cpu"), random_fp8(128, 128, device="cpu", block=TILES).prepare()
    settled, matmul = [], dispatch.matmul
    monkeypatch.setattr(dispatch, "matmul", lambda a, b, *rest: settled.append(b.settled) or matmul(a, b, *rest))

    @torch.compile(fullgraph=True, backend=backend)
    def run(a, w, writes):
        if writes:
            w.scales.mul_(2)
        return ng.matmul(a, w)

    assert torch.equal(2 * run(a, w, False), run(a, w, True))
    assert settled == [True, False]


def test_a_compiled_layer_trains(device):
    layer = ng.nn.QuantizedLinear.from_linear(torch.nn.Linear(128, 256, dtype=torch.bfloat16, device=device), "fp8")
    x = randn(40, 128, device=device).requires_grad_()
    compiled, eager = (
        torch.autograd.grad(run(x, activation="relu").sum(), (x, layer.bias))
        for run in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)
    )
    torch.testing.assert_close(compiled, eager)
