"""What each kernel is compiled with, and the sizes that follow from it. `config` chooses among them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..formats.fragments import count_strips
from ..runtime.card import REGISTERS
from ..runtime.sizes import ceil_div


class Product(NamedTuple):
    """What settings need to know of a weight."""

    height: int
    width: int
    bits: int
    group_size: int | None
    scale_bytes: int  # of a group's scale, or 0 per channel
    zero_points: bool
    normed: bool = False  # whether RMSNorm is folded into the product

    @property
    def strips(self) -> int:
        return count_strips(self.height)

    def groups(self, columns: int) -> int:
        return max(columns // (self.group_size or columns), 1)

    def strip_bytes(self) -> int:
        return 2 * self.width * self.bits + 16 * (self.scale_bytes + self.zero_points) * self.groups(self.width)


@dataclass(frozen=True)
class FewRows:
    tokens: int
    strips: int
    warps: int
    stages: int
    residents: int  # blocks that must fit on a processor together
    overlap: bool
    groups: int  # in a run
    word_bytes: int  # these three are one strip's, in a run
    scale_bytes: int
    zero_bytes: int
    normed: bool
    window: int = 2  # stages in flight while the ring first fills
    early: bool = False  # whether to admit the next kernel even before the previous one has ended
    run = 128  # columns that a warp takes in a step

    @classmethod
    def of(
        cls, weight: Product, tokens: int, strips: int, warps: int, stages: int, residents: int, overlap: bool
    ) -> "FewRows":
        groups = weight.groups(cls.run)
        sizes = 2 * cls.run * weight.bits, 16 * groups * weight.scale_bytes, 16 * groups * weight.zero_points
        return cls(tokens, strips, warps, stages, residents, overlap, groups, *sizes, weight.normed)

    @property
    def scales_offset(self) -> int:
        return self.strips * self.word_bytes

    @property
    def zeros_offset(self) -> int:
        return self.scales_offset + self.strips * self.scale_bytes

    @property
    def x_offset(self) -> int:
        """On a line's boundary, as every stage is: a copy that straddles lines takes twice as long."""
        return 128 * ceil_div(self.zeros_offset + self.strips * self.zero_bytes, 128)

    @property
    def gains_offset(self) -> int:
        return self.x_offset + self.tokens * 2 * self.run

    @property
    def stage_bytes(self) -> int:
        """One warp's."""
        return self.gains_offset + self.normed * 2 * self.run

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.stages * self.stage_bytes

    @property
    def registers(self) -> int:
        return min(REGISTERS // (32 * self.warps * self.residents), 255)


@dataclass(frozen=True)
class ManyRows:
    tokens: int
    strips: int  # and the warps of a team: one each
    teams: int  # which take steps in turn
    cluster: int
    stream: bool  # whether the kernel can do stream-K
    residents: int
    groups: int  # of scales in a stage
    zero_groups: int  # of zeros, padded so that each stage starts on 128 bytes
    weight_bytes: int  # in a stage
    word_bytes: int  # of those
    stages: int = 0
    uneven: bool = False  # whether tiles are experts', and may have any number of tokens
    gathers: bool = False  # whether x's rows lie anywhere
    shared_bytes = 0  # beside Gluon's buffers

    @classmethod
    def of(
        cls, weight: Product, tokens: int, strips: int, teams: int, cluster: int, stream: bool, residents: int
    ) -> "ManyRows":
        settings = cls(tokens, strips, teams, cluster, stream, residents, 0, 0, 0, 0)
        groups = weight.groups(settings.step)
        zero_groups = max(groups, 8 // strips) * weight.zero_points
        word_bytes = strips * 2 * settings.step * weight.bits
        weight_bytes = word_bytes + strips * 16 * (groups * weight.scale_bytes + zero_groups)
        return replace(
            settings, groups=groups, zero_groups=zero_groups, weight_bytes=weight_bytes, word_bytes=word_bytes
        )

    @property
    def warps(self) -> int:
        return self.strips

    @property
    def x_bytes(self) -> int:
        """In a stage."""
        return 2 * self.tokens * self.step

    @property
    def spare_stages(self) -> int:
        """Of x. A gather addresses its ring directly, so that must be Gluon's largest buffer, which comes first."""
        assert not self.gathers or self.x_bytes >= self.word_bytes
        return int(self.gathers and self.x_bytes == self.word_bytes)

    @property
    def loader_registers(self) -> int:
        return 40 if self.gathers else 24

    @property
    def widths(self) -> tuple[int, ...]:
        """A tile multiplies the fewest of these tokens that will do. Small tiles are bound by decoding anyway."""
        if self.uneven:
            return {32: (32,), 64: (32, 64), 128: (32, 64, 96, 128), 256: (32, 128, 160, 192, 256)}[self.tokens]
        return (5 * self.tokens // 8, 3 * self.tokens // 4, self.tokens) if self.tokens >= 128 else (self.tokens,)

    @property
    def height_step(self) -> int:
        """A tile of x is loaded in one of a few heights, from over half of `tokens` up."""
        return max(self.tokens // 16, 4)

    @property
    def step(self) -> int:
        return 64 if self.tokens == 256 else 128

    @property
    def run(self) -> int:
        """Columns decoded at once. Two runs overlap, but ptxas serialises those of a second team."""
        return self.step if self.teams > 1 else self.step // 2

    @property
    def summing_warps(self) -> int:
        return self.teams * self.strips

    @property
    def single_tile(self) -> bool:
        return self.cluster * self.teams > 1

    @property
    def registers(self) -> int:
        """The average, before the four loading warps hand theirs over."""
        return min(REGISTERS // (32 * (self.teams * self.strips + 4) * self.residents) // 8 * 8, 168)

    @property
    def team_registers(self) -> int:
        return (3 * self.registers - 24) // 16 * 8
