"""Time the ops through the interfaces that users call. Needs a GPU, and writes results/interfaces.json."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton

import narrowgauge as ng
from narrowgauge.bench.timing import gpu_us, host_us

FIRST_CALL = """
import time, torch, narrowgauge as ng
w = ng.quantize_weight(torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda"))
x = torch.randn({rows}, 4096, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
ng.linear(x, w)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def weight(n, k):
    return ng.quantize_weight(randn(n, k) * k**-0.5)


def first_call_seconds(rows):
    """In a new process with an empty cache, so it includes importing Triton and building its C extensions."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_CALL.format(rows=rows)]
        return float(subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}))


def host_times(rows):
    w, x, bias = weight(4096, 4096), randn(rows, 4096), randn(4096)
    layer, out, dense = ng.nn.QuantizedLinear(w), torch.empty_like(x), randn(4096, 4096)
    calls = {
        "linear": lambda: ng.linear(x, w),
        "with_out": lambda: ng.linear(x, w, out=out),
        "with_epilogue": lambda: ng.linear(x, w, bias, activation="silu", residual=out),
        "module": lambda: layer(x),
        "torch_linear": lambda: torch.nn.functional.linear(x, dense),
    }
    return {name: host_us(call) for name, call in calls.items()}


def attention_host_times():
    cache = ng.KVCache.allocate(8, 1024, 8, 128, page_size=16, device="cuda")
    q, k, lengths = randn(8, 32, 128), randn(8, 8, 128), torch.full((8,), 1000, dtype=torch.int32, device="cuda")
    rope, slots, shared = ng.Rope.from_theta(128, 1024, device="cuda"), torch.arange(8, device="cuda"), lengths[:2] // 2
    outs, stats, dense = randn(8, 16, 512), randn(8, 16).float(), randn(8, 8, 1000, 128)
    calls = {
        "attention": lambda: ng.attention(q, cache, lengths),
        "fused_step": lambda: ng.attention(q, cache, lengths, append=(k, k), rope=rope),
        "shared_prefix": lambda: ng.attention(q, cache, lengths, shared_lengths=shared),
        "append": lambda: cache.append(k, k, slots),
        "merge": lambda: ng.merge_attention(outs, stats),
        "torch_sdpa": lambda: torch.nn.functional.scaled_dot_product_attention(
            q[:, :, None], dense, dense, enable_gqa=True
        ),
    }
    return {name: host_us(call) for name, call in calls.items()}


def decoder_layer_us(rows):
    """The four products of a Llama-3-8B layer, each reading the one before, and with a PyTorch kernel between."""
    layers = [
        [weight(*shape) for shape in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))] for _ in range(3)
    ]
    x = randn(rows, 4096)

    def run(weights, between):
        qkv, out, gate_up, down = weights
        hidden = ng.linear(between(ng.linear(between(x), qkv)[:, :4096]), out, residual=x)
        return ng.linear(
            between(ng.linear(between(hidden), gate_up, activation="silu", gated=True)), down, residual=hidden
        )

    sides = [[partial(run, weights, between) for weights in layers] for between in (lambda t: t, torch.neg)]
    return dict(zip(("chained", "interleaved"), gpu_us(sides), strict=True))


def gradient_us(rows, n, k):
    w, upstream = weight(n, k), randn(rows, n)
    dense = w.dequantize(torch.bfloat16)
    ours = partial(ng.gemm.dispatch.input_gradient, upstream, w)
    return dict(zip(("ours", "cublas_dense"), gpu_us([[ours], [lambda: upstream @ dense]]), strict=True))


def main():
    results = {
        "setup": {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__},
        "host_us": {rows: host_times(rows) for rows in (1, 16, 256)},
        "attention_host_us": attention_host_times(),
        "decoder_layer_us": {rows: decoder_layer_us(rows) for rows in (1, 16)},
        "input_gradient_us": {
            f"{m}x{n}x{k}": gradient_us(m, n, k) for m, n, k in ((512, 4096, 4096), (4096, 4096, 14336))
        },
        "first_call_seconds": {rows: first_call_seconds(rows) for rows in (1, 4096)},
    }
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 2))
    print(rounded)
    (Path(__file__).parent / "results" / "interfaces.json").write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
