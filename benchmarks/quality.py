"""KL divergence from the unquantised model, for our quantiser and for round-to-nearest at the same size.

Every model runs in fp32 on dequantised weights, so the figures measure the quantiser alone.
"""

import argparse
import json
import platform
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

import narrowgauge as ng

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
WINDOWS, WINDOW_TOKENS = 4, 1024


def text_windows(name, text):
    """Evenly spaced runs of the text."""
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    return [part[:, :WINDOW_TOKENS] for part in tokens.chunk(WINDOWS, 1)]


def round_to_nearest(weight, like, divisor):
    """The scale is amax / divisor, with the groups and the scale dtype of `like`."""
    groups = weight.float().unflatten(1, (-1, like.group_size or weight.shape[1]))
    scales = (groups.abs().amax(-1, keepdim=True) / divisor).to(like.dtype).float()
    middle = 2 ** (like.bits - 1)
    return ((groups / scales).round().clamp(-middle, middle - 1) * scales).flatten(1)


@torch.no_grad()
def measure(name, text, widths, device):
    model = ng.load(name, dtype=torch.float32, device=device)
    windows = [window.to(device) for window in text_windows(name, text)]
    tokens = sum(window.numel() for window in windows)
    original = {key: value.clone() for key, value in model.state_dict().items()}
    truth = [model(window).logits.log_softmax(-1) for window in windows]

    def divergence(values):
        for key, value in values:
            model.get_parameter(key).copy_(value)
        sums = [
            F.kl_div(model(window).logits.log_softmax(-1), expected, log_target=True, reduction="sum").item()
            for window, expected in zip(windows, truth, strict=True)
        ]
        return sum(sums) / tokens

    for bits in widths:
        quantized = ng.load(name, device=device)
        start = time.perf_counter()
        ng.quantize_model(quantized, weights=f"int{bits}")
        seconds = time.perf_counter() - start
        ours = {
            f"{key}.weight": layer.weight
            for key, layer in quantized.named_modules()
            if isinstance(layer, ng.nn.QuantizedLinear)
        }
        kl = {"narrowgauge": divergence((key, weight.dequantize()) for key, weight in ours.items())}
        for divisor in (2 ** (bits - 1) - less for less in (0, 0.5, 1)):
            kl[f"amax/{divisor}"] = divergence(
                (key, round_to_nearest(original[key], ours[key], divisor)) for key in ours
            )
        yield {
            "model": name,
            "weights": f"int{bits}",
            "tokens": tokens,
            "quantize_seconds": round(seconds, 1),
            "mean_kl": kl,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bits", type=int, nargs="+", choices=(8, 4), default=(8, 4))
    parser.add_argument("--text", type=Path, help="a file to use in place of Python's own documentation")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "quality.json")
    args = parser.parse_args()
    text = args.text.read_text() if args.text else "\n".join(topics[key] for key in sorted(topics))
    rows = []
    for name in MODELS:
        for row in measure(name, text, args.bits, args.device):
            print(row, flush=True)
            rows.append(row)
    # The default text changes with Python's version.
    versions = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    results = {
        "device": args.device,
        "threads": torch.get_num_threads(),
        "versions": versions,
        "text": args.text.name if args.text else "pydoc_data.topics",
        "rows": rows,
    }
    args.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
