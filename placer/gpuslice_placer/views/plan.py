"""The view of the day plan."""

from collections.abc import Iterator, Sequence

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.records import Grant, Slot
from gpuslice_placer.views.bookings import plan_blocks
from gpuslice_placer.views.grants import View, reason_view
from gpuslice_placer.writer.pacer import Steps, at_once
from gpuslice_shared.base.units import DAY


def plan_view(engine: Engine) -> View:
    """Return what `plan_in_steps` does for the whole fleet, without a pause. Replay prints it, so it has no ids."""
    view = at_once(plan_in_steps(engine, list(engine.state.grants.values())))
    for entry in (*view["blocks"], *view["left_out"]):
        del entry["grant_id"]
    return view


def plan_in_steps(engine: Engine, grants: Sequence[Grant], names: Sequence[str] | None = None) -> Steps[View]:
    """Return what the named hosts, or all, are expected to run in the next 24 hours.

    The blocks are of running work, of the replicas that services' curves will add, and of planned jobs. Bookings
    have blocks of their own, since a client of 0.3.0 fails on a kind of block that it does not know.
    """
    engine.scheduler.sync()
    state = engine.state
    calendar = engine.calendar
    now = engine.now
    hosts = {
        name: state.hosts[name] for name in (sorted(state.hosts) if names is None else names) if name in state.hosts
    }
    # The plan may be replaced between two steps, so its parts are taken now.
    pending, left_out = dict(calendar.planned_jobs.pending), dict(calendar.planned_jobs.left_out)
    planned = sorted(calendar.planned_jobs.reservations(), key=lambda reservation: reservation.starts_at)
    replicas = [(replica, calendar.curves.end_of(replica)) for replica in calendar.curves.forecast.replicas]
    shortfalls = dict(calendar.curves.forecast.shortfalls)

    def blocks(
        name: str, grant_id: str | None, kind: str, slots: tuple[Slot, ...], start: float, end: float
    ) -> Iterator[View]:
        """Yield a block of the chart for each of the slots that holds GPUs on a host that is shown."""
        for slot in slots:
            if slot.devices and slot.holds_resources and slot.host in hosts:
                yield {
                    "name": name,
                    "grant_id": grant_id,
                    "kind": kind,
                    "host": slot.host,
                    "gpus": [device.index for device in slot.devices],
                    "start": max(now, start),
                    "end": min(now + DAY, end),
                }

    shown: list[View] = []
    for grant in grants:
        name, kind = (grant.replica.service, "service") if grant.replica else (grant.name, "running")
        for slot in grant.slots:
            if slot.host in hosts:
                shown += blocks(name, grant.id, kind, (slot,), now, engine.scheduler.accounts.expected_end(slot, now))
        yield
    for replica, end in replicas:
        shown += blocks(replica.entry.grant.name, None, "service", replica.slots, replica.start, end)
        yield
    for reservation in planned:
        job = reservation.grant
        end = max(now, reservation.starts_at) + (job.request.time_limit or DAY)
        shown += blocks(job.name, job.id, "planned", reservation.slots, reservation.starts_at, end)
        yield
    booked: list[View] = []
    for booking in list(state.bookings.values()):
        booked += (block for block in plan_blocks(state, booking, now, now + DAY) if block["host"] in hosts)
        yield
    unplanned = []
    for key, why in left_out.items():
        if not calendar.planned_jobs.is_beyond_horizon(pending[key]):
            job = pending[key].grant
            unplanned.append({"name": job.name, "grant_id": job.id, "reason": reason_view(why)})
        yield
    return {
        "planning": engine.config.planning.enabled,
        "at": now,
        "hosts": [{"name": name, "gpus": [g.info.index for g in host.gpus]} for name, host in hosts.items()],
        "blocks": shown,
        **({"bookings": booked} if booked else {}),
        "left_out": unplanned,
        "shortfall": [
            {"service": name, "at": max(now, at), "replicas": count} for (name, at), count in shortfalls.items()
        ],
    }
