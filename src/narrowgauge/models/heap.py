"""Give the host's freed memory back to the system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """glibc keeps the gaps that temporaries leave between finished layers, which can double a model's size."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
