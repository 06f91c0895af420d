"""A strided matrix as kernel arguments."""

from typing import Any, NamedTuple


class Matrix(NamedTuple):
    """A plane of a packed weight is one too, with a row for each strip."""

    start: Any
    stride: Any
    height: Any
    width: Any
