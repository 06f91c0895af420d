"""Answer a prompt with a quantised model, and report its speed and memory."""

import argparse
import math
import sys
import time
from typing import Any

import torch

from ..models.load import import_transformers, load, load_config
from ..nn import QuantizedLinear
from ..nn.config import PRESETS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    # Before Python 3.13, nargs="?" would not accept the prompt after an option.
    add("prompt", metavar="[prompt]", default="-", help="read from standard input if absent or -").required = False
    add("--weights", choices=(*PRESETS, "none"), default="int8", help="default: %(default)s")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--device", help="such as cpu or cuda:1; default: the GPU if there is one")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="of activations; default: a fast one")


def run(args: argparse.Namespace) -> int:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens is {args.max_new_tokens}; it must be at least 1")
    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature is {args.temperature}; it must be 0 or more, and finite")
    prompt = sys.stdin.read() if args.prompt == "-" and not sys.stdin.isatty() else args.prompt
    if prompt.strip() in ("", "-"):
        raise ValueError("the prompt is empty; give it after the model's name or on standard input")

    transformers = import_transformers()
    from safetensors import SafetensorError

    transformers.logging.set_verbosity_error()  # what matters in its warnings is raised as an error below
    # The prompt is checked before the weights are downloaded.
    context = getattr(load_config(args.model).get_text_config(), "max_position_embeddings", None) or sys.maxsize
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    tokens = encode(tokenizer, prompt)
    if not 0 < tokens.shape[1] < context:
        raise ValueError(f"the prompt has {tokens.shape[1]} tokens; this model takes from 1 to {context - 1}")
    weights = None if args.weights == "none" else args.weights
    try:
        model = load(args.model, weights=weights, dtype=args.dtype and getattr(torch, args.dtype), device=args.device)
    except SafetensorError as error:
        raise ValueError(f"the weights of {args.model} are damaged: {error}") from error

    if args.seed is not None:
        torch.manual_seed(args.seed)
    clock = TokenClock(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    answer(model, tokens, clock, min(args.max_new_tokens, context - tokens.shape[1]), args.temperature)
    before, after = weight_bytes(model)
    print(f"\n{clock.summary()} on {model.device}", file=sys.stderr)
    print(f"weights: {before / 1e6:,.1f} MB before, {after / 1e6:,.1f} MB after", file=sys.stderr)
    return 0


def encode(tokenizer: Any, prompt: str) -> torch.Tensor:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt").input_ids
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids


@torch.inference_mode()
def answer(model: Any, tokens: torch.Tensor, streamer: Any, max_new_tokens: int, temperature: float = 0.0) -> None:
    tokens = tokens.to(model.device)
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_new_tokens,
        num_beams=1,  # a checkpoint may ask for beams, which cannot be streamed
        do_sample=temperature > 0,
        temperature=temperature or None,
        streamer=streamer,
    )


class TokenClock:
    """A transformers streamer that times each token on its way to another."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.streamer.put(tokens)

    def end(self) -> None:
        self.streamer.end()

    def first_token_seconds(self) -> float:
        return self.times[1] - self.times[0]

    def tokens_per_second(self) -> float:
        """From the second token on, because the first two wait for the prompt and for kernels to compile."""
        return (len(self.times) - 3) / (self.times[-1] - self.times[2])

    def summary(self) -> str:
        count = len(self.times) - 1
        rate = f", then {self.tokens_per_second():.1f} tokens/s" if count > 2 else ""
        return f"{count} token{'s' * (count > 1)}: the first in {self.first_token_seconds():.2f} s{rate}"


def weight_bytes(model: Any) -> tuple[int, int]:
    """What the model's weights would take unquantised, in its present dtype, and what they take now."""
    dense = sum(parameter.nbytes for parameter in model.parameters())
    quantized = {layer.weight for layer in model.modules() if isinstance(layer, QuantizedLinear)}
    before = sum(weight.shape.numel() * weight.dtype.itemsize for weight in quantized)
    return dense + before, dense + sum(weight.nbytes for weight in quantized)
