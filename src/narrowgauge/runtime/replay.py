"""`Replay`: a function of fixed tensors that becomes a CUDA graph."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

CAPTURING = threading.Lock()  # captures share a stream, and set the generator aside for a moment


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


def _begin(graph: torch.cuda.CUDAGraph, generator: torch.Generator) -> None:
    """A capture locks the generator's state against other threads, so it is shown a copy. It draws nothing itself."""
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        graph.capture_begin(capture_error_mode="thread_local")
    finally:
        generator.graphsafe_set_state(state)


class Replay:
    """The first call runs the function, which compiles what it needs, and captures it. Later ones reuse one result."""

    def __init__(self) -> None:
        self.graph: torch.cuda.CUDAGraph | None = None
        self._result: Any = None

    def __call__(self, function: Callable[[], Any], device: torch.device) -> Any:
        if device.type != "cuda":
            return function()
        if self.graph is not None:
            self.graph.replay()
            return self._result
        result, graph = function(), torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        # Outside inference mode, or the generator's state could not be written in any other.
        with CAPTURING, torch.cuda.stream(_side_stream(device)), torch.inference_mode(False), torch.no_grad():
            torch.cuda.current_blas_handle()  # or its workspace would pin the graph's memory for good
            _begin(graph, torch.cuda.default_generators[device.index])
            try:
                self._result = function()
            finally:
                graph.capture_end()
        self.graph = graph
        return result
