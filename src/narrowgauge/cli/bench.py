"""Time the kernels on this GPU, beside PyTorch and any peer that is installed."""

import argparse
import importlib
import json
import re
import statistics
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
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
        "op", nargs="?", choices=["linear", "attention", "fp8", "moe"], default="linear", help="default: linear"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    named = parser.add_argument_group("for attention, fp8 and moe")
    named.add_argument("--cases", nargs="+", metavar="PATTERN", default=["*"], help="such as '64x*' or 'matmul-16-*'")
    linear = parser.add_argument_group("for linear")
    linear.add_argument(
        "--shapes", nargs="+", type=_shape, default=LLAMA_8B, metavar="OUTxIN", help="default: Llama-3-8B's"
    )
    linear.add_argument("--rows", nargs="+", type=_count, default=[1, 16, 64, 256, 4096], help="default: %(default)s")
    linear.add_argument("--weights", nargs="+", choices=["int4", "int8"], default=["int4", "int8"])
    linear.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    linear.add_argument(
        "--options", action="store_true", help="time zero points, groups and epilogues instead of peers"
    )


def _line(cells: list[Any]) -> str:
    return " ".join(
        f"{cell:>12.2f}" if isinstance(cell, float) else f"{'-' if cell is None else cell!s:>12}" for cell in cells
    )


def _linear(args: argparse.Namespace, limits: Any) -> Iterator[Record]:
    from ..bench import linear

    suite = linear.cost_of_options if args.options else linear.against_peers
    for weights in args.weights:
        for shape in args.shapes:
            dense = torch.randn(shape, dtype=getattr(torch, args.dtype), device="cuda") * shape[1] ** -0.5
            yield from suite(dense, int(weights[3:]), args.rows, limits)
            torch.cuda.empty_cache()


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    matches = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    if not matches:
        raise ValueError(f"--cases matches nothing; the cases are {', '.join(dict.fromkeys(names))}")
    return matches


def _fp8(args: argparse.Namespace, limits: Any) -> Iterator[Record]:
    from ..bench import fp8, fp8_cases

    cases = fp8_cases.standard_cases()
    wanted = _matching([*(case.name for case in cases), *fp8.QUANTIZED], args.cases)
    yield from fp8.against_peers([case for case in cases if case.name in wanted], limits)
    yield from fp8.quantizing([name for name in fp8.QUANTIZED if name in wanted], limits)


def _moe(args: argparse.Namespace, limits: Any) -> Iterator[Record]:
    from ..bench import moe, moe_training

    suites = {**moe_training.suites(), **moe.suites()}
    for name in _matching(list(suites), args.cases):
        yield {"case": name} | suites[name](limits)
        torch.cuda.empty_cache()


def _attention(args: argparse.Namespace, limits: Any) -> Iterator[Record]:
    from ..bench import attention, attention_cases

    cases, merges = attention_cases.standard_cases(), {f"merge-{count}": count for count in (1, 32, 1024)}
    wanted = _matching([*(case.name for case in cases), *merges], args.cases)
    yield from attention.against_peers([case for case in cases if case.name in wanted], limits)
    yield from attention.merging([count for name, count in merges.items() if name in wanted], limits)


def _print_means(args: argparse.Namespace, records: list[Record]) -> None:
    for weights in args.weights:
        means = {
            rows: statistics.geometric_mean(
                r["speedup"] for r in records if (r["weights"], r["rows"]) == (weights, rows)
            )
            for rows in args.rows
        }
        print(f"{weights} mean speedup by rows:", ", ".join(f"{rows}: {mean:.2f}x" for rows, mean in means.items()))


def run(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        raise ValueError("bench needs an NVIDIA GPU, and PyTorch sees none (`narrowgauge doctor` says more)")
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
    from ..bench import attention_peers, ceilings, fp8_peers, linear_peers

    torch.manual_seed(0)
    limits, is_linear = ceilings.measure(), args.op == "linear"
    versions = {name: importlib.import_module(name).__version__ for name in ("torch", "triton")}
    suite, peer_versions = {
        "linear": (_linear, linear_peers.versions),
        "attention": (_attention, attention_peers.versions),
        "fp8": (_fp8, fp8_peers.versions),
        "moe": (_moe, lambda: fp8_peers.versions() | linear_peers.versions()),
    }[args.op]
    versions |= peer_versions() | ({"dtype": args.dtype} if is_linear else {})
    setup = {"card": torch.cuda.get_device_name(), **versions, **limits._asdict()}
    print(
        ", ".join(
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in setup.items()
        )
    )

    records: list[Record] = []
    for record in suite(args, limits):
        shown = {name: value for name, value in record.items() if not isinstance(value, dict)}
        if not records:
            print(_line(list(shown)))
        print(_line(list(shown.values())), flush=True)
        records.append(record)
        if args.output:  # after each record, so that an interrupted run loses nothing
            rounded = [
                {name: round(v, 3) if isinstance(v, float) else v for name, v in r.items()} for r in (setup, *records)
            ]
            args.output.write_text(json.dumps({"setup": rounded[0], "results": rounded[1:]}, indent=1) + "\n")
    if is_linear and not args.options:
        _print_means(args, records)
    return 0
