"""`linear` and its gradient on an NVIDIA GPU: fits the caller's tensors to a kernel."""

from functools import partial

import torch
import torch.nn.functional as F

from ..device.epilogue import Finish
from ..formats.fragments import half_height
from ..formats.int_weight import IntWeight
from ..runtime import card as cards
from ..runtime.strides import clobbers, row_stride
from . import config, launches
from .epilogue import Epilogue
from .plain import wide_product
from .settings import FewRows

Optional = torch.Tensor | None
MAX_ROWS = 1 << 30


class Plan(cards.OnDevice):
    """Everything about a call that its operands' shapes, strides, dtypes and alignment decide.

    With an `eps`, calls also give the gains of an RMSNorm that x passes first. Only the few-rows kernel can.
    """

    def __init__(
        self,
        x: torch.Tensor,
        weight: IntWeight,
        bias: Optional,
        residual: Optional,
        out: Optional,
        epilogue: Epilogue,
        dtype: torch.dtype,
        eps: float | None = None,
    ) -> None:
        form, rows = weight.form, x.shape[:-1].numel()
        if rows > MAX_ROWS:
            raise ValueError(f"x has {rows} rows; it must have at most {MAX_ROWS}")
        width = form.out_features // 2 if epilogue.gated else form.out_features
        self._device, self._dtype, self._shape = x.device.index, dtype, (*x.shape[:-1], width)
        self._dense = torch.empty(self._shape, device="meta").stride()
        self._sizes = half_height(form.out_features), form.out_features
        self._eps, self._run = eps, self._nothing
        if rows == 0:
            return

        x_stride = row_stride(x)
        self._copy_x = weight.columns is not None or form.width % 8 != 0 or not _aligned(x, x_stride)
        if self._copy_x or x_stride is None or x_stride < form.width:
            self._copy_x, x_stride = True, launches.whole_vectors(form.width)
        # Operands whose rows have no single stride are copied. A copy's stride is its width.
        operands = (out, bias, residual)
        strides = [None if t is None else row_stride(t) for t in operands]
        if out is not None and (strides[0] or 0) < width:
            strides[0] = None
        self._copy_out, self._copy_bias, self._copy_residual = (stride is None for stride in strides)
        widths = (width, form.out_features, width)
        self._strides = [w if stride is None else stride for stride, w in zip(strides, widths, strict=True)]
        aligned = form.out_features % 16 == 0 and all(
            t is None or stride is None or _aligned(t, stride) for t, stride in zip(operands, strides, strict=True)
        )

        source, product = launches.describe(weight, x.dtype, cards.card(x.device.index))
        settings = config.choose(config.bucket(rows), product._replace(normed=eps is not None), source.card)
        if settings is None:
            self._run = partial(_through_cublas, epilogue=epilogue, dtype=dtype)
            return
        finish = Finish(
            channel_scales=form.group_size is None,
            bias=None if bias is None else "vector" if bias.ndim == 1 else "matrix",
            activation=None if epilogue.activation == "identity" else epilogue.activation,
            gated=bool(epilogue.gated),
            combine=None if residual is None else epilogue.combine,
            post=epilogue.post,
        )
        bias_dtype, residual_dtype = (dtype if t is None else t.dtype for t in (bias, residual))
        sink = launches.Sink(finish, dtype, bias_dtype, residual_dtype, aligned)
        if isinstance(settings, FewRows):
            self._launch = launches.launch_few_rows(source, sink, settings, product, rows, x_stride)
        else:
            self._launch = launches.launch_many_rows(source, sink, settings, product, rows, x_stride)
        self._run = self._fused

    def _nothing(
        self, x: torch.Tensor, weight: IntWeight, bias: Optional, residual: Optional, out: Optional
    ) -> torch.Tensor:
        return x.new_empty(self._shape, dtype=self._dtype) if out is None else out

    def _fused(
        self, x: torch.Tensor, weight: IntWeight, bias: Optional, residual: Optional, out: Optional,
        gains: Optional = None,
    ) -> torch.Tensor:  # fmt: skip
        if self._copy_x:
            x = stored_columns(x, weight)
        if bias is not None and self._copy_bias:
            bias = bias.contiguous()
        if residual is not None and self._copy_residual:
            residual = residual.contiguous()
        out_stride, bias_stride, residual_stride = self._strides
        if out is None or self._copy_out or clobbers(out, x, bias, residual):
            result, out_stride = cards.allocate(self._shape, self._dense, self._dtype), self._shape[-1]
        else:
            result = out
            torch.autograd.graph.increment_version(out)
        codes, scales, zeros = weight.packed
        planes = codes.data_ptr(), scales.data_ptr(), 0 if zeros is None else zeros.data_ptr()
        target: tuple[float, ...] = (
            result.data_ptr(), out_stride,
            0 if bias is None else bias.data_ptr(), bias_stride,
            0 if residual is None else residual.data_ptr(), residual_stride,
            planes[1], *self._sizes,
        )  # fmt: skip
        if gains is not None:
            target += gains.data_ptr(), self._eps or 0.0
        self._launch(cards.current_stream(self._device), x.data_ptr(), planes, target)
        return result if out is None or out is result else out.copy_(result)


def _aligned(tensor: torch.Tensor, stride: int | None) -> bool:
    return stride is not None and stride % 8 == 0 and tensor.data_ptr() % 16 == 0


def stored_columns(x: torch.Tensor, weight: IntWeight) -> torch.Tensor:
    """A new matrix in the weight's column order, with zeros up to a multiple of 8 columns."""
    rows = x.reshape(-1, x.shape[-1])
    if weight.columns is not None:
        rows = rows.index_select(1, weight.columns)
    if rows.shape[1] % 8:
        return F.pad(rows, (0, -rows.shape[1] % 8)).contiguous()
    return rows if weight.columns is not None else rows.clone(memory_format=torch.contiguous_format)


def _through_cublas(
    x: torch.Tensor, weight: IntWeight, bias: Optional, residual: Optional, out: Optional, *, epilogue: Epilogue,
    dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    sums = wide_product(stored_columns(x, weight), dequantize(weight, x.dtype).T)
    return epilogue.finish(sums.view(*x.shape[:-1], -1), bias, residual, out, dtype)


def dequantize(weight: IntWeight, dtype: torch.dtype) -> torch.Tensor:
    """The stored columns, padded to a multiple of 8. The weight's device is the current one."""
    index, form = weight.device.index, weight.form
    dense = torch.empty(*weight.shape[:-1], launches.whole_vectors(form.width), dtype=dtype, device=weight.device)
    source, _ = launches.describe(weight, dtype, cards.card(index))
    launches.launch_dequantize(source, cards.current_stream(index), weight.packed, dense)
    return dense


def input_gradient(upstream: torch.Tensor, weight: IntWeight) -> torch.Tensor:
    """upstream @ weight, for a matrix."""
    (rows, height), index = upstream.shape, upstream.device.index
    source, product = launches.describe(weight, upstream.dtype, cards.card(index))
    with torch.cuda.device(index):
        if source.card.hopper:
            if height % 16 or upstream.data_ptr() % 16:
                halves = F.pad(upstream, (0, height % 2)).unflatten(1, (2, half_height(height)))
                upstream = F.pad(halves, (0, -halves.shape[2] % 8)).flatten(1)
            stored = upstream.new_empty(rows, launches.whole_vectors(product.width))
            tokens, stream = config.gradient_tokens(rows, product, source.card), cards.current_stream(index)
            launches.launch_gradient(source, tokens, stream, weight.packed, upstream.contiguous(), stored)
        else:
            stored = wide_product(upstream, dequantize(weight, upstream.dtype)).to(upstream.dtype)
    return weight.in_input_order(stored[:, : product.width])
