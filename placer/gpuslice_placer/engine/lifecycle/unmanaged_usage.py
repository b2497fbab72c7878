"""Accounting for GPU use that has no grant: processes outside any slot, and Slurm's jobs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.demand import BILLION
from gpuslice_placer.engine.model.records import OUTSIDE, SLURM, Interval, Run
from gpuslice_shared.protocol.messages import GpuStatus, Report

_STORE_EVERY_S = 300.0  # A crash of the placer loses at most this much of the metered time.


class _Holder(NamedTuple):
    """Whom a stretch of use is charged to."""

    kind: str  # OUTSIDE or SLURM.
    user: str
    job: str  # The name under which a Slurm job is reported; empty for unmanaged processes.
    model: str  # The model of the GPUs.


class _OpenRun(NamedTuple):
    """A stretch of use that is not stored yet."""

    run: Run  # The use up to the host's last report.
    gpus: float  # The GPUs held at that report. They are charged until the next one.


class UnmanagedUsageMeter:
    """Turns agents' reports of use without a grant into `Run` records, for the accounting reports."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._open: dict[str, dict[_Holder, _OpenRun]] = {}  # By host.

    def apply_report(self, host: Host, report: Report, now: float, elapsed: float) -> None:
        """Charge the use since the host's last report, which was `elapsed` seconds ago in connected time."""
        held = _gpus_held(host, report)
        still_open = {}
        for holder, (run, gpus) in self._open.pop(host.name, {}).items():
            run = _extended(run, holder.model, now, gpus * max(0, elapsed))
            if holder in held and 0 <= now - run.started_at < _STORE_EVERY_S:
                still_open[holder] = _OpenRun(run, held[holder])
            else:
                self._store(run)
        for holder in held.keys() - still_open.keys():
            still_open[holder] = _OpenRun(_empty_run(holder, now), held[holder])
        if still_open:
            self._open[host.name] = still_open

    def close(self, host: Host) -> None:
        """Store the open runs of a host that has gone down, so that nobody is charged for its silence."""
        for run, _ in self._open.pop(host.name, {}).values():
            self._store(run)

    def store_all(self) -> None:
        """Store the use so far, and go on in new runs."""
        for on_host in self._open.values():
            for holder, (run, gpus) in on_host.items():
                self._store(run)
                on_host[holder] = _OpenRun(_empty_run(holder, run.ended_at), gpus)

    def runs(self) -> list[Run]:
        """Return the runs that are not stored yet."""
        return [run for on_host in self._open.values() for run, _ in on_host.values()]

    def _store(self, run: Run) -> None:
        if run.gpu_seconds:
            self._state.changes.runs.append(run)


def _empty_run(holder: _Holder, now: float) -> Run:
    return Run(
        queue=f"({holder.kind})",
        user=holder.user,
        queued_at=now,
        started_at=now,
        ended_at=now,
        gpu_seconds=0.0,
        outcome=holder.kind,
        name=holder.job,
        intervals=(Interval(holder.model, 0.0, 0.0, 0.0),),
    )


def _extended(run: Run, model: str, now: float, gpu_seconds: float) -> Run:
    """Return the run with more use, until `now`. Its one interval has the mean, as memory changes with each report."""
    total = run.gpu_seconds + gpu_seconds
    length = now - run.started_at
    mean_gpus = total / length if length > 0 else 0.0
    return run._replace(ended_at=now, gpu_seconds=total, intervals=(Interval(model, 0.0, length, mean_gpus),))


def _gpus_held(host: Host, report: Report) -> dict[_Holder, float]:
    """Return how many GPUs each holder has. A process counts by its share of the memory, as a time slice does."""
    held = defaultdict[_Holder, float](float)
    for job in report.slurm_jobs:
        for device in filter(None, host.devices_of(job)):
            used = host.by_uuid[device.gpu]
            held[_Holder(SLURM, job.user, job.slot, used.info.model)] += used.charge(device) / BILLION
    for status in report.gpus:
        if gpu := host.by_uuid.get(status.uuid):
            for user, share in unmanaged_shares(gpu, status):
                held[_Holder(OUTSIDE, user, "", gpu.info.model)] += share
    return held


def unmanaged_shares(gpu: Gpu, status: GpuStatus | None) -> Iterator[tuple[str, float]]:
    """Yield the user and the share of the GPU's memory of each unmanaged compute process that is charged for it."""
    if status is None or not status.outside_compute or status.problem or not gpu.usable_mib:
        return
    for process in status.processes:
        is_unmanaged = process.kind == "compute" and not process.slot and not process.exempt
        if is_unmanaged and process.user:
            yield process.user, min(1, (process.memory_mib or 0) / gpu.usable_mib)
