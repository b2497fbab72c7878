"""Measures for how long each slot's CPUs have been quiet, so that a job that prepares its data does not count as idle.

There are two sources, and the one that shows more work counts. A cgroup's counter misses nothing inside it, but not
every host has scopes, and a user's own launcher starts processes outside them. /proc covers those: a parent's counters
include the children that it has waited for, so commands that start and end between two samples are seen too.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from math import inf
from typing import NamedTuple

from gpuslice_agent.enforcement.attribution import Attribution
from gpuslice_agent.journal import SlotRecord
from gpuslice_agent.system import containers, scopes
from gpuslice_shared.base import procs
from gpuslice_shared.base.procs import Proc

_BUSY_CPUS = 0.05  # A slot that uses this much of one CPU is working. Heartbeats and an idle notebook use less.
_MAX_NEW_PIDS = 500  # One sample attributes no more processes than this, so that it never stalls the agent.
_FORGET_PIDS_S = 300.0  # After so long without a look, many pids may have passed to other processes.
_USAGE = re.compile(r"^usage_usec (\d+)$", re.MULTILINE)


class _Sample(NamedTuple):
    """A slot's CPU counters at one time, in seconds."""

    at: float
    cgroups: float
    processes: dict[Proc, float]
    busy_at: float = -inf  # The time of the last sample that showed work.
    is_quiet: bool = False  # Whether there is an earlier sample, and no work was done since that.


class CpuActivity:
    """Samples the CPU time of slots. Nothing is journalled, so no slot is quiet for a time when nobody looked."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        self._samples: dict[str, _Sample] = {}  # By slot id.
        self._slot_by_pid: dict[int, str | None] = {}  # Every process on the host, so that each is attributed once.
        self._listed_at = 0.0

    def quiet_seconds(self, slot_id: str, now: float) -> float:
        """Return how long ago the slot's CPUs were last seen busy, or infinity if never. It is 0 until one can tell."""
        sample = self._samples.get(slot_id)
        return now - sample.busy_at if sample and sample.is_quiet else 0

    def sample(self, slots: Collection[SlotRecord], now: float) -> None:
        """Read the counters of these slots, and forget all others. Without slots, this reads nothing."""
        earlier, self._samples = self._samples, {}
        if not slots:
            return
        if now - self._listed_at > _FORGET_PIDS_S:
            self._slot_by_pid = {}
        self._listed_at = now
        marked = self._marked_pids()
        for slot in slots:
            slot_id = slot.spec.id
            pids = {*marked.get(slot_id, ()), *self._family(slot)}
            sample = _Sample(now, _cgroup_seconds(slot), dict(filter(None, map(procs.cpu_seconds, pids))))
            if before := earlier.get(slot_id):
                is_quiet = _seconds_used(before, sample) < _BUSY_CPUS * (now - before.at)
                sample = sample._replace(is_quiet=is_quiet, busy_at=before.busy_at if is_quiet else now)
            self._samples[slot_id] = sample

    def _marked_pids(self) -> dict[str, list[int]]:
        """Return, by slot id, the processes that have a slot's marker. These include those whose parent has exited."""
        alive = procs.pids()
        known = {pid: self._slot_by_pid[pid] for pid in alive if pid in self._slot_by_pid}
        new = [pid for pid in alive if pid not in known]
        self._slot_by_pid = known | self._attribution.slots_of(new[-_MAX_NEW_PIDS:])
        marked: dict[str, list[int]] = {}
        for pid, slot_id in self._slot_by_pid.items():
            if slot_id:
                marked.setdefault(slot_id, []).append(pid)
        return marked

    def _family(self, slot: SlotRecord) -> set[int]:
        """Return the slot's attached and GPU processes with their descendants. They may have joined it at any time."""
        family: set[int] = set()
        for root in (*(process for process, _ in slot.attached), *self._attribution.known_in(slot.spec.id)):
            if root.pid not in family and root.alive():
                family.update([root.pid], procs.descendants(root.pid))
        return family


def _seconds_used(before: _Sample, after: _Sample) -> float:
    """Return the CPU time between two samples. A child that has been waited for counts again, which errs on busy."""
    by_processes = sum(seconds - before.processes.get(process, 0) for process, seconds in after.processes.items())
    return max(by_processes, after.cgroups - before.cgroups)


def _cgroup_seconds(slot: SlotRecord) -> float:
    """Return the CPU time of the slot's scope and containers. Cgroup v2 counts it even without the CPU controller."""
    folders = [f"{scopes.SLICE}/{scopes.unit_of(slot.spec.id)}"] if slot.attached else []
    if slot.contained:
        parent = containers.parent_for(slot.spec.id)
        folders.append(f"{scopes.SLICE}/{parent}" if parent.endswith(".slice") else parent.lstrip("/"))
    microseconds = 0
    for folder in folders:
        for root in (scopes.CGROUPS, scopes.CGROUPS / "unified"):  # The second is where v2 is beside v1.
            with suppress(OSError):
                microseconds += sum(map(int, _USAGE.findall((root / folder / "cpu.stat").read_text())))
    return microseconds / 1e6
