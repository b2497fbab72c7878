"""Which slot a process belongs to."""

from collections.abc import Iterable, Mapping, Sequence

from gpuslice_agent.journal import SlotRecord
from gpuslice_shared import procs
from gpuslice_shared.accounts import uid_for
from gpuslice_shared.local import ATTACHED_VARIABLE, SLOT_VARIABLE
from gpuslice_shared.procs import Proc


class Attribution:
    def __init__(self, slots: Mapping[str, SlotRecord]) -> None:
        self._slots = slots
        # Once a process is known it stays so, even if its parent goes, or it has exited and the driver lists it still.
        self._known: dict[int, tuple[Proc, str]] = {}

    def slot_of(self, pid: int) -> str | None:
        """For a process on a GPU: the slot that it was started in, if it is that slot's user's."""
        process = procs.find(pid)
        if (known := self._known.get(pid)) and process in (None, known[0]) and known[1] in self._slots:
            return known[1]
        named = procs.variable(pid, SLOT_VARIABLE)
        slot_id = named if named in self._slots else self._by_descent(pid)
        if not (process and slot_id) or procs.uid_of(pid) != uid_for(self._slots[slot_id].spec.user):
            return None
        self._known[pid] = process, slot_id
        return slot_id

    def keep_only(self, pids: Iterable[int]) -> None:
        self._known = {pid: self._known[pid] for pid in pids if pid in self._known}

    def _by_descent(self, pid: int) -> str | None:
        attached = {process: slot_id for slot_id, slot in self._slots.items() for process, _ in slot.attached}
        while attached and (found := procs.with_parent(pid)):
            if found[0] in attached:
                return attached[found[0]]
            pid = found[1]
        return None


def members(slot: SlotRecord, known: Iterable[Proc], others: Sequence[SlotRecord]) -> set[Proc]:
    """The user's known, attached or marked processes, with their descendants in no other slot."""
    uid, everyone = uid_for(slot.spec.user), procs.everyone()
    supervisors = {process for process, supervises in slot.attached if supervises}
    roots = {*known, *(process for process, _ in slot.attached)}
    earliest = min((process.start for process, _ in slot.attached), default=None)
    found: set[Proc] = set()
    children: dict[int, list[Proc]] = {}
    for process, parent in everyone.values():
        children.setdefault(parent, []).append(process)
        marked = earliest is not None and process.start >= earliest and _is_marked(process, slot)
        if marked or process in roots:
            found.add(process)
    other_ids = {other.spec.id for other in others}
    elsewhere = {process for other in others for process, _ in other.attached}
    found -= elsewhere
    unvisited = list(found)
    while unvisited:
        offspring = set(children.get(unvisited.pop().pid, ())) - found - elsewhere
        offspring = {child for child in offspring if procs.variable(child.pid, SLOT_VARIABLE) not in other_ids}
        found |= offspring
        unvisited += offspring
    return {process for process in found - supervisors if procs.uid_of(process.pid) == uid}


def _is_marked(process: Proc, slot: SlotRecord) -> bool:
    return procs.variable(process.pid, ATTACHED_VARIABLE) == slot.spec.id
