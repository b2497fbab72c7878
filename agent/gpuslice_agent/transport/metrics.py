"""The agent's Prometheus metrics. A figure that the driver does not give is left out."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuslice_agent.agent import Agent
from gpuslice_shared.base.units import MIB
from gpuslice_shared.protocol.messages import Inventory, Report, SlurmJob


class Metrics(Collector):
    """A Prometheus collector that builds its series from a fresh report at each scrape."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._loop = asyncio.get_running_loop()

    async def _read(self) -> tuple[Report, Inventory]:
        return self._agent.report(""), self._agent.inventory.describe()

    def collect(self) -> Iterator[Metric]:
        # This is the server's thread, and only the event loop may read the agent.
        report, inventory = asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(10)
        labels = ["gpu", "uuid"]
        healthy = GaugeMetricFamily("gpuslice_agent_gpu_healthy", "1 while it can take work", labels=labels)
        busy = GaugeMetricFamily("gpuslice_agent_gpu_utilization_ratio", "Share of time with work", labels=labels)
        memory = GaugeMetricFamily("gpuslice_agent_gpu_memory_bytes", "GPU memory", labels=[*labels, "kind"])
        slots = GaugeMetricFamily("gpuslice_agent_slots", "Slots on this host", labels=["state"])
        infos = {info.uuid: info for info in inventory.gpus}
        for status in report.gpus:
            info = infos[status.uuid]
            names = [str(info.index), info.uuid]
            healthy.add_metric(names, status.problem is None)
            if status.utilization is not None:
                busy.add_metric(names, status.utilization / 100)
            outside_mib = None if status.stale else status.outside_mib
            for kind, mib in (("usable", info.usable_mib), ("used", status.used_mib), ("outside", outside_mib)):
                if mib is not None:
                    memory.add_metric([*names, kind], mib * MIB)
        states = Counter(slot.state for slot in report.slots)
        for state in ("preparing", "ready", "failed", "ending"):
            slots.add_metric([state], states[state])
        overruns = self._agent.slots.limiter.overruns
        yield CounterMetricFamily("gpuslice_agent_overruns", "Slots and Slurm jobs that passed their memory", overruns)
        yield from (healthy, busy, memory, slots)
        yield _slurm_jobs(report, {uuid: info.index for uuid, info in infos.items()})


def _slurm_jobs(report: Report, indices: Mapping[str, int]) -> GaugeMetricFamily:
    """The memory that each running Slurm job has and uses. There are no more series than the host has shards."""
    labels = ["slurm_job", "user", "gpu", "kind"]
    jobs = GaugeMetricFamily("gpuslice_agent_slurm_job_memory_bytes", "GPU memory of Slurm's jobs", labels=labels)
    used = Counter[tuple[str | None, str]]()  # MiB by slot id and GPU.
    granted = Counter[tuple[SlurmJob, str]]()  # MiB by job and GPU.
    for status in report.gpus:
        for process in status.processes:
            used[process.slot, status.uuid] += process.memory_mib or 0
    stale = {status.uuid for status in report.gpus if status.stale}
    for job in report.slurm_jobs:
        for device in job.devices:
            granted[job, device.gpu] += device.memory_mib
    for (job, gpu), mib in granted.items():
        names = [job.id, job.user, str(indices.get(gpu, ""))]
        jobs.add_metric([*names, "granted"], mib * MIB)
        if gpu not in stale:
            jobs.add_metric([*names, "used"], used[job.slot, gpu] * MIB)
    return jobs
