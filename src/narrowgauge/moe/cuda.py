"""`moe` on an NVIDIA GPU: sort, a gathering gated product, a second product, and the weighted sum."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..formats.fp8_tensor import FP8Tensor
from ..formats.routed import Routed
from ..gemm.checks import Weight
from ..gemm.cuda import stored_columns
from ..gemm.epilogue import Epilogue
from ..gemm.experts import ExpertProduct, most_listed
from ..gemm.fp8.cuda import Product
from ..gemm.fp8.linear import plan_inputs
from ..runtime import card as cards
from .launches import Combine, Sort

MOST_16BIT_ROWS = 32  # of an expert, on average, that inputs="auto" leaves unquantised
Step = Callable[[torch.Tensor, Any, torch.Tensor], torch.Tensor]  # from x, a weight and the routing


def _step(
    dtype: torch.dtype, weight: Weight, routed: Routed, epilogue: Epilogue, quantized: bool
) -> tuple[Step, int | None]:
    """For an x that is dense and starts on 16 bytes. With it come the tokens of the tiles that it lists."""
    _, height, width = weight.shape
    if not isinstance(weight, FP8Tensor):
        product = ExpertProduct(dtype, weight, routed, epilogue.activation, epilogue.gated)
        if weight.columns is None and width % 8 == 0:
            return product, product.listed
        return lambda x, weight, routing: product(stored_columns(x, weight), weight, routing), product.listed
    padding = -width % 16  # a gather copies whole vectors
    like = torch.empty(routed.rows_of_x, width + padding, dtype=dtype, device="meta")
    quantize, a = plan_inputs(like, weight.device) if quantized else (lambda x: (x, None), like)
    multiply = Product(a[:, :width], weight, (routed.slots, height >> epilogue.gated), dtype, epilogue, routed=routed)

    def step(x: torch.Tensor, weight: FP8Tensor, routing: torch.Tensor) -> torch.Tensor:
        data, scales = quantize(F.pad(x, (0, padding)) if padding else x)
        return multiply(data, scales, weight.data, weight.scales, routing, None, None, None)

    return step, None


class Layer(cards.OnDevice):
    """For matrices. A `residual` is added to the result."""

    def __init__(
        self, x: torch.Tensor, gate_up: Weight, down: Weight, ids: torch.Tensor, weights: torch.Tensor,
        activation: str | None, inputs: str, residual: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        self._device, (tokens, top_k), experts = x.device.index, ids.shape, down.shape[0]
        slots, self._copies = tokens * top_k, not x.is_contiguous() or x.data_ptr() % 16 != 0
        many = slots > MOST_16BIT_ROWS * experts and cards.card(self._device).hopper
        quantized = inputs == "fp8" or (inputs == "auto" and many)
        # So few slots seldom share an expert, and sorting them would take longer than reading that twice.
        unsorted = tokens == 1 or 4 * slots <= experts
        routed = Routed(experts, slots, ids.dtype if unsorted else None, top_k)
        self._sort = None if unsorted else Sort(ids, experts, self._device, most_listed(routed))
        gate = Epilogue(None if activation == "identity" else activation, True)
        self._first, listed = _step(x.dtype, gate_up, routed, gate, quantized)
        self._second, _ = _step(x.dtype, down, routed._replace(share=0, listed=listed), Epilogue(), quantized)
        y = torch.empty(slots, x.shape[1], dtype=x.dtype, device="meta")
        rows = torch.empty(ids.shape, dtype=routed.ids or torch.int32, device="meta")
        order = {"experts": experts} if unsorted else {"offset": routed.offset(2)}
        self._combine = Combine(y, rows, weights, self._device, fresh=False, residual=residual, **order)

    def _run(
        self, x: torch.Tensor, gate_up: Weight, down: Weight, ids: torch.Tensor, weights: torch.Tensor,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:  # fmt: skip
        if self._copies:
            x = x.clone(memory_format=torch.contiguous_format)
        routing = self._sort(ids) if self._sort else ids.contiguous()
        return self._combine(self._second(self._first(x, gate_up, routing), down, routing), routing, weights, residual)
