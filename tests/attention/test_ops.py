"""The attention ops under the compiler."""

import pickle

import pytest
import torch
from attention_oracle import BEAMS, FP8, FP8_CACHE, FUSED, PACKED, Problem, randn, same_bits, vllm

import narrowgauge as ng
from narrowgauge.attention import ops
from narrowgauge.attention.api import describe


@pytest.fixture(autouse=True)
def cold_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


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
    tensors = tuple(t.clone() for t in (cache.k, cache.v, cache.k_scale, cache.v_scale))  # whole buffers
    rest = cache.page_table, problem.lengths, problem.cos, problem.sin
    result = compiled(layer)(problem.q, *problem.options["append"], tensors, *rest)
    for stored, written in zip((cache.k, cache.v, cache.k_scale, cache.v_scale), tensors, strict=True):
        stored.copy_(written)
    problem.verify(*result)


def test_a_compiled_step_splits_one_buffer_into_k_and_v(device):
    def step(q, kv, table, lengths, **options):
        return ng.attention(q, ng.KVCache(*kv.unbind(1), table), lengths, **options)

    problem = Problem(device, **FUSED)
    kv = torch.stack([problem.cache.k, problem.cache.v], 1)
    result = compiled(step, dynamic=True)(problem.q, kv, problem.cache.page_table, problem.lengths, **problem.options)
    assert all(map(same_bits, result, problem.check()))
    assert same_bits(kv[:, 0], problem.cache.k) and same_bits(kv[:, 1], problem.cache.v)


def stacked(kv, table):
    return [ng.KVCache(*kv.unbind(0), table)]


def side_by_side(kv, table):
    return [ng.KVCache(*kv.transpose(1, 2).chunk(2, -1), table)]


def one_pool(pool, table):
    return [ng.KVCache(pool, pool[:], (table, table + 6))]


def stacked_scales(kv, scales, table):
    return [ng.KVCache(*kv.unbind(0), table, k_scale=scales[:, 0].mT, v_scale=scales[:, 1].mT)]


def two_layers(kv, table):
    return [ng.KVCache(*layer.unbind(1), table) for layer in kv.unbind(1)]


SHAPES = {
    stacked: (2, 6, 16, 2, 32),
    side_by_side: (6, 2, 16, 64),
    one_pool: (12, 16, 2, 32),
    stacked_scales: (2, 6, 16, 2, 32),
    two_layers: (6, 2, 2, 16, 2, 32),
}


def decode(caches, q, k, v, lengths):
    """Both ways to append, each followed by a read."""
    results = []
    for cache in caches:
        results.append(ng.attention(q, cache, lengths, append=(k, v)))
        cache.append(v, k, cache.slots(torch.arange(3, device=q.device), lengths))
        results.append(ng.attention(q, cache, lengths + 1))
    return results


def inputs(device):
    """A page table, and the rest of `decode`'s arguments."""
    tokens = [randn(3, heads, 32, device=device, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    return torch.arange(6, device=device).view(3, 2), [*tokens, torch.tensor([20, 3, 9], device=device)]


def check_views(device, build, inside, step=decode, **options):
    """Compiled and eager steps agree, on slices of a larger buffer, and leave the same memory."""
    table, arguments = inputs(device)
    memory = [randn(3, *SHAPES[build], device=device)]
    if build is stacked_scales:
        memory = [(20 * memory[0]).to(torch.int8), randn(3, 6, 2, 2, 16, device=device, dtype=torch.float32).abs()]
    expected = [buffer.clone() for buffer in memory]
    function = compiled((lambda views, *rest: step(build(*views, table), *rest)) if inside else step, **options)
    for index in (0,) if inside else (1, 0):
        views = [buffer[index] for buffer in memory]
        results = function(views if inside else build(*views, table), *arguments)
        assert all(map(same_bits, results, step(build(*[buffer[index] for buffer in expected], table), *arguments)))
        assert all(map(same_bits, memory, expected))


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize("build", SHAPES)
def test_views_of_one_buffer(device, build, inside):
    check_views(device, build, inside, dynamic=True)


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
def test_views_of_one_buffer_in_inference_mode(device, inside):
    with torch.inference_mode():
        check_views(device, two_layers, inside)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_traced_at_the_start_of_a_buffer_refuses_a_later_slice(device, dynamic):
    (table, arguments), memory = inputs(device), randn(3, *SHAPES[stacked], device=device)
    function = compiled(lambda kv: decode(stacked(kv, table), *arguments), dynamic=dynamic)
    function(memory[0])
    before = memory.clone()
    with pytest.raises((ValueError, RuntimeError), match=r"shares memory in a way that torch\.compile cannot write to"):
        function(memory[1])
    assert same_bits(memory, before)


def test_an_unpickled_cache_appends_to_its_own_tensors(device):
    table, arguments = inputs(device)
    (cache,) = stacked(randn(*SHAPES[stacked], device=device), table)
    copy = pickle.loads(pickle.dumps(cache))
    assert all(map(same_bits, compiled(decode)([copy], *arguments), decode([cache], *arguments)))
    assert same_bits(copy.k, cache.k) and same_bits(copy.v, cache.v)


def test_inductor_appends_to_views_in_place(device, monkeypatch):
    written, append = set(), ops.dispatch.append

    def spy(cache, *rest):
        written.add(cache.k.untyped_storage().data_ptr())
        append(cache, *rest)

    monkeypatch.setattr(ops.dispatch, "append", spy)
    check_views(device, two_layers, False, backend="inductor")
    assert len(written) == 2, "a buffer was copied"  # the compiled step's, and the eager one's


@pytest.mark.parametrize(("build", "inside"), [(two_layers, True), (stacked_scales, True), (two_layers, False)])
def test_inductor_appends_at_symbolic_offsets(device, build, inside):
    check_views(device, build, inside, backend="inductor", dynamic=True)


def test_inductor_keeps_the_old_values_of_a_slice(device):
    def step(caches, *arguments):
        old = caches[0].v.clone()
        return [*decode(caches, *arguments), old - caches[0].v]

    check_views(device, stacked, True, step, backend="inductor")


@pytest.mark.parametrize("name", ["k-and-v", "slice", "interleaved-layers", "reinterpreted", "values-and-scales"])
def test_sharing_that_cannot_be_compiled_is_refused(device, name):
    table, arguments = inputs(device)
    kv = randn(*SHAPES[stacked], device=device)
    codes = torch.zeros(6, 16, 2, 68, dtype=torch.int8, device=device)
    packed = ng.KVCache(codes[..., :32], codes[..., 32:64], table, k_scale=codes.view(torch.float32)[..., 16])
    given, build = {
        "k-and-v": (kv.unbind(0), lambda k, v: [ng.KVCache(k, v, table)]),
        "slice": ([randn(2, *SHAPES[stacked], device=device)[1]], lambda kv: stacked(kv, table)),
        "interleaved-layers": (
            randn(6, 2, 2, 16, 64, device=device).unbind(1),
            lambda a, b: side_by_side(a, table) + side_by_side(b, table),
        ),
        "reinterpreted": ([kv.view(torch.uint8)], lambda raw: stacked(raw.view(kv.dtype), table)),
        "values-and-scales": ([packed], lambda cache: [cache]),
    }[name]
    with pytest.raises(RuntimeError, match=r"shares memory in a way that torch\.compile cannot write to"):
        compiled(lambda *given: decode(build(*given), *arguments))(*given)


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
