"""Speed on the CPU: `narrowgauge generate` against plain transformers on the unquantised model.

The contenders take turns, so that a busy moment on the machine falls on all of them, and the medians are reported.
"""

import argparse
import json
import statistics
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

import narrowgauge as ng
from narrowgauge.cli.generate import TokenClock, answer, encode

PROMPT = "Why is the sky blue?"
NEW_TOKENS, LONG_PROMPT_TOKENS, ROUNDS = 48, 512, 5
SILENT = SimpleNamespace(put=lambda tokens: None, end=lambda: None)


def plain_generate(model, tokens, streamer, max_new_tokens):
    mask = torch.ones_like(tokens)
    model.generate(tokens, attention_mask=mask, max_new_tokens=max_new_tokens, do_sample=False, streamer=streamer)


def time_round(model, generate, prompt):
    short, long = TokenClock(SILENT), TokenClock(SILENT)
    generate(model, prompt, short, NEW_TOKENS)
    generate(model, prompt.repeat(1, LONG_PROMPT_TOKENS)[:, :LONG_PROMPT_TOKENS], long, 1)
    return {
        "tokens_per_second": short.tokens_per_second(),
        "short_prompt_seconds": short.first_token_seconds(),
        "long_prompt_seconds": long.first_token_seconds(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "cpu_decode.json")
    args = parser.parse_args()
    prompt = encode(transformers.AutoTokenizer.from_pretrained(args.model), PROMPT)
    unquantized = transformers.AutoModelForCausalLM.from_pretrained
    contenders = {
        "transformers default": (unquantized(args.model), plain_generate),
        "transformers fp32": (unquantized(args.model, dtype=torch.float32), plain_generate),
        "narrowgauge int8": (ng.load(args.model, weights="int8", device="cpu"), answer),
        "narrowgauge int4": (ng.load(args.model, weights="int4", device="cpu"), answer),
        "narrowgauge fp8": (ng.load(args.model, weights="fp8", device="cpu"), answer),
    }
    rounds = [{name: time_round(*contender, prompt) for name, contender in contenders.items()} for _ in range(ROUNDS)]
    rows = []
    for name, (model, _) in contenders.items():
        medians = {key: round(statistics.median(r[name][key] for r in rounds), 3) for key in rounds[0][name]}
        rates = [round(r[name]["tokens_per_second"], 1) for r in rounds]
        rows.append({"name": name, "dtype": str(model.dtype), **medians, "tokens_per_second_by_round": rates})
        print(rows[-1])
    results = {
        "model": args.model,
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "tokens": {"short_prompt": prompt.shape[1], "long_prompt": LONG_PROMPT_TOKENS, "new": NEW_TOKENS},
        "rows": rows,
    }
    args.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
