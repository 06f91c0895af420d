"""What MLA's kernels are compiled with, where that differs from `settings`."""

from dataclasses import dataclass, replace

from ..runtime.card import HANDOVER_BYTES
from ..runtime.sizes import ceil_div
from .settings import Attend


@dataclass(frozen=True)
class Latent(Attend):
    """Shared memory holds a ring and the queries for the values' channels, the same for the tails, and the rest."""

    half_parts: bool = False  # whether blocks leave parts in fp16, with a factor for each row
    scorer_registers = 136

    @property
    def keys(self) -> "Latent":
        return replace(self, dim=self.tail, tail=0, ring_offset=128 * ceil_div(self._queries_end, 128))

    @property
    def registers(self) -> int:
        return 128 if self.wgmma else super().registers

    @property
    def widens(self) -> bool:  # type: ignore[override]
        return self.wgmma and self.itemsize == 1

    @property
    def token_lanes(self) -> int:
        return 4 if self.widens else super().token_lanes

    @property
    def fetched_rows(self) -> int:
        return min(self.held_rows, self.warps * (8 if self.wgmma else 4))

    @property
    def merged_rows(self) -> int:
        return min(self.held_rows, self.warps * 4 // min(self.teams, 2))

    @property
    def slot_floats(self) -> int:
        return self.held_rows * (self.padded // (1 + self.half_parts) + 8)

    @property
    def values_offset(self) -> int:
        return 0

    @property
    def stage_bytes(self) -> int:
        return self.side_bytes

    @property
    def scales_offset(self) -> int:
        return self.keys._queries_end + HANDOVER_BYTES * self.wgmma

    @property
    def scales_stride(self) -> int:
        return 8 * self.tokens * any(self.token_scales)

    @property
    def numbers_offset(self) -> int:
        """Of four for each row, and then its factor, with wgmma."""
        return self.scales_offset + self.teams * self.stages * self.scales_stride

    @property
    def factors_offset(self) -> int:
        return self.numbers_offset + 16 * self.part_rows if self.wgmma else super().factors_offset

    @property
    def factors_stride(self) -> int:
        return 4 if self.wgmma else super().factors_stride

    @property
    def part_rows(self) -> int:
        return 64 if self.wgmma else super().part_rows

    @property
    def part_bytes(self) -> int:
        return 4 * self.padded + (32 if self.wgmma else 16)

    @property
    def relay_offset(self) -> int:
        return max(
            self.numbers_offset + 20 * self.part_rows * self.wgmma, self.teams * self.part_rows * self.part_bytes
        )


@dataclass(frozen=True)
class Combine:
    dim: int
    padded: int
    group: int
    held_rows: int
    slot_floats: int
    half_parts: bool
    overlap: bool
    notes: int  # at least one for each block that may have left parts
    depths = 4, 16, 64, 128  # how many parts a warp reads at once, in each shape of strip
    reaches = 4, 24, 96, 1 << 20  # the most parts of a tile that take each
    warps = 4
    registers = 128
    shared_bytes = 0

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(min(2048 // depth, self.padded) for depth in self.depths)
