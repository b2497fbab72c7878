"""The warnings that go with an answer while the placer cannot hear its hosts, or cannot store what it decides."""

from collections.abc import Collection, Iterable

from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.views import freshness
from gpuslice_placer.views.grants import View
from gpuslice_placer.views.totals import host_totals
from gpuslice_placer.writer.pacer import Steps
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.units import format_duration, some

CODES = ("broker_silent", "database_unwritable", "hosts_overdue", "hosts_unheard", "hosts_down", "gpus_unread")
_MAX_NAMED = 3


def fleet_warnings(writer: Writer) -> Steps[list[View]]:
    """Return the warnings for an answer about the whole fleet, as messages `Reason`.

    A host that is both down and cordoned gets none, since an admin has taken it out of service.
    """
    hosts = []
    unread: list[Gpu] = []
    for host in list(writer.engine.state.hosts.values()):
        if host.up and "unknown" in host_totals(host).freshness:
            unread += filter(freshness.is_unread, host.gpus)
        if host.up or not host.record.cordoned:
            hosts.append(host)
        yield
    return _warnings(writer, hosts, unread)


def grant_warnings(writer: Writer, grant: Grant) -> list[View]:
    """Return the warnings that bear on a grant: the placer's own, and those of the hosts and GPUs that it holds."""
    if not grant.live:
        return []
    state = writer.engine.state
    names = {slot.host for slot in grant.slots if slot.holds_resources}
    unread = [gpu for gpu in freshness.gpus_of(state, grant) if gpu.host.up and freshness.is_unread(gpu)]
    return _warnings(writer, [state.hosts[name] for name in names if name in state.hosts], dict.fromkeys(unread))


def _warnings(writer: Writer, hosts: Collection[Host], unread: Collection[Gpu]) -> list[View]:
    now = writer.clock.now()
    messages = {}
    if writer.clock.cut_off:
        messages["broker_silent"] = (
            f"The placer has not heard its broker for {_duration(writer.clock.cut_off_for)}. "
            "Running work goes on, but nothing can start, and no figure of the hosts is live."
        )
    elif overdue := [host for host in hosts if host.up and host.overdue]:
        messages["hosts_overdue"] = f"Figures are old on hosts whose reports are overdue: {_last_heard(overdue, now)}."
    if writer.store_problem:
        messages["database_unwritable"] = f"No grant can start or end, since {writer.store_problem}."
    if unheard := sorted(host.name for host in hosts if not host.up and host.reported_at is None):
        messages["hosts_unheard"] = (
            "GPU use is unknown on hosts that have not reported since the placer started "
            f"{_duration(now - writer.started_at)} ago: {some(unheard, _MAX_NAMED)}."
        )
    if down := [host for host in hosts if not host.up and host.reported_at is not None]:
        messages["hosts_down"] = f"GPU use is unknown on hosts that are down: {_last_heard(down, now)}."
    if unread:
        names = [
            f"{gpu.host.name} GPU {gpu.info.index}{_ago('read', freshness.last_read_at(gpu), now)}" for gpu in unread
        ]
        messages["gpus_unread"] = f"GPU use is unknown where the driver gives no figures: {some(names, _MAX_NAMED)}."
    return [{"code": code, "message": message} for code, message in messages.items()]


def _last_heard(hosts: Iterable[Host], now: float) -> str:
    """Return a few of the hosts, as in "a (last heard 12s ago), b (last heard 3m ago)"."""
    return some(sorted(host.name + _ago("heard", host.reported_at, now) for host in hosts), _MAX_NAMED)


def _ago(verb: str, at: float | None, now: float) -> str:
    return "" if at is None else f" (last {verb} {_duration(now - at)} ago)"


def _duration(seconds: float) -> str:
    return format_duration(max(0, round(seconds)))
