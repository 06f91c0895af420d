"""Times `model.generate` on random weights of real models' shapes, beside compiled PyTorch.

Each setup runs in a process of its own. Name some, or none for all. Rates leave out the prompt.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

import narrowgauge as ng
from narrowgauge.models.experts import QuantizedExperts

PROMPT, NEW = 512, 128
SHAPES = {
    "llama-8b": ("llama", {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}),
    "qwen3-30b-a3b": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}),
    "qwen2-7b": ("qwen2", {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
                           "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}),
    "gemma3-4b": ("gemma3_text", {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
                                  "sliding_window": 1024}),
    "smollm2-135m": ("llama", {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
                               "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}),
}  # fmt: skip
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
STOPS = {"eos_token_id": [1, 2, 3], "min_new_tokens": NEW + 1, "pad_token_id": 0}


class Discard:
    def put(self, tokens):
        tokens.tolist()

    def end(self):
        pass


CASES = {
    "batch 1": {},
    "batch 16": {"batch": 16},
    "batch 5": {"batch": 5},
    "batch 64": {"batch": 64},
    "4 beams": {"num_beams": 4},
    "sampled": SAMPLED,
    "sampled, batch 16": {"batch": 16, **SAMPLED},
    "stops and a streamer": {"streamer": Discard(), **STOPS},
    "padded, batch 16": {"batch": 16, "padded": True},
    "second turn": {"turn": True},
    "a rarer option": {"no_repeat_ngram_size": 3},
    "8000 in": {"prompt": 8000},
}
SETUPS = {
    "llama-8b int4": list(CASES),
    "llama-8b int8": ["batch 1", "batch 16"],
    "llama-8b fp8": ["batch 1", "batch 16"],
    "llama-8b tinygemm": ["batch 1"],
    "llama-8b bf16": ["batch 1", "batch 16"],
    "qwen3-30b-a3b int4": ["batch 1", "batch 16"],
    "qwen2-7b int4": ["batch 1", "batch 5"],
    "gemma3-4b int4": ["batch 1", "batch 5"],
    "smollm2-135m int4": ["batch 1", "sampled", "4 beams"],
}


class TinyGemm(torch.nn.Module):
    """Random int4 weights of a layer's size, on the kernel of gpt-fast and torchao."""

    def __init__(self, layer):
        super().__init__()
        height, width = layer.weight.shape
        codes = torch.randint(256, (height, width // 2), dtype=torch.uint8)
        self.register_buffer("codes", torch._convert_weight_to_int4pack(codes, 8))
        self.register_buffer("scales", torch.tensor([0.004, 0], dtype=torch.bfloat16).repeat(width // 128, height, 1))

    def forward(self, x):
        return torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, 128, self.scales).unflatten(0, x.shape[:-1])


def random_stack(shape):
    scales = torch.full((*shape[:2], shape[2] // 128), 0.004, dtype=torch.bfloat16)
    return ng.IntWeight.from_codes(torch.randint(1, 16, shape, dtype=torch.uint8), scales)


def build(setup):
    shape, weights = setup.split()
    config = transformers.AutoConfig.for_model(SHAPES[shape][0], eos_token_id=None, **SHAPES[shape][1])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.device("cuda"):
        for name, module in list(model.model.layers.named_modules()):
            if name.endswith("experts"):  # dense ones would fill the card
                stacks = map(random_stack, (module.gate_up_proj.shape, module.down_proj.shape))
                model.model.layers.set_submodule(name, QuantizedExperts(*stacks))
            elif weights == "tinygemm" and isinstance(module, torch.nn.Linear):
                model.model.layers.set_submodule(name, TinyGemm(module))
        model._apply(lambda tensor: torch.empty_like(tensor, device="cuda") if tensor.is_meta else tensor)
        model.init_weights()
    if weights in ("bf16", "tinygemm"):
        model.generation_config.cache_implementation = "static"  # which transformers compiles
        return model
    return ng.quantize_model(model, weights=weights)


def seconds(model, tokens, batch=1, prompt=PROMPT, padded=False, turn=False, **options):
    ids = torch.randint(4, 32000, (batch, prompt), device="cuda")
    mask = (torch.arange(prompt) >= torch.arange(batch)[:, None] * (prompt // 2 // batch) * padded).long().cuda()
    if turn:
        first = model.generate(ids[:, :-64], max_new_tokens=32, return_dict_in_generate=True)
        ids[:, :-32], options["past_key_values"] = first.sequences, first.past_key_values
    options |= {"min_new_tokens": tokens} if "min_new_tokens" in options else {}
    torch.cuda.synchronize()
    start = time.perf_counter()
    sequences = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)
    torch.cuda.synchronize()
    assert sequences.shape[1] == prompt + tokens
    return time.perf_counter() - start


def measure(model, case):
    run = partial(seconds, model, **CASES[case])
    run(NEW + 1)
    whole, first = (statistics.median(run(tokens) for _ in range(5)) for tokens in (NEW + 1, 1))
    return {
        "tokens_per_s": round(CASES[case].get("batch", 1) * NEW / (whole - first)),
        "first_ms": round(first * 1e3, 1),
    }


def first_calls(model):
    """Seconds to the first token and for a whole answer after it, and the most memory that those took."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    figures = {"first_token_s": seconds(model, 1), "then_an_answer_s": seconds(model, NEW + 1)}
    figures |= {
        "allocated_gb": torch.cuda.max_memory_allocated() / 1e9,
        "reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
    }
    return {name: round(value, 2) for name, value in figures.items()}


def run_setup(setup, cases, kernel_cache):
    os.environ["TRITON_CACHE_DIR"] = kernel_cache
    model = build(setup)
    return {"first calls": first_calls(model)} | {case: measure(model, case) for case in cases}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=", ".join(map(repr, SETUPS)))
    parser.add_argument("--output", type=Path)
    args, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as kernel_cache:
        runs = [(setup, setup, SETUPS[setup]) for setup in args.setups or SETUPS]
        for name, setup, cases in [(f"{runs[0][0]}, empty kernel cache", runs[0][1], []), *runs]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[name] = pool.submit(run_setup, setup, cases, kernel_cache).result()
            print(name, *(f"  {case}: {figures}" for case, figures in results[name].items()), sep="\n", flush=True)
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
