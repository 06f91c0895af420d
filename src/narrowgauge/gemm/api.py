import torch

from . import cpu
from .checks import check_linear
from .epilogue import Epilogue


def linear(x, w, bias=None, *, activation=None, gated=False, residual=None, combine="add", post=None, inputs="auto", out=None):
    epilogue = Epilogue(activation, gated, combine, post)
    check_linear(x, w, bias, residual, out, epilogue, inputs)
    y = cpu.linear(x, w, bias, residual, epilogue, x.dtype)
    return y if out is None else out.copy_(y)
