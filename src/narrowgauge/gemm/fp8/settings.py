"""What the FP8 kernels are compiled with, and the sizes that follow from it. `config` chooses among them."""

from dataclasses import dataclass
from typing import NamedTuple

from ...runtime.card import REGISTERS
from ...runtime.sizes import ceil_div


class Shape(NamedTuple):
    groups: int
    rows: int  # as in `device.arguments.Groups`
    height: int
    width: int


@dataclass(frozen=True)
class Formats:
    """Of the operands, by the names of `device.fp8`."""

    x: str
    w: str
    x_scales: str | None  # 16-bit inputs have none
    w_scales: str
    packed: bool  # as in `device.groups`
    native: bool  # whether the card converts e4m3

    @property
    def x_bytes(self) -> int:
        return 1 if self.x_scales else 2

    @property
    def wide(self) -> str:
        """What codes are widened to, where they are."""
        return "fp16" if self.x_scales else self.x

    @property
    def x_slot(self) -> int:
        """Bytes of shared memory for a scale."""
        return 0 if self.x_scales is None else 4 if self.x_scales == "fp32" else 8

    @property
    def w_slot(self) -> int:
        return 4 if self.w_scales == "fp32" else 8


@dataclass(frozen=True)
class Problem:
    formats: Formats
    gated: bool
    by_row: bool  # whether 64 neighbouring rows of the weight may differ in scale
    out_bytes: int
    aligned: bool  # whether the result, the bias and the residual can move 16 bytes at a time
    counted: bool  # whether groups have counts on the device
    dense_scales: tuple[bool, bool]  # whether x's and the weight's are fp32, in dense columns that start on 16 bytes
    gathers: bool  # whether x's rows lie anywhere
    owned: bool  # whether each row names its group
    ragged: bool  # whether the groups follow one another along K, in column-wise copies


@dataclass(frozen=True)
class Tiled(Problem):
    """wgmma multiplies a *left* operand, of which each warpgroup takes 64 rows in each part, by a *right* one."""

    tokens: int
    features: int
    swapped: bool  # whether the weight is the left operand
    warpgroups: int
    blocks: int  # of 128 columns, in a stage
    cluster: int
    single_tile: bool
    stream: bool
    residents: int
    stages: int = 0
    helper_registers = 40

    @property
    def tickets(self) -> int:
        """More than the segments that can lie between a block's schedule and its stores."""
        return 2 if self.single_tile else 32

    @property
    def draws(self) -> bool:
        """Whether a block takes whichever tile is next. Uneven tiles, dealt in turn, would put blocks out of step."""
        return self.counted and not self.swapped

    @property
    def warps(self) -> int:
        return 4 * self.warpgroups

    @property
    def summing_warps(self) -> int:
        return self.warps

    @property
    def registers(self) -> int:
        """The average, before the loading and storing warps hand theirs over."""
        return min(REGISTERS // (32 * (self.warps + 4) * self.residents) // 8 * 8, 168)

    @property
    def left(self) -> int:
        return 64 * self.warpgroups

    @property
    def right(self) -> int:
        return self.tokens if self.swapped else self.features

    @property
    def parts(self) -> int:
        return (self.features if self.swapped else self.tokens) // self.left

    @property
    def width(self) -> int:
        """Of a tile of the result."""
        return self.features // 2 if self.gated else self.features

    @property
    def skips(self) -> bool:
        """Whether a warpgroup passes over parts without tokens."""
        return not self.swapped and self.tokens > 64 and not self.single_tile

    @property
    def reads_scales_late(self) -> bool:
        """After starting their product. That pays in the largest tile, whose time goes between products."""
        return self.tokens == 256

    @property
    def paired(self) -> bool:
        """See `tickets`."""
        return self.counted and self.skips and self.parts == 2

    # These pairs are of x and of the weight.

    @property
    def dealt(self) -> tuple[int, int]:
        """The heights of the tiles that the schedule counts."""
        return (self.tokens // 2, 2 * self.features) if self.paired else self.heights

    @property
    def heights(self) -> tuple[int, int]:
        return self.tokens, self.features

    @property
    def boxes(self) -> tuple[int, int]:
        """Rows that TMA loads at once. A group may end anywhere, so its tokens come a part at a time."""
        return min(self.tokens, 128) if self.counted else self.tokens, self.width

    @property
    def block_bytes(self) -> tuple[int, int]:
        return 128 * self.tokens * self.formats.x_bytes, 128 * self.features

    @property
    def scale_rows(self) -> tuple[int, int]:
        """Rows that share a slot."""
        return 1, 1 if self.by_row else self.boxes[1]

    @property
    def slots(self) -> tuple[int, int]:
        return self.formats.x_slot, self.formats.w_slot

    @property
    def bulk_scales(self) -> tuple[bool, bool]:
        """Whether a block's come in one copy."""
        return self.dense_scales[0], self.dense_scales[1] and not self.gated

    @property
    def scales_lag(self) -> bool:
        """Whether that copy may start up to three tokens before the tile, to start on 16 bytes."""
        return self.bulk_scales[0] and self.formats.packed

    @property
    def scale_bytes(self) -> tuple[int, int]:
        """In a block."""
        return (self.tokens + 4 * self.scales_lag) * self.slots[0], self.features // self.scale_rows[1] * self.slots[1]

    # Shared memory holds the two rings of codes, the staged result, the scales, tickets and barriers.

    @property
    def operand_bytes(self) -> tuple[int, int]:
        """Of what one wgmma reads. Gluon addresses all of shared memory in these units."""
        x, w = self.block_bytes
        return (x, w // self.parts) if self.swapped else (x // self.parts, w)

    @property
    def ring_offsets(self) -> tuple[int, int]:
        x, w = (self.stages * self.blocks * size for size in self.block_bytes)
        return (0, x) if self.operand_bytes[0] >= self.operand_bytes[1] else (w, 0)

    @property
    def sum_pitch(self) -> int:
        """Between tokens' sums, which take the place of the rings. The padding spreads stores over all banks."""
        return 4 * self.features + (16 if self.swapped else 32)

    @property
    def staged_pitch(self) -> int:
        return self.out_bytes * self.width + (16 if self.swapped else 8 * self.out_bytes)

    @property
    def staged_offset(self) -> int:
        rings = self.stages * self.blocks * sum(self.block_bytes)
        return max(rings, self.single_tile * self.tokens * self.sum_pitch)

    @property
    def scale_offsets(self) -> tuple[int, int]:
        first = self.staged_offset + (not self.single_tile) * self.tokens * self.staged_pitch
        return first, first + self.stages * self.blocks * self.scale_bytes[0]

    @property
    def tickets_offset(self) -> int:
        return 16 * ceil_div(self.scale_offsets[1] + self.stages * self.blocks * self.scale_bytes[1], 16)

    @property
    def barriers_offset(self) -> int:
        return self.tickets_offset + 32 * self.tickets

    @property
    def shared_bytes(self) -> int:
        unit = max(self.operand_bytes)
        return unit * ceil_div(self.barriers_offset + 16 * (self.stages + 1) + 8 * self.tickets, unit)
