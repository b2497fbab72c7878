"""Hosts going up and down, and being cordoned, drained and removed. `cordons.py` has the admins' commands."""

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import Grant, Reason, replace
from gpuslice_shared.base.errors import Blocked, NotFound
from gpuslice_shared.base.units import format_duration

_LATE_REPORT_S = 3.0  # A report that is this late is overdue.
_USUAL_HEARTBEAT_S = 5.0  # An agent of release 0.3.0 does not tell its own.


def host_named(engine: Engine, name: str) -> Host:
    """Return the host, or raise NotFound."""
    if name not in engine.state.hosts:
        raise NotFound(f"host: no host is named {name!r}")
    return engine.state.hosts[name]


def grants_on(engine: Engine, host: Host) -> list[Grant]:
    """Return each grant that has a slot on the host, once. Abandoned slots have no grant."""
    state = engine.state
    grant_ids = dict.fromkeys(state.owners[slot_id] for slot_id in host.slots if slot_id in state.owners)
    return [state.grants[grant_id] for grant_id in grant_ids]


def mark_up(engine: Engine, host: Host) -> None:
    """Open a host to work. Its grants' ttls start afresh, since their holders may have been cut off with it."""
    if host.up:
        return
    host.up = True
    for grant in grants_on(engine, host):
        engine.lifecycle.renew(grant)
        engine.state.mark_grant_dirty(grant.id)
    engine.state.mark_host_dirty(host, freed=True)
    engine.state.changes.hosts_to_publish.add(host.name)


def mark_down(engine: Engine, host: Host) -> None:
    """Close a host to work, and give up the placements and nominations that wait for it.

    Grants that have started keep their slots, since silence does not prove that their processes are gone.
    """
    engine.unmanaged_usage.close(host)
    if host.up:
        host.up = False
        engine.state.mark_host_dirty(host)
        engine.state.changes.hosts_to_publish.add(host.name)
        engine.state.mark_grants_dirty(grant.id for grant in grants_on(engine, host))
    for grant in grants_on(engine, host):
        # An unverified grant may come from a backup that shows it as preparing, and yet have run for days.
        if grant.state == "preparing" and grant.id not in engine.timers.unverified:
            engine.lifecycle.place_again(grant)
    for grant_id in {grant.id for _, grant in engine.state.nominations.get(host.name, {}).values()}:
        engine.lifecycle.withdraw_nomination(engine.state.grants[grant_id])


def mark_silent(engine: Engine, timeout: float, lost_after: float | None = None) -> None:
    """Mark down the hosts that have been silent for `timeout` seconds. After `lost_after`, their slots are lost."""
    now = engine.timers.connected_time(engine.now)
    hosts = engine.state.hosts
    silent = [name for name, host in hosts.items() if now - host.heard_at > timeout]
    for name in silent:
        mark_down(engine, hosts[name])
        host = hosts[name]  # It is a new object if a slot has just been abandoned on it.
        if lost_after and host.slots and now - host.heard_at > lost_after:
            lose_slots(engine, host, f"Host {name} was silent for {format_duration(lost_after)}.")


def mark_overdue(engine: Engine, *, cut_off: bool) -> None:
    """Mark the hosts whose reports are late, which is all of them while the placer is `cut_off` from its brokers.

    This only makes their figures count as old. So unlike `mark_silent`, it counts the placer's own outages too.
    """
    for host in engine.state.hosts.values():
        if host.overdue or not host.up or host.report is None or host.reported_at is None:
            continue
        due_at = host.reported_at + (host.report.heartbeat or _USUAL_HEARTBEAT_S)
        if cut_off or engine.now > due_at + _LATE_REPORT_S:
            host.overdue = True
            engine.state.changes.hosts_to_publish.add(host.name)


def note_report(engine: Engine, host: Host) -> None:
    """Note that the host has just reported, so that its figures count as live."""
    host.reported_at = engine.now
    if host.overdue:
        host.overdue = False
        engine.state.changes.hosts_to_publish.add(host.name)


def await_reports(engine: Engine) -> None:
    """Give each host that is up its whole time-out again, so that its agent can reconnect after a broker's outage."""
    for host in engine.state.hosts.values():
        if host.up:
            host.heard_at = engine.timers.connected_time(engine.now)


def cordon(engine: Engine, name: str, cordoned: bool, *, draining: bool = False) -> None:
    """Keep new work off the host, or allow it again. Cordoning does not call off a drain, but uncordoning does."""
    record = host_named(engine, name).record
    draining = cordoned and (draining or record.draining)
    engine.state.put_host(name, replace(record, cordoned=cordoned, draining=draining))


def drain(engine: Engine, name: str, *, force: bool) -> None:
    """Cordon the host, and have its replicas replaced. With `force`, also stop every grant that runs on it."""
    cordon(engine, name, True, draining=True)
    if force:
        engine.drains.force(name)


def remove(engine: Engine, name: str) -> None:
    """Forget a host that is down. Its slots are lost."""
    host = host_named(engine, name)
    if host.up:
        raise Blocked(f"host {name} is up, and would join again at once; drain it and stop its agent first")
    lose_slots(engine, host, f"An admin removed host {name}.")
    engine.state.put_host(name, None)


def lose_slots(engine: Engine, host: Host, cause: str) -> None:
    """Count all the host's slots as ended, without its agent's word.

    An active or suspended grant that ran there ends as lost, and one that was being prepared is placed again.
    """
    name = host.name
    # No agent will verify these grants now, and `mark_down` places only verified ones again.
    for grant in grants_on(engine, host):
        if grant.state == "preparing":
            engine.timers.mark_verified(grant)
    mark_down(engine, host)
    for grant in grants_on(engine, engine.state.hosts[name]):
        # A gang whose member here has finished already is not lost with the host.
        if grant.under_way and any(slot.host == name and slot.state == "ready" for slot in grant.slots):
            engine.lifecycle.end(grant, "lost", Reason("lost", cause))
    engine.lifecycle.confirm([replace(slot, state="ended") for slot in engine.state.hosts[name].slots.values()])
