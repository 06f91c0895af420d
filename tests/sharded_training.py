"""A rank that trains `GroupedLinear` under FSDP2, in a module that a new process can import."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from linear_oracle import randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import narrowgauge as ng

SPLITS = [[30, 0, 150, 0], [0, 0, 7, 173]]


def make(device):
    torch.manual_seed(0)
    return torch.nn.ModuleList([ng.nn.GroupedLinear(4, 272, 272, True, device=device) for _ in range(2)])


def loss(layers, rank, device):
    x = randn(180, 272, device=device, dtype=torch.float32, seed=rank)
    return layers[1](layers[0](x, SPLITS[rank]), SPLITS[rank]).square().mean()


def train(rank, ranks, device, store):
    dist.init_process_group("gloo" if device == "cpu" else "nccl", f"file://{store}", rank=rank, world_size=ranks)
    try:
        whole, sharded, mesh = make(device), make(device), init_device_mesh(device, (ranks,))
        for layer in sharded:
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        for context in (nullcontext, sharded[1].frozen_weights, nullcontext):
            with context():
                loss(sharded, rank, device).backward()
            for other in range(ranks):
                (loss(whole, other, device) / ranks).backward()
            for part, full in zip(sharded.parameters(), whole.parameters(), strict=True):
                assert torch.equal(part.grad.full_tensor(), full.grad) and full.grad.any()
            for model in (whole, sharded):
                torch.optim.SGD(model.parameters(), 1).step()
                model.zero_grad()
    finally:
        dist.destroy_process_group()
