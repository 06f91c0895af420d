"""Train a small mixture-of-experts language model twice from one seed, with its experts in FP8 and in bf16.

The text is Python's own language reference, byte by byte. The defaults are for a GPU.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import narrowgauge as ng

EXPERTS, TOP_K, HEAD_SIZE, BALANCING = 8, 2, 64, 0.01


class Experts(nn.Module):
    def __init__(self, width: int, precision: str) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.gate_up = ng.nn.GroupedLinear(EXPERTS, width, 2 * width, precision=precision)
        self.down = ng.nn.GroupedLinear(EXPERTS, width, width, precision=precision)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The result, and a loss that is least when the experts are equally busy."""
        odds = self.router(x).float().softmax(-1)
        weights, ids = odds.topk(TOP_K)
        rows, routing = ng.permute(x.bfloat16(), ids, EXPERTS)
        gate, up = self.gate_up(rows, routing.splits).chunk(2, -1)
        y = self.down(F.silu(gate) * up, routing.splits)
        imbalance = EXPERTS * (odds.mean((0, 1)) * routing.splits / ids.numel()).sum()
        return ng.combine(y, routing, weights), imbalance


class Block(nn.Module):
    def __init__(self, width: int, precision: str) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.experts = Experts(width, precision)

    def forward(self, x: torch.Tensor, position_bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, position_bias).transpose(1, 2).flatten(2))
        y, imbalance = self.experts(self.norms[1](x))
        return x + y, imbalance


class Model(nn.Module):
    def __init__(self, width: int, layers: int, context: int, precision: str) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))
        self.blocks = nn.ModuleList(Block(width, precision) for _ in range(layers))
        # Each head attends less to distant bytes, at a rate of its own, and not at all to later ones.
        distance = torch.arange(context)[:, None] - torch.arange(context)
        rates = torch.logspace(0, -7, width // HEAD_SIZE, base=2)[None, :, None, None]
        self.position_bias = nn.Buffer((-rates * distance).masked_fill(distance < 0, -torch.inf))

    def forward(self, windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss in predicting each byte from those before, and the experts' imbalance."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x, imbalances = self.embed(windows[:, :-1]), []
            for block in self.blocks:
                x, imbalance = block(x, self.position_bias)
                imbalances.append(imbalance)
            return F.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten()), torch.stack(imbalances).mean()


def train(precision: str, args: argparse.Namespace) -> list[float]:
    """Each step's loss."""
    torch.manual_seed(args.seed)
    text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()), device=args.device)
    windows = text.unfold(0, args.context + 1, 1)
    batches = torch.randint(len(windows), (args.steps, args.batch)).to(args.device)
    model = Model(args.width, args.layers, args.context, precision).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / args.steps, (1 + math.cos(math.pi * step / args.steps)) / 2)
    )
    losses = []
    for batch in batches:
        loss, imbalance = model(windows[batch])
        (loss + BALANCING * imbalance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return [round(loss, 4) for loss in torch.stack(losses).tolist()]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 300, "width": 512, "layers": 4, "batch": 32, "context": 128, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write each step's losses as JSON")
    args = parser.parse_args(arguments)
    curves, last = {}, max(args.steps // 10, 1)
    for precision in ("fp8", "bf16"):
        curves[precision] = losses = train(precision, args)
        print(f"{precision}: the loss fell from {losses[0]:.3f} to {statistics.mean(losses[-last:]):.4f}", flush=True)
    if args.output:
        args.output.write_text(json.dumps(curves) + "\n")


if __name__ == "__main__":
    main()
