"""`Sampler`: the next token of each row, with all that it depends on kept on the device."""

import math
from typing import Any, NamedTuple

import torch

SEEN, STOP = 1, 2
SLOTS = 4  # steps whose tokens are kept for the host, which may be that far behind


class Sampling(NamedTuple):
    """In the order in which they apply."""

    penalty: float = 1.0  # of tokens that the row has seen
    ignored: int | torch.Tensor = 0  # how many of each prompt's first tokens do not count as seen
    fewest: int = 0  # new tokens before a stop token may come
    draws: bool = False  # whether to sample, and not take the best
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    @property
    def kind(self) -> tuple[bool, ...]:
        """What decides the launches."""
        return self.draws, self.top_k is not None, self.top_p is not None


class Sampler:
    """`tokens` has the latest choices, and `reports[step % SLOTS]` shows them to the host once the step has ended."""

    def __init__(self, rows: int, vocabulary: int, tokens: torch.Tensor) -> None:
        self.tokens, self.sampling, self._plans = tokens, Sampling(), dict[Any, Any]()
        self.marks = tokens.new_zeros(rows, vocabulary, dtype=torch.uint8)
        self.noise = tokens.new_ones(rows, vocabulary, dtype=torch.float32)
        self.counts, self.pads = tokens.new_zeros(2, rows, dtype=torch.int32)  # a pad is -1 until its row stops
        self.options = tokens.new_zeros(6, dtype=torch.float32)
        self.reports = torch.zeros(SLOTS, rows, dtype=torch.int32, device="cpu", pin_memory=tokens.is_cuda)

    def begin(self, sampling: Sampling, prompts: torch.Tensor, stops: list[int], pad: int) -> None:
        """The stop tokens and the `pad` that follows one are within the vocabulary."""
        self.sampling, self._batch, self._pad = sampling, len(prompts), pad
        penalty, ignored, fewest, _, temperature, top_k, top_p = sampling
        self.options.copy_(torch.tensor([penalty, temperature, top_k or 0, top_p or 0, fewest, pad], device="cpu"))
        self.marks.zero_()
        if stops:
            self.marks[:, stops] = STOP
        if penalty != 1:
            columns = torch.arange(prompts.shape[1], device=prompts.device)
            counted = columns >= torch.as_tensor(ignored, device=prompts.device).view(-1, 1)
            rows, columns = counted.expand_as(prompts).nonzero(as_tuple=True)
            self.marks[rows, prompts[rows, columns].long()] |= SEEN
        self.counts.zero_()
        self.pads.fill_(-1)

    def continuing(self, other: "Sampler") -> "Sampler":
        """Take over from one with as many rows."""
        self.sampling, self._batch, self._pad = other.sampling, other._batch, other._pad
        for name in ("tokens", "marks", "counts", "pads", "options"):
            getattr(self, name).copy_(getattr(other, name))
        return self

    def draw(self) -> None:
        """Before each call. It is the noise that `torch.multinomial` would draw, so a seed gives the same tokens."""
        if self.sampling.draws:
            self.noise[: self._batch].exponential_()

    def __call__(self, logits: torch.Tensor) -> None:
        """For the first rows, from their dense logits."""
        if not logits.is_cuda:
            return self._plainly(logits)
        key = self.sampling.kind, len(logits), logits.dtype
        if key not in self._plans:
            from .sampler_launches import Choose  # Triton is slow to import, and only Linux has it

            self._plans[key] = Choose(self, logits)
        self._plans[key](self, logits)

    def _plainly(self, logits: torch.Tensor) -> None:
        penalty, _, fewest, draws, temperature, top_k, top_p = self.sampling
        rows, step, scores = len(logits), int(self.counts[0]), logits.float()
        marks, pads = self.marks[:rows], self.pads[:rows]
        if penalty != 1:
            scores = torch.where(marks & SEEN != 0, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if step < fewest:
            scores = scores.masked_fill(marks & STOP != 0, -math.inf)
        if draws:
            scores = scores / temperature
            if top_k is not None:
                scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -math.inf)
            if top_p is not None:
                falling = scores.sort(descending=True).values
                last = (falling.softmax(1).cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
                scores = scores.masked_fill(scores < falling.gather(1, last), -math.inf)
            scores = scores - self.noise[:rows].log()
        best, tokens = scores.max(1)
        tokens = torch.where(pads >= 0, pads, tokens)
        self.tokens[:rows] = tokens
        self.reports[step % SLOTS, :rows] = torch.where((pads >= 0) | best.isfinite(), tokens, -1)
        self.counts += 1
        found = marks.gather(1, tokens[:, None])
        marks.scatter_(1, tokens[:, None], found | SEEN)
        pads.masked_fill_(found[:, 0] & STOP != 0, self._pad)
