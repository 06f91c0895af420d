"""When an op must go through PyTorch's dispatcher, which eager calls skip because it costs more than a launch."""

import torch


def needs_dispatcher(x: torch.Tensor) -> bool:
    """Whether something records or intercepts ops, and would miss a direct launch."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )
