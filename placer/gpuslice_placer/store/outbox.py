"""The rows of the notifications that wait to be sent, and of the alerts that admins have been told of."""

import json
import logging
from collections.abc import Collection

import sqlalchemy as sa
from pydantic import TypeAdapter

from gpuslice_placer.engine.model.notifications import Notification, OutboxEntry
from gpuslice_placer.store.schema import alerts, outbox

log = logging.getLogger(__name__)


def insert(db: sa.Connection, entries: Collection[OutboxEntry], raised: Collection[str]) -> None:
    """Add entries to the outbox, and note the alerts that have been raised."""
    rows = [
        {"id": entry.id, "destination": entry.destination, "record": json.dumps(entry.notification._asdict())}
        for entry in entries
    ]
    if rows:
        db.execute(outbox.insert(), rows)
    if raised:
        delete(db, (), raised)
        db.execute(alerts.insert(), [{"name": name} for name in raised])


def delete(db: sa.Connection, entry_ids: Collection[str], cleared: Collection[str]) -> None:
    """Delete entries from the outbox, and forget the alerts that have cleared."""
    for column, keys in ((outbox.c.id, entry_ids), (alerts.c.name, cleared)):
        if keys:
            db.execute(column.table.delete().where(column == sa.bindparam("key")), [{"key": key} for key in keys])


def read(db: sa.Connection) -> tuple[list[OutboxEntry], list[str]]:
    """Return the outbox, oldest first, and the raised alerts. A damaged entry is deleted, since no work needs it."""
    entries = []
    if rows := db.execute(sa.select(outbox).order_by(outbox.c.id)).all():
        adapter = TypeAdapter(Notification)
        for entry_id, destination, record in rows:
            try:
                entries.append(OutboxEntry(entry_id, destination, adapter.validate_python(json.loads(record))))
            except (ValueError, TypeError):
                log.warning("a stored notification is damaged, and is dropped")
                delete(db, [entry_id], ())
    return entries, [name for name in db.scalars(sa.select(alerts.c.name)) if isinstance(name, str)]
