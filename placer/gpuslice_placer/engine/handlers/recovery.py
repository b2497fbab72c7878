"""Recovery after the placer starts: loads the stored records, and reconciles them with what the agents run.

The database may be an old backup or empty, and the clock may have been set while the placer was away. So a stored
grant's time limit is not enforced until an agent has verified it, and a slot that no record knows is adopted.
"""

from collections.abc import Mapping, Sequence

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import suspension_reports
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.records import Device, Grant, HostRecord, Service, Slot, replace
from gpuslice_placer.engine.model.sweep import Sweep
from gpuslice_shared.protocol.messages import Extension, Report, SlotSpec, SlotStatus
from gpuslice_shared.spec.request import Request

_CLOCK_NOISE_S = 5.0  # A report may be this old, so a smaller difference does not prove that a clock was set.


def load(
    engine: Engine,
    hosts: Mapping[str, HostRecord],
    grants: Sequence[Grant],
    services: Sequence[Service] = (),
    sweeps: Sequence[Sweep] = (),
    bookings: Sequence[Booking] = (),
) -> None:
    """Fill a new engine with the stored records. Every host is down until its agent reports."""
    for service in services:
        engine.state.put_service(service.name, replace(service, scaled_at=min(service.scaled_at, engine.now)))
    for name, record in hosts.items():
        engine.state.put_host(name, record)
        engine.state.hosts[name].heard_at = engine.timers.connected_time(engine.now)
    for sweep in sweeps:
        engine.state.put_sweep(sweep)
    for booking in sorted(bookings, key=lambda booking: (booking.created_at, booking.name)):
        engine.state.put_booking(booking.name, booking)
    engine.timers.unverified = {grant.id for grant in grants if grant.slots}
    latest = max((max(grant.waits_since, grant.interval_start or grant.started_at or 0) for grant in grants), default=0)
    for grant in map(_without_early_readiness, grants):
        if latest > engine.now:
            # The clock was set back. Unshifted, stored grants would queue behind new ones, and have negative run times.
            grant = _shifted(grant, engine.now - latest)
        engine.lifecycle.restore(grant)
    for sweep in sweeps:  # Loading its jobs has changed the record as if they were new.
        engine.state.put_sweep(replace(sweep, turn_at=min(sweep.turn_at, engine.now)))
    engine.take_changes()  # These records came from the store, so they need not be written to it.


def _without_early_readiness(grant: Grant) -> Grant:
    """Return a preparing grant with its ready slots set back to preparing, and any other grant as it is.

    A gang must not become active on the strength of a member that was ready when a backup was made.
    """
    if grant.state != "preparing":
        return grant
    slots = tuple(replace(slot, state="preparing") if slot.state == "ready" else slot for slot in grant.slots)
    return replace(grant, slots=slots)


def confirm_clock(engine: Engine) -> None:
    """Enforce deadlines and run the services from now on, since the hosts agree with the placer's clock."""
    engine.timers.clock_in_doubt = False
    for grant in engine.state.grants.values():
        if grant.deadline is not None:
            engine.timers.watch(grant, engine.now)
    engine.lifecycle.expire_due()


def verify(engine: Engine, host: Host, report: Report) -> None:
    """Correct the host's unverified grants by its report, and enforce their time limits again."""
    state = engine.state
    unverified = engine.timers.unverified
    for status in report.slots:
        if state.owners.get(status.id) not in unverified or status.id not in host.slots:
            continue
        stored = state.grant_of(status.id)
        grant = stored
        # Nobody can set a host's uptime. If our time less that uptime has changed, our clock was set by as much.
        host_epoch = host.slots[status.id].host_epoch
        if host_epoch is not None and report.uptime is not None:
            jump = engine.now - report.uptime - host_epoch
            if abs(jump) > _CLOCK_NOISE_S:
                grant = _shifted(grant, jump)
        grant = _with_newest_time_limit(grant, status, engine.now)
        if grant is not stored:
            engine.lifecycle.put(grant)
        if grant.state != "preparing":
            engine.timers.mark_verified(grant)
            engine.timers.watch(grant, engine.now)


def _with_newest_time_limit(grant: Grant, status: SlotStatus, now: float) -> Grant:
    """Return the grant with the time limit that its agent remembers, if that was set after the record was stored."""
    extension = status.extension
    if extension is None or extension.revision <= grant.revision:
        return grant
    grant = replace(grant.with_terms(time_limit=extension.time_limit), revision=extension.revision)
    return _with_time_suspended(grant, extension, now)


def _with_time_suspended(grant: Grant, extension: Extension, now: float) -> Grant:
    """Return the grant with all the time for which its agent knows it to have been suspended, up to `now`."""
    started_at = grant.start(now)
    seconds = extension.suspended_seconds
    if extension.suspended_after is not None:
        seconds += max(0.0, now - started_at - extension.suspended_after)
    seconds = min(seconds, max(0.0, now - started_at))
    if grant.suspension:
        return replace(grant, suspended_seconds=seconds, suspension=replace(grant.suspension, since=now))
    unknown_seconds = seconds - grant.suspended_seconds
    if unknown_seconds <= 0:
        return grant
    # The open interval spans those suspensions, and is shortened so that they are not charged.
    charged_since = started_at if grant.interval_start is None else grant.interval_start
    return replace(grant, suspended_seconds=seconds, interval_start=min(now, charged_since + unknown_seconds))


def _shifted(grant: Grant, seconds: float) -> Grant:
    """Return the grant with the times of its past moved by `seconds`. Its earliest start and deadline stay."""

    def moved(time: float | None) -> float | None:
        return None if time is None else time + seconds

    suspension = grant.suspension
    if suspension:
        suspension = replace(suspension, since=suspension.since + seconds, asked_at=moved(suspension.asked_at))
    return replace(
        grant,
        created_at=grant.created_at + seconds,
        requeued_at=moved(grant.requeued_at),
        eligible_at=moved(grant.eligible_at),
        holds=tuple(replace(hold, until=moved(hold.until)) for hold in grant.holds),
        started_at=moved(grant.started_at),
        interval_start=moved(grant.interval_start),
        checkpointed_at=moved(grant.checkpointed_at),
        kill_at=moved(grant.kill_at),
        suspension=suspension,
        resumed_at=moved(grant.resumed_at),
        suspension_failed_at=moved(grant.suspension_failed_at),
        idle=replace(grant.idle, since=grant.idle.since + seconds) if grant.idle else None,
        slots=tuple(replace(slot, host_epoch=moved(slot.host_epoch)) for slot in grant.slots),
    )


def adopt_orphans(engine: Engine, host: Host, report: Report) -> bool:
    """Make a grant of each reported slot that the placer does not know, so that it is counted and can be released.

    Returns False if a slot cannot be adopted yet: it is still being prepared, or its agent has not sent its spec. An
    agent sends the spec once it has a desired state that lacks the slot.
    """
    all_adopted = True
    for status in report.slots:
        if status.state == "ended" or status.id in host.slots or status.id in engine.state.owners:
            continue
        if engine.lifecycle.may_issue_slot_id(status.id):
            continue  # Adopting this id would later let the host speak for another host's slot.
        if status.spec and status.spec.id == status.id and status.state != "preparing":
            _adopt(engine, host, status, status.spec)
        else:
            all_adopted = False
    return all_adopted


def _adopt(engine: Engine, host: Host, status: SlotStatus, spec: SlotSpec) -> None:
    """Store an active or suspended grant, named recovered-ID, whose one slot is the orphan."""
    devices = _known_devices(host, spec)
    slot = Slot(
        id=spec.id,
        host=host.name,
        user=spec.user,
        devices=devices,
        millicores=spec.millicores,
        host_memory_mib=spec.host_memory_mib,
        state="ready",
        uuids=status.uuids if len(status.uuids) == len(devices) else (),
        env=status.env,
        revision=spec.revision,
        max_memory_mib=spec.max_memory_mib,
    )
    # The slot's `gpuslice run` will release a grant id that no longer exists. If the agent is too old to report that
    # process's death, only a ttl can end the grant.
    ttl = "30s" if status.attended else None
    request = Request.parse({"gpus": len(devices), "hosts": [host.name], "ttl": ttl})
    if spec.grace is not None:
        request = request.model_copy(update={"grace": spec.grace})
    if status.phase != "running":
        request = request.model_copy(update={"suspendable": True})
    grant = engine.lifecycle.new_grant(request, spec.user)
    grant = replace(
        grant,
        name=f"recovered-{grant.id}",
        revision=spec.extension.revision if spec.extension else 0,
        state="active",
        slots=(slot,),
        started_at=engine.now,
    )
    grant = engine.lifecycle.restore(grant)
    if status.phase != "running":
        suspension_reports.catch_up(engine, grant, status)


def _known_devices(host: Host, spec: SlotSpec) -> tuple[Device, ...]:
    """Return the spec's devices, but for those whose GPU or found MIG instance the host no longer has."""
    devices = []
    for wanted in spec.devices:
        gpu = host.by_uuid.get(wanted.gpu)
        if gpu is None:
            continue
        fixed = next((instance for instance in gpu.found if instance.uuid and instance.uuid == wanted.fixed), None)
        if wanted.fixed and not fixed:
            continue
        devices.append(
            Device(
                gpu=gpu.uuid,
                index=gpu.info.index,
                isolation=wanted.isolation,
                memory_mib=wanted.memory_mib,
                compute=wanted.compute,
                placement=wanted.placement,
                fixed=fixed,
            )
        )
    return tuple(devices)
