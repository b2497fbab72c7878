"""One page of the fleet, for the dashboard and `top`. Only the rows on that page are built in full."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.scheduler.listed_reasons import ListedReasons
from gpuslice_placer.views import holdings
from gpuslice_placer.views.grants import View, grant_view, host_view, oldest_first
from gpuslice_placer.views.plan import plan_in_steps
from gpuslice_placer.views.queues import queues_in_steps
from gpuslice_placer.views.services import service_views
from gpuslice_placer.writer.pacer import Steps, filtered, mapped
from gpuslice_shared.spec.fields import AnyCase, InputModel, Text

T = TypeVar("T")
GPU_STATES = ("free", "in_use", "unhealthy", "closed", "slurm")


class Query(InputModel):
    """Which page of which list a client wants."""

    part: Annotated[Literal["hosts", "queues", "waiting", "services", "plan", "noisy"], AnyCase] = "hosts"
    filter: Text = ""
    offset: Annotated[int, Field(ge=0, le=10**9)] = 0
    limit: Annotated[int, Field(ge=1, le=200)] = 24

    def matches(self, texts: Iterable[str | None]) -> bool:
        """Whether each word of the filter occurs in one of the texts, in any letter case."""
        words = self.filter.casefold().split()
        joined = " ".join(filter(None, texts)).casefold() if words else ""
        return all(word in joined for word in words)


def gpu_state(gpu: Gpu) -> str:
    """Return which of `GPU_STATES` a GPU is in. It is `closed` if its host is down, or is idle and takes no work."""
    if gpu.problem or gpu.uuid in gpu.host.duplicate_gpus or gpu.uuid in gpu.host.backed_off:
        return "unhealthy" if gpu.host.up else "closed"
    if gpu.withheld:
        return "slurm"
    if not gpu.host.up:
        return "closed"
    if gpu.devices or gpu.outside_compute:
        return "in_use"
    return "closed" if gpu.cordoned or filters.check_schedulable(gpu.host) else "free"


def totals(state: State) -> Steps[View]:
    """Return the fleet's sums for the head of every page. Memory counts only on hosts that are up."""
    waiting = sum(state.pending_by_user.values())
    hosts = list(state.hosts.values())
    view: View = {
        "hosts": len(hosts),
        "hosts_down": sum(not host.up for host in hosts),
        "simulated": any(host.inventory.simulated for host in hosts),
        "grants": len(state.grants) - waiting,
        "waiting": waiting,
    }
    gpus = Counter[str]()
    usable = granted = used = 0
    for host in hosts:
        gpus.update(map(gpu_state, host.gpus))
        if host.up:
            slurm_jobs = host.report.slurm_jobs if host.report else ()
            usable += sum(gpu.usable_mib for gpu in host.gpus)
            granted += sum(gpu.granted_mib for gpu in host.gpus)
            granted += sum(device.memory_mib for job in slurm_jobs for device in job.devices)
            used += sum(gpu.status.used_mib or 0 for gpu in host.gpus if gpu.status)
        yield
    return view | {"gpus": gpus, "usable_mib": usable, "granted_mib": granted, "used_mib": used}


def overview(engine: Engine, grants: list[Grant], query: Query) -> Steps[View]:
    """Return the page that the query asks for, with the fleet's totals. `grants` are the live ones."""
    state = engine.state
    view: View = {}

    def page(matching: Sequence[T]) -> Sequence[T]:
        """Return the page's rows, and note its position in the view. An offset past the end gives the last page."""
        offset = query.offset if query.offset < len(matching) else max(0, len(matching) - query.limit)
        view.update(matching=len(matching), offset=offset)
        return matching[offset : offset + query.limit]

    if query.part in ("hosts", "plan"):
        hosts = page(
            (yield from filtered(lambda host: query.matches(_host_words(state, host)), _hosts_in_order(state)))
        )
        if query.part == "plan":
            view["plan"] = yield from plan_in_steps(engine, grants, [host.name for host in hosts])
        else:
            view |= {"hosts": [], "holdings": []}
            for host in hosts:
                view["hosts"].append(host_view(host))
                view["holdings"] += holdings.holdings(state, host)
                yield
    elif query.part == "waiting":
        pending = yield from filtered(lambda g: g.state == "pending" and query.matches(_grant_words(g)), grants)
        shown = page((yield from oldest_first(pending)))
        reasons = ListedReasons(engine.scheduler, len(shown))
        view["waiting"] = yield from mapped(lambda grant: grant_view(state, reasons.with_reason(grant)), shown)
    elif query.part == "queues":
        queues = (yield from queues_in_steps(engine))["queues"]
        queues = yield from filtered(lambda q: query.matches([q["name"], *(u["name"] for u in q["users"])]), queues)
        view["queues"] = list(page(queues))
    elif query.part == "services":
        services = [s for name, s in sorted(state.services.items()) if query.matches([name, s.user, s.spec.model])]
        # A spec's `env` may hold secrets, and a dashboard is often on public display.
        view["services"] = [each | {"spec": {}} for each in (yield from service_views(engine, page(services)))]
    else:
        noisy = yield from holdings.noisy(state)
        view["holdings"] = page([e for e in noisy if query.matches([e["name"], e["user"], e["host"]])])
    return view | {"at": engine.now, "totals": (yield from totals(state))}


def _hosts_in_order(state: State) -> list[Host]:
    """Return the hosts by name, with n2 before n10."""
    return sorted(state.hosts.values(), key=lambda host: (host.name.rstrip("0123456789"), len(host.name), host.name))


def _grant_words(grant: Grant) -> Iterable[str | None]:
    """Return the texts by which a filter finds a grant."""
    return grant.name, grant.user, grant.request.queue, grant.reason.code if grant.reason else None


def _host_words(state: State, host: Host) -> Iterable[str | None]:
    """Yield the texts by which a filter finds a host, including those of the work on it."""
    yield host.name
    yield "up" if host.up else "down"
    if host.record.cordoned or host.record.cordoned_gpus:
        yield "cordoned"
    yield from (f"{key}={value}" for key, value in host.labels.items())
    yield from {word for gpu in host.gpus for word in (gpu.info.model, gpu.mode, gpu_state(gpu))}
    for slot_id in host.slots.keys() & state.owners.keys():
        yield from _grant_words(state.grant_of(slot_id))
    if host.report:
        for job in host.report.slurm_jobs:
            yield from (job.slot, job.user)
