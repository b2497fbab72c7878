"""Bookings that are tried and then taken back. Gangs, batches and dry runs are all planned on one."""

from typing import Self

from gpuslice_placer.engine.cluster import Host
from gpuslice_placer.engine.fit import Choice
from gpuslice_placer.engine.need import Ask, Need
from gpuslice_placer.engine.records import Slot
from gpuslice_placer.engine.table import Table


class Trial:
    """Leaves the hosts exactly as it found them. Trials may nest."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._booked: dict[str, tuple[Host, Slot]] = {}
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for key in reversed(list(self._booked)):
            self.unbook(key)

    def book(self, choice: Choice, need: Need) -> str:
        self._count += 1
        slot = choice.slot(f"trial {id(self)} {self._count}", need)
        choice.host.book(slot)
        self._table.mark(slot.host)
        self._booked[slot.id] = choice.host, slot
        return slot.id

    def book_all(self, choices: list[Choice] | None, ask: Ask) -> list[str]:
        return (
            [self.book(choice, need) for choice, (_, need) in zip(choices, ask.members, strict=True)] if choices else []
        )

    def unbook(self, key: str) -> None:
        host, slot = self._booked.pop(key)
        host.unbook(slot)
        self._table.mark(slot.host)
