"""How each of the engine's kinds of record is stored. Commits, pruning and repairs all go by this table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from gpuslice_placer.engine.cluster.state import RecordKind
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.records import HostRecord, Service
from gpuslice_placer.engine.model.sweep import Sweep
from gpuslice_placer.store import schema
from gpuslice_placer.store.rows import grant_row, without_nul

BOOKING = TypeAdapter(Booking)
HOST = TypeAdapter(HostRecord)
SERVICE = TypeAdapter(Service)
SWEEP = TypeAdapter(Sweep)


class StoredKind(NamedTuple):
    """The storage of one kind of record."""

    table: sa.Table  # Its primary key is the record's key in the engine. With an `ended_at`, it is history too.
    row: Callable[[str, Any], dict[str, object]]  # Returns the row for a key and its record.
    after_removal: str  # What an admin is told when a repair has removed a damaged row.


def _sweep_row(sweep_id: str, sweep: Sweep) -> dict[str, object]:
    return {
        "id": sweep_id,
        "name": without_nul(sweep.name),
        "user": sweep.user,
        "created_at": sweep.created_at,
        "ended_at": sweep.ended_at,
        "record": SWEEP.dump_json(sweep).decode(),
    }


STORED_KINDS: dict[RecordKind, StoredKind] = {
    "hosts": StoredKind(
        schema.hosts,
        lambda name, host: {"name": name, "record": HOST.dump_json(host).decode()},
        "The host joins again with its next report, without its cordon and its pins.",
    ),
    "grants": StoredKind(
        schema.grants,
        lambda _, grant: grant_row(grant),
        "What it runs becomes a recovered grant. If it was waiting, submit it again.",
    ),
    "services": StoredKind(
        schema.services,
        lambda name, service: {"name": name, "record": SERVICE.dump_json(service, exclude_unset=True).decode()},
        "Apply the service again.",
    ),
    "sweeps": StoredKind(
        schema.sweeps, _sweep_row, "Its jobs go on, and are counted anew. An update of its max_running is lost."
    ),
    "bookings": StoredKind(
        schema.bookings,
        lambda name, booking: {"name": name, "record": BOOKING.dump_json(booking).decode()},
        "Create the booking again. One from the config comes back by itself.",
    ),
}
