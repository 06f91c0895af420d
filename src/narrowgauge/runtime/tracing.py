"""When an op must go through PyTorch's dispatcher, which eager calls skip because it costs more than a launch."""

import torch
from torch.autograd import forward_ad

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})


def needs_dispatcher(*operands: torch.Tensor | None) -> bool:
    """Whether something records or intercepts ops, and would miss a direct launch."""
    if torch.compiler.is_compiling():
        return True
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in operands
    ):
        raise NotImplementedError("narrowgauge has no forward-mode derivatives; use reverse mode")
    return (
        not PLAIN.issuperset(map(type, operands))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
