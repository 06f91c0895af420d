"""What makes it safe for a kernel to read a weight before the previous kernel has ended."""

import torch


def fence(device: torch.device) -> None:
    """Call after writing storage that kernels read early.

    An ordinary launch starts only once all earlier work in its stream is complete and visible, and no later launch
    can start before it. Any small kernel will do, and unlike a synchronisation it can be captured in a graph.
    """
    if device.type == "cuda":
        torch.ones(1, device=device)
