"""Adds the columns and indexes by which ended grants are searched in SQL."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"
_CHUNK = 1000


def upgrade() -> None:
    op.add_column("grants", sa.Column("queue", sa.Text, nullable=False, server_default=""))
    op.add_column("grants", sa.Column("search_terms", sa.Text, nullable=False, server_default=""))
    op.drop_index("ix_grants_name", "grants")
    op.drop_index("ix_grants_ended_at", "grants")
    db = op.get_bind()
    # A live grant needs no values yet, since its row is written again when it ends.
    ended = sa.text("SELECT id, record FROM grants WHERE ended_at IS NOT NULL").execution_options(yield_per=_CHUNK)
    update = sa.text("UPDATE grants SET queue = :queue, search_terms = :search_terms WHERE id = :id")
    with reading_damaged_text(db), db.execute(ended) as result:
        for rows in result.partitions(_CHUNK):
            db.execute(update, [{"id": grant_id, **_columns(record)} for grant_id, record in rows])
    op.create_index("ix_grants_name_created_at", "grants", ["name", "created_at"])
    op.create_index("ix_grants_ended_at_id", "grants", ["ended_at", "id"])


def _columns(record: str) -> dict[str, str]:
    """Return the new columns for a record. A damaged record stays as it is, and gets values that match no filter."""
    try:
        grant = json.loads(record)
        queue = grant["request"].get("queue", "default")
        hosts = dict.fromkeys(slot["host"] for slot in grant.get("slots", ()))
        tags = grant["request"].get("tags", {})
        terms = [["host", host] for host in hosts] + [["tag", *tag] for tag in tags.items()]
        if queue.isprintable():  # A NUL or a lone surrogate could not be stored.
            return {"queue": queue, "search_terms": "".join(f"\n{json.dumps(term)}\n" for term in terms)}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return {"queue": "", "search_terms": ""}


@contextmanager
def reading_damaged_text(db: sa.Connection) -> Iterator[None]:
    """Let SQLite return text that is not UTF-8, at which its driver would fail. PostgreSQL cannot hold such text."""
    if db.dialect.name != "sqlite":
        yield
        return
    driver: Any = db.connection.driver_connection
    before = driver.text_factory
    driver.text_factory = lambda data: data.decode(errors="replace")
    try:
        yield
    finally:
        driver.text_factory = before
