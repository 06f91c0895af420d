"""What each attention kernel is compiled with, and the sizes that follow from it. `config` chooses among them."""

from dataclasses import dataclass, replace

from ..runtime.card import HANDOVER_BYTES, REGISTERS
from ..runtime.sizes import ceil_div, next_power_of_two


@dataclass(frozen=True)
class Heads:
    """What a kernel must know of the heads that it loads and stores."""

    dim: int
    tail: int  # MLA's further channels of a key. The kernels take those as K, and the first `dim` as V and as K too
    aligned: bool  # whether the cache's heads are dense, and start on 16 bytes
    style: str | None  # of RoPE
    overlap: bool
    token_scales: tuple[bool, bool]  # of K and of V

    @property
    def padded(self) -> int:
        return max(next_power_of_two(self.dim), 64)

    @property
    def keys(self) -> "Heads":
        """The same, for what is loaded and stored as K."""
        return replace(self, dim=self.tail, tail=0) if self.tail else self


@dataclass(frozen=True)
class Standalone(Heads):
    warps = 4
    rows = 8
    registers = None
    shared_bytes = 0


@dataclass(frozen=True)
class Problem(Heads):
    itemsize: int
    page_size: int  # 0 without a table
    group: int  # query heads for each KV head
    mask_bits: int
    appends: bool
    prefix: bool  # whether this is the launch over shared prefixes
    follows: bool  # whether it is the launch after that one, which waited before admitting it
    relayed: int  # how many tables have their pages copied ahead of the tokens


@dataclass(frozen=True)
class Attend(Problem):
    teams: int  # which take different tokens
    team_warps: int  # which take different queries
    columns: int  # queries of a warp
    rows: int  # queries in a tile, which may be fewer than a team has room for
    tokens: int  # of a team, in a step
    stages: int
    residents: int  # blocks that must fit on a processor together
    chunk: int  # units whose costs a warp holds at once
    speculates: bool  # which needs all units in one chunk
    idle_steps: int
    wgmma: bool
    copies_apart: bool = False  # whether a further warpgroup makes the copies
    ring_offset: int = 0
    copier_registers = 56
    widens = False  # whether 8-bit values become fp16 in shared memory

    @property
    def warps(self) -> int:
        return self.teams * self.team_warps

    @property
    def registers(self) -> int:
        return 168 if self.copies_apart else min(REGISTERS // (32 * self.warps * self.residents), 255)

    @property
    def copiers(self) -> "Attend":
        """How that further warpgroup sees the ring."""
        return replace(self, team_warps=4)

    @property
    def step(self) -> int:
        return self.teams * self.tokens

    @property
    def warp_tokens(self) -> int:
        """Those that a warp copies in a step: at most one for each lane."""
        return self.tokens // self.team_warps

    @property
    def token_lanes(self) -> int:
        """Those that copy a token together, a line at a time."""
        return min(self.vectors, 8)

    @property
    def line_bytes(self) -> int:
        """Of a token, in one panel of a stage."""
        return 128 if self.wgmma else 16 * self.token_lanes

    @property
    def fetched_rows(self) -> int:
        """The queries that registers hold at once."""
        return min(self.held_rows, self.warps * (512 if self.style else 2048) // self.padded)

    @property
    def held_rows(self) -> int:
        """Outside the main loop a warp takes whole rows, so there is at least one for each."""
        return max(self.rows, self.warps)

    @property
    def merged_rows(self) -> int:
        """Those whose results registers hold at once."""
        return self.held_rows

    @property
    def parts(self) -> int:
        """How many other blocks' parts are read at once: 64 registers' worth."""
        return min(2048 * self.warps // (self.held_rows * self.padded), 16)

    @property
    def room(self) -> int:
        """How many of those parts shared memory holds."""
        fit = (self._queries_end - self.children_offset) // (self.held_rows * self.part_bytes)
        return min(max(fit // self.parts, 1) * self.parts, 32)

    @property
    def children(self) -> int:
        """In the tree of blocks. A lane waits for each."""
        return min(4 * self.room, 32)

    @property
    def slot_floats(self) -> int:
        return 32 * ceil_div(self.held_rows * self.part_bytes, 128)

    @property
    def vectors(self) -> int:
        """Of 16 bytes, in a head."""
        return self.padded * self.itemsize // 16

    # Shared memory holds the rings, the queries, relayed pages and reports. Parts then replace the first two.

    @property
    def side_bytes(self) -> int:
        return self.tokens * self.padded * (2 if self.wgmma else self.itemsize)

    @property
    def values_offset(self) -> int:
        """In a stage."""
        return self.side_bytes

    @property
    def scales_offset(self) -> int:
        return 2 * self.side_bytes

    @property
    def scales_stride(self) -> int:
        """Between stages."""
        return self.stage_bytes

    @property
    def stage_bytes(self) -> int:
        return 2 * self.side_bytes + 8 * self.tokens * any(self.token_scales)

    @property
    def queries_offset(self) -> int:
        return self.ring_offset + self.teams * self.stages * self.stage_bytes

    @property
    def query_bytes(self) -> int:
        return 2 * self.padded + 16

    @property
    def factors_offset(self) -> int:
        return self.queries_offset + 2 * self.padded

    @property
    def factors_stride(self) -> int:
        return self.query_bytes

    @property
    def _queries_end(self) -> int:
        return self.queries_offset + (self.side_bytes if self.wgmma else self.held_rows * self.query_bytes)

    @property
    def part_rows(self) -> int:
        return max(self.team_warps * self.columns, self.held_rows)

    @property
    def part_bytes(self) -> int:
        """Of one row."""
        return 4 * self.padded + 16

    @property
    def children_offset(self) -> int:
        """With one team, a warp's rows of the first child can take the place of its own."""
        return (self.teams > 1) * self.teams * self.part_rows * self.part_bytes

    @property
    def relay_offset(self) -> int:
        if self.copies_apart:
            return self._queries_end + HANDOVER_BYTES
        return max(self._queries_end, self.children_offset + self.room * self.held_rows * self.part_bytes)

    @property
    def barriers_offset(self) -> int:
        return self.relay_offset + self.stages * self.relayed * 256 * self.warps

    @property
    def reports_offset(self) -> int:
        return self.barriers_offset + 32 * self.stages * self.copies_apart

    @property
    def shared_bytes(self) -> int:
        return self.reports_offset + 12


@dataclass(frozen=True)
class Merge:
    parts: int  # read at once
    part_warps: int
    channels: int
    aligned: bool
    overlap: bool
    once: bool  # whether those are all the parts
    warps = 4
    registers = None
    shared_bytes = 0

    @property
    def rows(self) -> int:
        return self.warps // self.part_warps * 256 // self.channels
