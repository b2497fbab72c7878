"""Views of holders. A holder is a grant or a Slurm job that has devices, with its tags and its time without work."""

from collections.abc import Iterable, Iterator

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.handlers import idle
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.views import waste
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.pacer import Steps, mapped
from gpuslice_shared.protocol.messages import SlurmJob, Use


def holders(state: State, hosts: Iterable[Host]) -> Steps[list[View]]:
    """Return a message `Holder` for each grant and Slurm job on the hosts. A gang has only one."""
    grants: dict[str, Grant] = {}
    jobs: dict[str, View] = {}
    for host in hosts:
        grants |= {grant.id: grant for grant in grants_on(state, host)}
        for job in _slurm_jobs(host):
            jobs[job.slot] = {"name": job.slot, "user": job.user, "idle_seconds": _job_idle_seconds(host, job)}
        yield

    def view(grant: Grant) -> View:
        names = {"name": grant.name, "user": grant.user, "grant_id": grant.id}
        return names | {"tags": grant.request.tags, "idle_seconds": _idle_seconds(state, grant)}

    return [*(yield from mapped(view, grants.values())), *jobs.values()]


def grants_on(state: State, host: Host) -> Iterator[Grant]:
    """Yield the grant of each of the host's slots."""
    return (state.grant_of(slot_id) for slot_id in host.slots if slot_id in state.owners)


def has_idle_holder(state: State, host: Host) -> bool:
    """Whether any grant or Slurm job on the host is idle."""
    # A grant is idle only if each of its slots is, so most grants are ruled out by their slot on this host.
    suspects = (slot_id for slot_id in host.slots if slot_id in state.owners and _is_idle(host.use_of(slot_id)))
    if any(_idle_seconds(state, state.grant_of(slot_id)) for slot_id in suspects):
        return True
    return any(_job_idle_seconds(host, job) for job in _slurm_jobs(host))


def _slurm_jobs(host: Host) -> Iterable[SlurmJob]:
    return host.report.slurm_jobs if host.report else ()


def _is_idle(use: Use | None) -> bool:
    return use is not None and use.idle_seconds >= waste.IDLE_S


def _idle_seconds(state: State, grant: Grant) -> int | None:
    """Return for how long the grant has been idle, or None if the waste report would not call it so."""
    uses = idle.measured(state, grant)
    return idle.idle_seconds(uses) if waste.is_idle(grant, uses) else None


def _job_idle_seconds(host: Host, job: SlurmJob) -> int | None:
    return job.use.idle_seconds if host.up and job.use and _is_idle(job.use) else None
