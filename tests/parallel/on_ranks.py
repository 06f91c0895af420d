"""What each gloo process checks against one device. Run it under torchrun."""

import pytest
import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.nn.config import config_for
from narrowgauge.parallel import ExpertExchange, Helix, ParallelExperts, ParallelMLP, RowParallelLinear

HEADS, DIM = 12, 32


def decode(group, dtype, heads=HEADS, kv_heads=2, value_dim=DIM, **options):
    """Rows start empty, short and long, and take one token or a tree of drafts at a time."""
    torch.manual_seed(0)
    helix, rope = Helix(heads, group, block=4), ng.Rope.from_theta(DIM - value_dim or DIM, 80)
    whole = ng.KVCache.allocate(3, 80, kv_heads, DIM, value_dim=value_dim, dtype=dtype)
    own = helix.allocate(3, 80, kv_heads, DIM, value_dim=value_dim, dtype=dtype, page_size=2)
    assert own.k.numel() <= whole.k.numel() / helix.shard.ranks + 3 * 4 * kv_heads * DIM
    lengths, positions = torch.tensor([0, 3, 21]), torch.arange(21).expand(3, -1)
    k, v = torch.randn(2, 3, 21, kv_heads, DIM, dtype=dtype)
    for cache, places in ((whole, positions), (own, helix.shard.places(positions))):
        cache.append(k, v[..., :value_dim], cache.slots(torch.arange(3)[:, None], places), rope=rope.at(positions))
    for step in range(30):
        new = 5 if step % 6 == 5 else 1
        q, k, v = torch.randn(3, new, heads + 2 * kv_heads, DIM, dtype=dtype).split([heads, kv_heads, kv_heads], 2)
        mask = ((torch.rand(3, new, new) < 0.6) | torch.eye(new, dtype=torch.bool)).tril() if step % 12 == 5 else None
        lengths = lengths + new
        given = {"append": (k, v[..., :value_dim]), "rope": rope, "mask": mask, "return_lse": True, **options}
        (out, lse), expected = helix.attention(q, own, lengths, **given), ng.attention(q, whole, lengths, **given)
        rounding = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        assert (out - expected[0][:, :, helix.heads]).abs().max() <= rounding * expected[0].abs().max()
        torch.testing.assert_close(lse, expected[1][:, :, helix.heads])


def quantized(weights, *shape):
    return config_for(weights, torch.Size(shape[-2:])).quantize(torch.randn(shape) / shape[-1] ** 0.5)


def layers(weights, rank, size):
    torch.manual_seed(0)
    x, residual, bias = torch.randn(5, 384), torch.randn(5, 384), torch.randn(384)
    weight, share = quantized(weights, 384, 384), slice(rank * 384 // size, (rank + 1) * 384 // size)
    ours = RowParallelLinear(weight, bias)(x[:, share], residual=residual)
    torch.testing.assert_close(ours, x @ weight.dequantize().T + bias + residual)
    for inner in (128, 640):
        gate_up, down = quantized(weights, 2 * inner, 384), quantized(weights, 384, inner)
        whole = ng.linear(ng.linear(x, gate_up, activation="silu", gated=True), down, residual=residual)
        torch.testing.assert_close(ParallelMLP(gate_up, down)(x, residual=residual), whole)
    gate_up, down = quantized(weights, 12, 256, 384), quantized(weights, 12, 384, 128)
    (shares, ids), experts = torch.rand(5, 12).topk(3), ParallelExperts(gate_up, down)
    torch.testing.assert_close(experts(x, ids, shares), ng.moe(x, gate_up, down, ids, shares))
    assert experts.down.nbytes == down.nbytes // size


def train(rank, size, chosen):
    """The last rank has no tokens. With few `chosen` experts, it gets none either."""
    torch.manual_seed(0)
    counts = [7 + 3 * each for each in range(size - 1)] + [0]
    own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    x, upstream = torch.randn(sum(counts), 32), torch.randn(sum(counts), 48)
    shares, ids = torch.rand(sum(counts), chosen).topk(2)
    ids[0, 1] = -1
    exchange, whole = ExpertExchange(12), ng.nn.GroupedLinear(12, 32, 48, precision="bf16")
    part = ng.nn.GroupedLinear(12 // size, 32, 48, precision="bf16")
    part.weight.data.copy_(whole.weight[exchange.experts])
    everyone, ours = [t.clone().requires_grad_() for t in (x, shares)], [t[own].requires_grad_() for t in (x, shares)]
    rows, routing = ng.permute(everyone[0], ids, 12)
    expected = ng.combine(whole(rows, routing.splits), routing, everyone[1])
    rows, journey = exchange.dispatch(ours[0], ids[own])
    y = exchange.combine(part(rows, journey.splits), journey, ours[1])
    torch.autograd.backward([y, expected], [upstream[own], upstream])
    torch.testing.assert_close(y, expected[own])
    torch.testing.assert_close([t.grad for t in ours], [t.grad[own] for t in everyone])
    torch.testing.assert_close(part.weight.grad, whole.weight.grad[exchange.experts])


def refusals(rank):
    weight = quantized("int8", 8, 384)
    for message, make in {
        "heads is 7; it must be a positive multiple": lambda: Helix(7),
        r"block is \[8, 16": lambda: Helix(HEADS, block=16 if rank else 8),
        "heads is 13": lambda: Helix(13 if rank == 1 else HEADS),
        r"shard is .*block=0": lambda: Helix(HEADS, block=0),
        "experts is 7": lambda: ExpertExchange(7),
        "shape is .*by rank": lambda: RowParallelLinear(weight[:4] if rank else weight),
        "must be an IntWeight": lambda: RowParallelLinear(weight if rank else weight.dequantize()),
    }.items():
        with pytest.raises(ValueError, match=message):
            make()


@torch.no_grad()
def infer(rank, size):
    refusals(rank)
    decode(None, torch.float32)
    decode(None, torch.bfloat16, window=6, sinks=torch.linspace(-1, 2, HEADS), softcap=3.0)
    decode(None, torch.float32, kv_heads=1, value_dim=16)
    if size == 4:  # each pair of ranks has other KV heads
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "cp"))
        decode(mesh["cp"], torch.float32, heads=6, kv_heads=1, window=9 + rank // 2)
        with pytest.raises(ValueError, match="2 dimensions"):
            Helix(HEADS, mesh)
    for weights in ("int4", "int8", "fp8"):
        layers(weights, rank, size)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    infer(dist.get_rank(), dist.get_world_size())
    for chosen in (12, 3):
        train(dist.get_rank(), dist.get_world_size(), chosen)
    dist.destroy_process_group()
