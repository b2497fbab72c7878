"""Alerts: the lasting conditions of hosts and GPUs that admins can hear of, once each."""

from collections.abc import Collection, Iterable, Iterator

from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.notifications import Event, Notification
from gpuslice_placer.writer.pacer import Steps
from gpuslice_shared.base.units import format_duration
from gpuslice_shared.protocol import unmanaged

CLEAR_AFTER_S = 600.0  # A condition that returns within this time is the same alert, so a flapping host is one message.


class Alerts:
    """The alerts that have been raised and have not cleared. A name begins with its host's name and a space."""

    def __init__(self, raised: Iterable[str], now: float, host_timeout: float) -> None:
        self._seen_at = dict.fromkeys(raised, now)
        self._host_timeout = host_timeout

    def look(self, engine: Engine, events: Collection[Event]) -> Steps[list[Notification]]:
        """Return a notification for each present condition that has not been raised. Each host is one step."""
        new = []
        for host_name in list(engine.state.hosts):
            yield
            host = engine.state.hosts.get(host_name)  # Events between the steps may replace or remove it.
            for notification in self._conditions(engine, host) if host else ():
                if notification.alert in self._seen_at:
                    self._seen_at[notification.alert] = engine.now
                elif notification.event in events:
                    new.append(notification)
        # Nothing is known of a silent host's GPUs, so their alerts stand.
        for name in self._seen_at:
            owner = engine.state.hosts.get(name.partition(" ")[0])
            if owner and not owner.up:
                self._seen_at[name] = engine.now
        return new

    def note_raised(self, names: Iterable[str], now: float) -> None:
        """Note alerts whose notifications have been stored."""
        self._seen_at |= dict.fromkeys(names, now)

    def take_cleared(self, now: float) -> list[str]:
        """Forget the alerts whose conditions have been gone for long enough, and return their names."""
        cleared = [name for name, seen_at in self._seen_at.items() if now - seen_at > CLEAR_AFTER_S]
        for name in cleared:
            del self._seen_at[name]
        return cleared

    def _conditions(self, engine: Engine, host: Host) -> Iterator[Notification]:
        if host.up:
            for gpu in host.gpus:
                yield from _gpu_conditions(gpu, engine.now)
            return
        # Every host is down when a placer starts, and this clock stands still while the broker is away.
        silent_for = engine.timers.connected_time(engine.now) - host.heard_at
        if silent_for > self._host_timeout:
            body = (
                f"The agent of {host.name} has been silent for {format_duration(round(silent_for))}. "
                f"The host takes no new work. Slots on it: {len(host.slots)}."
            )
            yield Notification("host_down", engine.now, f"Host {host.name} is down", body, alert=f"{host.name} down")


def _gpu_conditions(gpu: Gpu, now: float) -> Iterator[Notification]:
    status = gpu.status
    problem = None if gpu.resetting else gpu.outage
    if status and not gpu.outage:
        faults = (f"its MIG instance {each.profile}: {each.problem}" for each in status.instances if each.problem)
        problem = next(faults, None)
    if problem:
        yield _gpu_alert("unhealthy", gpu, now, "is unhealthy", f"is unhealthy: {problem}")
    if status and status.outside_compute:
        processes = [each for each in status.processes if each.kind == "compute" and not each.slot]
        # An agent in a container may see the use of a GPU, but not the processes.
        users = {each.user or "" for each in processes if not each.exempt} if processes else {""}
        for user in sorted(users):
            theirs = tuple(each for each in processes if (each.user or "") == user and not each.exempt)
            who = unmanaged.named(status.model_copy(update={"processes": theirs})) or "the driver lists no process"
            alert = _gpu_alert("outside", gpu, now, "is used outside any grant", f"is used outside any grant: {who}")
            yield alert._replace(alert=f"{alert.alert} {user!a}")


def _gpu_alert(event: Event, gpu: Gpu, now: float, subject: str, body: str) -> Notification:
    """Return a notification about a GPU. `subject` and `body` each finish a sentence that begins with its name."""
    name = f"GPU {gpu.info.index} of {gpu.host.name}"
    body = f"{name} ({gpu.info.model}, {gpu.uuid}) {body.rstrip('.')}."
    return Notification(event, now, f"{name} {subject}", body, alert=f"{gpu.host.name} {event} {gpu.uuid}")
