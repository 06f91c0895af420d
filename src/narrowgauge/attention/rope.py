"""`Rope`."""

import torch

from ..runtime.checks import expect_tensor
from ..runtime.tracing import needs_dispatcher
from . import dispatch, ops
from .checks import check_rotate, check_tables, refuse_gradients
from .operands import Optional, Rotation


class Rope:
    """Rotary position embedding, from the caller's tables. They are never copied.

    Args:
        cos, sin: `[positions, pairs]`, with any strides. The first `2 * pairs` channels of a head are rotated.
        style: "neox" pairs channel i with i + pairs, as Llama does. "gptj" pairs 2i with 2i + 1.
        positions: One for each token. Left out, `attention` uses each token's place in the cache.
    """

    def __init__(
        self, cos: torch.Tensor, sin: torch.Tensor, *, style: str = "neox", positions: Optional = None
    ) -> None:
        check_tables(cos, sin, style)
        self._rotation, self._style = Rotation(cos, sin, positions), style

    @classmethod
    def from_table(
        cls, table: torch.Tensor, *, interleaved: bool = False, style: str = "neox", positions: Optional = None
    ) -> "Rope":
        """From `[positions, 2 * pairs]`: all cosines and then all sines (vLLM), or the two `interleaved` (XQA)."""
        expect_tensor("table", table)
        if table.ndim != 2 or table.shape[1] % 2:
            raise ValueError(f"table has shape {list(table.shape)}; it must be [positions, 2 * pairs]")
        cos, sin = (table[:, ::2], table[:, 1::2]) if interleaved else table.tensor_split(2, 1)
        return cls(cos, sin, style=style, positions=positions)

    @classmethod
    def from_theta(
        cls,
        width: int,
        max_len: int,
        theta: float = 10000.0,
        *,
        style: str = "neox",
        device: torch.device | str | None = None,
    ) -> "Rope":
        """The standard frequencies, for the first `width` channels. Angles are worked out in float64."""
        if width < 2 or width % 2 or max_len < 0 or not theta > 0:
            raise ValueError(
                f"width, max_len and theta are {width}, {max_len} and {theta}; they must be positive, and width even"
            )
        frequencies = theta ** -(torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
        angles = torch.outer(torch.arange(max_len, dtype=torch.float64, device=device), frequencies)
        return cls(angles.cos().float(), angles.sin().float(), style=style)

    def at(self, positions: torch.Tensor) -> "Rope":
        """The same tables, with these positions."""
        expect_tensor("positions", positions)
        rope = object.__new__(Rope)  # the tables are checked already, and an engine calls this at every step
        rope._rotation, rope._style = Rotation(self._rotation.cos, self._rotation.sin, positions), self._style
        return rope

    def apply(self, x: torch.Tensor, *, out: Optional = None) -> torch.Tensor:
        """Rotate `[..., heads, dim]`. A position outside the tables gives NaN."""
        refuse_gradients("Rope.apply", x, out, *self._rotation)
        if not needs_dispatcher(x, out, *self._rotation):
            return dispatch.rotate(x, self._rotation, self._style, out)
        check_rotate(x, self._rotation, out)
        result = ops.rotate(x, *self._rotation, self._style)
        return result if out is None else out.copy_(result)


def unpack(rope: Rope | None) -> tuple[Rotation, str | None]:
    if rope is None:
        return _NO_ROTATION, None
    if not isinstance(rope, Rope):
        raise TypeError(f"rope is a {type(rope).__name__}; it must be a Rope or None")
    return rope._rotation, rope._style


_NO_ROTATION = Rotation()
