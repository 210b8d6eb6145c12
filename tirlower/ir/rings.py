"""A ring of slots, and the cursor with which a role goes round it."""

from dataclasses import dataclass

from tvm import ir, tirx

from tirlower.ir.annotations import SLOTS
from tirlower.ir.ops import RingSlot
from tirlower.ir.scalars import Index, assign, int32, registers
from tirlower.ir.tile_ops import RingAdvance


@dataclass(frozen=True, eq=False)
class Ring:
    cursor: tirx.Buffer  # the slot, then the parity of the lap. It runs on from one tile to the next
    slots: int

    @staticmethod
    def create(name: str, slots: int) -> "Ring":
        return Ring(registers(f"{name}_ring", 2), slots)

    @staticmethod
    def match(stmt: tirx.Stmt) -> "Ring | None":
        advance = RingAdvance.match(stmt)
        return Ring(advance.cursor.source, advance.slots) if advance else None

    @property
    def slot(self) -> ir.Expr:
        return int32(0) if self.slots == 1 else RingSlot(self.cursor[0], self.slots).expr()

    @property
    def previous_slot(self) -> ir.Expr:
        return RingSlot(tirx.Select(self.cursor[0] == 0, self.slots - 1, self.cursor[0] - 1), self.slots).expr()

    @property
    def parity(self) -> ir.Expr:
        return self.cursor[1]

    def start(self) -> list[tirx.Stmt]:
        return [tirx.AllocBuffer(self.cursor), assign(self.cursor[0], 0), assign(self.cursor[1], 0)]

    def advance(self, steps: Index = 1) -> tirx.Stmt:
        return RingAdvance(self.cursor[0], self.slots, int32(steps)).stmt()


def mbarriers(name: str, count: int, prologue: list[tirx.Stmt]) -> tirx.Buffer:
    buffer = tirx.decl_buffer((count,), "uint64", name, scope="shared", data_alignment=8)
    prologue.append(tirx.AllocBuffer(buffer))
    return buffer


def slots_of(allocation: tirx.AllocBuffer) -> int | None:
    """How many slots the first axis of a shared tile counts, if it has such an axis."""
    return int(allocation.annotations[SLOTS]) if SLOTS in allocation.annotations else None
