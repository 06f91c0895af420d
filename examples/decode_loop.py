"""An engine's decode loop: a paged 8-bit cache, and one CUDA graph that serves every step.

Requests join as rows come free, take pages as they grow, and give them back when they end. Only the contents of the
graph's tensors change. On a CPU the same step runs eagerly. Random numbers stand in for a model's projections.

    python examples/decode_loop.py
"""

from collections import deque
from dataclasses import dataclass, field

import torch

import narrowgauge as ng

HEADS, KV_HEADS, DIM = 8, 2, 128
ROWS, PAGE_SIZE, MAX_LEN = 4, 16, 128


@dataclass
class Request:
    qkv: torch.Tensor  # [tokens, HEADS + 2 * KV_HEADS, DIM]: the prompt, then each token to decode
    length: int  # how many of them are behind it; at first, the prompt's
    pages: list[int] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)


def split(qkv):
    return qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=-2)


class Engine:
    def __init__(self, device):
        self.device = torch.device(device)
        # int8, with a scale for each token and head. There are pages for every row, so that none has to wait.
        self.cache = ng.KVCache.allocate(
            ROWS, MAX_LEN, KV_HEADS, DIM, dtype=torch.int8, page_size=PAGE_SIZE, device=device
        )
        self.free_pages = list(range(len(self.cache.k)))
        self.rope = ng.Rope.from_theta(DIM, MAX_LEN, device=device)
        self.lengths = torch.zeros(ROWS, dtype=torch.int32, device=device)  # 0 marks an idle row
        self.qkv = torch.zeros(ROWS, HEADS + 2 * KV_HEADS, DIM, dtype=torch.bfloat16, device=device)
        self.out = torch.empty(ROWS, HEADS, DIM, dtype=torch.bfloat16, device=device)
        self.step = self.attend
        if self.device.type == "cuda":
            self.attend()  # compiles the kernel
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.attend()
            self.step = graph.replay

    def attend(self):
        """Rotate q and k, quantise and store k and v, and attend: one launch."""
        q, k, v = split(self.qkv)
        ng.attention(q, self.cache, self.lengths, append=(k, v), rope=self.rope, out=self.out)

    def reserve(self, row, request):
        while len(request.pages) * PAGE_SIZE < request.length:
            page = self.free_pages.pop()
            self.cache.page_table[row, len(request.pages)] = page
            request.pages.append(page)

    def prefill(self, row, request):
        self.reserve(row, request)
        _, k, v = split(request.qkv[: request.length])
        positions = torch.arange(request.length, device=self.device)
        slots = self.cache.slots(positions.new_tensor(row), positions)
        self.cache.append(k, v, slots, rope=self.rope.at(positions))

    def serve(self, requests):
        waiting, running = deque(requests), {}
        while waiting or running:
            for row in range(ROWS):
                if waiting and row not in running:
                    running[row] = waiting.popleft()
                    self.prefill(row, running[row])
            for row, request in running.items():
                self.qkv[row] = request.qkv[request.length]
                request.length += 1
                self.reserve(row, request)
            self.lengths.copy_(torch.tensor([running[row].length if row in running else 0 for row in range(ROWS)]))

            self.step()

            for row, request in list(running.items()):
                request.outputs.append(self.out[row].clone())
                if request.length == len(request.qkv):
                    self.free_pages += running.pop(row).pages


def main(device):
    sizes = [(20, 30), (3, 14), (60, 45), (16, 5), (31, 40), (1, 20), (90, 38)]  # prompt, and tokens to decode
    requests = [
        Request(torch.randn(prompt + new, HEADS + 2 * KV_HEADS, DIM, dtype=torch.bfloat16, device=device), prompt)
        for prompt, new in sizes
    ]
    Engine(device).serve(requests)
    print(f"Decoded {sum(len(request.outputs) for request in requests)} tokens for {len(requests)} requests")
    return requests


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
