"""The ranks' kernels in turn, on one device."""

import pytest
import torch
import torch.distributed as dist
from attention_oracle import bits, randn

import narrowgauge as ng
from narrowgauge.parallel import ExpertExchange, Helix, ParallelMLP, RowParallelLinear, Shard
from narrowgauge.parallel.helix import attend_to_shard, merge_shards

BF16 = torch.bfloat16
GROUPED, LATENT = {"kv_heads": 2, "dim": 64, "value_dim": 64}, {"kv_heads": 1, "dim": 576, "value_dim": 512}


def in_turn(q, caches, lengths, block, **options):
    ranks = len(caches)
    sent = [attend_to_shard(q, cache, lengths, Shard(r, ranks, block), **options) for r, cache in enumerate(caches)]
    merged = [merge_shards(torch.stack([buffer.chunk(ranks)[rank] for buffer in sent])) for rank in range(ranks)]
    return torch.cat([out for out, _ in merged], -2), torch.cat([lse for _, lse in merged], -1)


def assert_same(ours, whole):
    """Each rank's part is rounded, and then their sum."""
    error, size = (ours[0].float() - whole[0].float()).norm(dim=-1), whole[0].float().norm(dim=-1)
    assert (error <= 2 * torch.finfo(BF16).eps * size).all()
    torch.testing.assert_close(ours[1], whole[1], rtol=0, atol=1e-3)


def test_places_and_positions():
    shard = Shard(rank=1, ranks=3, block=2)
    assert shard.places(torch.arange(11)).tolist() == [-1, -1, 0, 1, -1, -1, -1, -1, 2, 3, -1]
    assert shard.positions(torch.arange(4)).tolist() == [2, 3, 8, 9]
    assert [shard.held(n) for n in range(11)] == shard.held(torch.arange(11)).tolist() == [0, 0, 0, 1, *[2] * 5, 3, 4]


@pytest.mark.parametrize(
    ("new", "kind", "dtype", "form"),
    [
        (1, "plain", BF16, GROUPED),
        (1, "window", torch.int8, GROUPED),
        (6, "tree", BF16, GROUPED),
        (6, "window", BF16, GROUPED),
        (6, "packed", BF16, GROUPED),
        (40, "plain", BF16, GROUPED),
        (1, "plain", BF16, LATENT),
        (6, "window", torch.float8_e4m3fn, LATENT),
    ],
)
def test_ranks_in_turn_match_the_whole(device, new, kind, dtype, form):
    torch.manual_seed(0)
    ranks, block, like = 3, 5, {"dtype": BF16, "device": device}
    rope, positions = ng.Rope.from_theta(64, 1100, device=device), torch.arange(1000, device=device).expand(5, -1)
    whole = ng.KVCache.allocate(5, 1100, **form, dtype=dtype, device=device)
    caches = [ng.KVCache.allocate(5, 380, **form, dtype=dtype, page_size=16, device=device) for _ in range(ranks)]
    shards, rows = [Shard(rank, ranks, block) for rank in range(ranks)], torch.arange(5, device=device)[:, None]
    kv_heads, dim, value_dim = form.values()
    k, v = torch.randn(2, 5, 1000, kv_heads, dim, **like)
    for cache, shard in zip([whole, *caches], [Shard(), *shards], strict=True):
        cache.append(k, v[..., :value_dim], cache.slots(rows, shard.places(positions)), rope=rope.at(positions))
    lengths = torch.tensor([0, new, new + 3, new + 333, new + 1000], device=device)
    for _ in range(2):
        q, k, v = torch.randn(5, new, 12 + 2 * kv_heads, dim, **like).split([12, kv_heads, kv_heads], 2)
        options = {
            "plain": {},
            "window": {"window": 12, "sinks": torch.randn(12, device=device)},
            "tree": {"mask": (torch.rand(5, new, new, device=device) < 0.5).tril()},
            "packed": {"q_offsets": torch.tensor([0, 2, 3, 9, 12, 18], device=device)},
        }[kind]
        q, k, v = (t.flatten(0, 1) if kind == "packed" else t for t in (q, k, v))
        options |= {"append": (k, v[..., :value_dim]), "rope": rope}
        assert_same(
            in_turn(q, caches, lengths, block, **options), ng.attention(q, whole, lengths, return_lse=True, **options)
        )
        lengths += new * (lengths > 0)
    for cache, shard in zip(caches, shards, strict=True):  # each rank stored its own tokens, and no others
        held = torch.arange(shard.held(1100), device=device)
        assert torch.equal(
            bits(cache.k).flatten(0, 1)[cache.slots(rows, held)], bits(whole.k)[:, shard.positions(held)]
        )


def test_a_length_past_a_shard_spoils_its_row(device):
    cache, q = ng.KVCache.allocate(4, 8, 1, 64, device=device), torch.ones(4, 2, 64, dtype=BF16, device=device)
    out = ng.attention(q, cache, torch.tensor([20, 21, -1, 1 << 32], device=device), shard=Shard(1, 2, 4))
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_log_sum_exp_is_written_at_any_strides(device, compiled):
    cache, q = (
        ng.KVCache(*torch.randn(2, 2, 9, 1, 64, dtype=BF16, device=device)),
        torch.randn(2, 3, 2, 64).to(device, BF16),
    )
    lengths, shard = torch.tensor([16, 7], device=device), Shard(1, 2, 2)
    attention = torch.compile(ng.attention, fullgraph=True, backend="aot_eager") if compiled else ng.attention
    for lse in (torch.empty(2, 2, 3, device=device).movedim(0, 2), torch.empty(3, 2, 2, device=device).transpose(0, 1)):
        attention(q, cache, lengths, shard=shard, lse_out=lse)
        assert torch.equal(lse, ng.attention(q, cache, lengths, shard=shard, return_lse=True)[1])


def test_bad_shards_are_named():
    arguments = torch.ones(1, 2, 64, dtype=BF16), ng.KVCache.allocate(1, 8, 1, 64), torch.tensor([3])
    for message, options in {
        "rank must be one of": {"shard": Shard(2, 2, 4)},
        "must be a narrowgauge.parallel.Shard": {"shard": (0, 3, 7)},
        "shared_lengths must then be None": {"shard": Shard(), "shared_lengths": torch.tensor([1])},
        "lse_out has shape": {"lse_out": torch.empty(2)},
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            ng.attention(*arguments, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("form", [GROUPED, LATENT], ids=["grouped", "latent"])
def test_a_million_tokens(ranks, form):
    whole, q = ng.KVCache.allocate(1, 1 << 20, **form, device="cuda"), 3 * randn(1, 128, form["dim"], device="cuda")
    caches = [ng.KVCache.allocate(1, (1 << 20) // ranks, **form, device="cuda") for _ in range(ranks)]
    for side in "kv":
        dealt = getattr(whole, side).normal_().unflatten(1, (-1, ranks, 64))
        for rank, cache in enumerate(caches):
            getattr(cache, side).copy_(dealt[:, :, rank].flatten(1, 2))
    lengths = torch.tensor([(1 << 20) - 77], device="cuda")
    assert_same(in_turn(q, caches, lengths, 64), ng.attention(q, whole, lengths, return_lse=True))


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=torch.device("cuda:0"))
    yield
    dist.destroy_process_group()


@pytest.mark.cuda
@pytest.mark.parametrize("form", [GROUPED, LATENT], ids=["grouped", "latent"])
def test_a_layer_is_captured_with_its_collectives(one_rank, form):
    kv_heads, dim, value_dim = form.values()
    like = {"dtype": BF16, "device": "cuda"}
    shapes = (512, 8 * value_dim), (1024, 512), (512, 512)
    o, gate_up, down = (ng.quantize_weight(torch.randn(shape, **like) / shape[1] ** 0.5) for shape in shapes)
    helix, project, mlp = Helix(8), RowParallelLinear(o), ParallelMLP(gate_up, down)
    cache, whole = helix.allocate(2, 200, **form, device="cuda"), ng.KVCache.allocate(2, 200, **form, device="cuda")
    heads, lengths = torch.randn(2, 8 + 2 * kv_heads, dim, **like), torch.tensor([1, 1], device="cuda")
    q, k, v = heads.split([8, kv_heads, kv_heads], 1)
    v = v[..., :value_dim]

    def step():
        return mlp(project(helix.attention(q, cache, lengths, append=(k, v)).flatten(1)))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    for _ in range(70):
        heads.normal_()
        graph.replay()
        hidden = ng.linear(ng.attention(q, whole, lengths, append=(k, v)).flatten(1), o)
        expected = ng.linear(ng.linear(hidden, gate_up, activation="silu", gated=True), down)
        assert (y - expected).norm() <= torch.finfo(BF16).eps * expected.norm()
        lengths += 1
    del graph


@pytest.mark.cuda
def test_an_exchange_trains_on_nccl(one_rank):
    layer, exchange = ng.nn.GroupedLinear(4, 256, 128, dtype=BF16, device="cuda"), ExpertExchange(4)
    x, (shares, ids) = (
        torch.randn(50, 256, dtype=BF16, device="cuda", requires_grad=True),
        torch.rand(50, 4).cuda().topk(2),
    )
    results = []
    for send, sum_up in ((exchange.dispatch, exchange.combine), (lambda *given: ng.permute(*given, 4), ng.combine)):
        rows, way = send(x, ids)
        y = sum_up(layer(rows, way.splits), way, shares)
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, layer.weight))))
    torch.testing.assert_close(*results, rtol=0, atol=0)
