"""The layout off the GPU."""

from .int_format import IntFormat, Planes


def pack(plain: Planes, form: IntFormat) -> Planes:
    return Planes(*(None if t is None else t.clone() for t in plain))


def unpack(packed: Planes, form: IntFormat) -> Planes:
    return pack(packed, form)
