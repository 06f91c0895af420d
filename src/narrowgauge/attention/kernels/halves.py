"""Into fp16: from a cache's bytes, which widen cheaply only to that, and from values that may be past its range."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _widen_text(fp8: bool, order: int) -> str:
    """Four bytes to two pairs of fp16. `order` picks the bytes of the pairs, as prmt does."""
    if fp8:
        return (
            f"{{ .reg .b16 a, b; .reg .b32 t; prmt.b32 t, $2, 0, {order}; mov.b32 {{a, b}}, t;"
            "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
        )
    # The byte, plus 128, becomes the mantissa of 1024.
    low, high = (0x4040 | order >> shift & 15 | (order >> shift + 4 & 15) << 8 for shift in (0, 8))
    return (
        "{ .reg .b32 t, a, b, base; xor.b32 t, $2, 0x80808080; mov.b32 base, 0x64806480;"
        f"prmt.b32 a, t, 0x64, {low}; prmt.b32 b, t, 0x64, {high}; sub.f16x2 $0, a, base; sub.f16x2 $1, b, base; }}"
    )


@gluon.jit
def widen(words: gl.tensor, CACHE: gl.constexpr, ORDER: gl.constexpr) -> gl.tuple:
    TEXT: gl.constexpr = _widen_text(CACHE == gl.float8e4nv, ORDER)
    pairs = gl.inline_asm_elementwise(TEXT, "=r,=r,r", [words], (gl.int32, gl.int32), True, 1)
    return pairs[0], pairs[1]


@gluon.jit
def fitted(values: gl.tensor, largest: gl.tensor) -> gl.tuple:
    """As fp16, and the factor that restores them. A power of two moves `largest_bits` to the top of the range."""
    exponent = gl.maximum(largest >> 23, 27)
    factor = gl.where(exponent < 255, ((exponent - 13) << 23).to(gl.float32, bitcast=True), float("nan"))
    return (values.to(gl.float32) * ((267 - exponent) << 23).to(gl.float32, bitcast=True)).to(gl.float16), factor
