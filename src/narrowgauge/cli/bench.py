"""Time the kernels on this GPU, beside PyTorch and any peer that is installed."""

import argparse
import importlib.metadata
import json
import re
import statistics
from pathlib import Path
from typing import Any

import torch

LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no shape such as 4096x14336")
    return int(match[1]), int(match[2])


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no positive whole number")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes", nargs="+", type=_shape, default=LLAMA_8B, metavar="OUTxIN", help="default: Llama-3-8B's"
    )
    parser.add_argument("--rows", nargs="+", type=_count, default=[1, 16, 64, 256, 4096], help="default: %(default)s")
    parser.add_argument("--weights", nargs="+", choices=["int4", "int8"], default=["int4", "int8"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument(
        "--options", action="store_true", help="time zero points, groups and epilogues instead of peers"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results as JSON")


def _line(cells: list[Any]) -> str:
    return " ".join(f"{cell:>12.2f}" if isinstance(cell, float) else f"{cell:>12}" for cell in cells)


def run(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        raise ValueError("bench needs an NVIDIA GPU, and PyTorch sees none (`narrowgauge doctor` says more)")
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
    from ..bench import ceilings, linear, linear_peers

    torch.manual_seed(0)
    limits = ceilings.measure()
    versions = {
        name: importlib.import_module(name).__version__ for name in ("torch", "triton")
    } | linear_peers.versions()
    setup = {"card": torch.cuda.get_device_name(), **versions, "dtype": args.dtype, **limits._asdict()}
    print(
        ", ".join(
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in setup.items()
        )
    )

    suite = linear.cost_of_options if args.options else linear.against_peers
    records: list[dict[str, Any]] = []
    for weights in args.weights:
        for shape in args.shapes:
            dense = torch.randn(shape, dtype=getattr(torch, args.dtype), device="cuda") * shape[1] ** -0.5
            for record in suite(dense, int(weights[3:]), args.rows, limits):
                if not records:
                    print(_line(list(record)))
                print(_line(list(record.values())), flush=True)
                records.append(record)
            torch.cuda.empty_cache()

    if not args.options:
        for weights in args.weights:
            means = {
                rows: statistics.geometric_mean(
                    r["speedup"] for r in records if (r["weights"], r["rows"]) == (weights, rows)
                )
                for rows in args.rows
            }
            print(f"{weights} mean speedup by rows:", ", ".join(f"{rows}: {mean:.2f}x" for rows, mean in means.items()))
    if args.output:
        rounded = [
            {name: round(v, 3) if isinstance(v, float) else v for name, v in r.items()} for r in (setup, *records)
        ]
        args.output.write_text(json.dumps({"setup": rounded[0], "results": rounded[1:]}, indent=1) + "\n")
    return 0
