"""The attention ops under the compiler."""

import pytest
import torch
from attention_oracle import BEAMS, FP8, FP8_CACHE, FUSED, PACKED, Problem, randn, same_bits, vllm

import narrowgauge as ng
from narrowgauge.attention import ops
from narrowgauge.attention.api import describe


@pytest.fixture(autouse=True)
def cold_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


CASES = {
    "default": {},
    "no-lse": {"return_lse": False},
    "window": {"window": 20, "scale": 0.2},
    "packed-tree": PACKED | {"mask": torch.bool},
    "fp8-output": {"cache_dtype": FP8, "scales": ("token", "head"), "out_scale": 0.02},
    "fused": FUSED,
    "fused-fp8": FUSED | FP8_CACHE,
    "fused-k-and-v-in-one-buffer": FUSED | {"layout": vllm},
    "fused-beams": BEAMS | FUSED | {"shared": (100, 32)},
}


@pytest.mark.parametrize("name", CASES)
def test_compiled_attention(device, name):
    Problem(device, **CASES[name]).check(compiled(ng.attention))


@pytest.mark.parametrize("features", [{}, FUSED | FP8_CACHE], ids=["plain", "fused"])
def test_one_graph_serves_any_batch(device, features):
    attention = compiled(ng.attention, dynamic=True)
    Problem(device, lengths=tuple(range(51)), **features).check(attention)
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ((70, 5, 9), tuple(range(100, 133))):
            problem = Problem(device, lengths=lengths, **features)
            assert all(map(same_bits, problem.check(attention), problem.call()))


def test_a_compiled_layer_builds_its_cache_and_sees_its_own_append(device):
    def layer(q, k, v, tensors, table, lengths, cos, sin):
        cache = ng.KVCache(*tensors[:2], table, k_scale=tensors[2], v_scale=tensors[3])
        rope = ng.Rope(cos, sin).at(lengths - 1)
        cache.append(k, v, cache.slots(torch.arange(len(q), device=q.device), lengths - 1), rope=rope)
        return ng.attention(rope.apply(q), cache, lengths, return_lse=True)

    problem = Problem(device, **FUSED, **FP8_CACHE)
    cache = problem.cache
    tensors = cache.k, cache.v, cache.k_scale, cache.v_scale
    rest = cache.page_table, problem.lengths, problem.cos, problem.sin
    problem.verify(*compiled(layer)(problem.q, *problem.options["append"], tensors, *rest))


def test_a_compiled_step_splits_one_buffer_into_k_and_v(device):
    def step(q, kv, table, lengths, **options):
        return ng.attention(q, ng.KVCache(*kv.unbind(1), table), lengths, **options)

    problem = Problem(device, **FUSED)
    kv = torch.stack([problem.cache.k, problem.cache.v], 1)
    torch._dynamo.mark_static(kv)
    result = compiled(step, dynamic=True)(problem.q, kv, problem.cache.page_table, problem.lengths, **problem.options)
    assert all(map(same_bits, result, problem.check()))
    assert same_bits(kv[:, 0], problem.cache.k) and same_bits(kv[:, 1], problem.cache.v)


def test_an_append_is_kept_when_the_result_is_unused(device):
    def step(*arguments, **options):
        ng.attention(*arguments, **options)

    problem = Problem(device, **FUSED)
    problem.call(compiled(step))
    problem.verify(*Problem(device, **FUSED).call())


@pytest.mark.parametrize("dim", [0, -2])
def test_compiled_merge(device, dim):
    outs, lse = randn(2, 5, 3, 128, device=device), randn(2, 5, 3, device=device, dtype=torch.float32)
    result = compiled(ng.merge_attention, dynamic=True)(outs, lse, dim=dim, base=2, scale=0.5)
    assert all(map(same_bits, result, ng.merge_attention(outs, lse, dim=dim, base=2, scale=0.5)))


def test_registrations(device):
    problem = Problem(device, lengths=(20, 3), **FUSED)
    storage, (operands, options) = problem.cache._storage, describe(problem.q, problem.lengths, **problem.options)
    for pool in storage[:2]:
        pool.nan_to_num_()  # opcheck compares values
    plain = operands._replace(new_k=None, new_v=None, cos=None, sin=None)
    k, v, slots = operands.new_k, operands.new_v, problem.lengths
    transposed = randn(3, 2, 128, device=device).transpose(0, 1)
    for op, arguments in (
        (ops.attend, (*storage, list(plain), *options._replace(style=None)[:-1])),
        (ops.append_and_attend, (*storage, list(operands), *options[:-1])),
        (ops.append, (*storage, [k, v, slots, slots, None, None, None], None)),
        (ops.rotate, (transposed, problem.cos, problem.sin, slots, "neox")),
        (ops.merge, (transposed, transposed[..., 0].float(), 0, 2.0, 1.0)),
    ):
        results = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


def test_gradients_must_be_switched_off(device):
    problem = Problem(device)
    problem.q.requires_grad_()
    with pytest.raises(RuntimeError, match="attention has no backward pass"):
        problem.call()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not problem.check()[0].requires_grad


def test_autocast_changes_nothing(device):
    problem = Problem(device)
    expected = problem.call()
    with torch.autocast(device, torch.float16):
        assert all(map(same_bits, problem.call(), expected))
