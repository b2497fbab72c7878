"""Adds the column by which ended grants are searched for their result."""

import sqlalchemy as sa
from alembic import op

from gpuslice_placer.store.history import parse_grant
from gpuslice_placer.store.migrations.versions.v6_history_search import reading_damaged_text
from gpuslice_shared.base.errors import Error

revision = "8"
down_revision = "7"
_CHUNK = 1000


def upgrade() -> None:
    op.add_column("grants", sa.Column("result", sa.Text, nullable=False, server_default=""))
    db = op.get_bind()
    ended = sa.text("SELECT id, record FROM grants WHERE ended_at IS NOT NULL").execution_options(yield_per=_CHUNK)
    update = sa.text("UPDATE grants SET result = :result WHERE id = :id")
    with reading_damaged_text(db), db.execute(ended) as result:
        for rows in result.partitions(_CHUNK):
            db.execute(update, [{"id": grant_id, "result": _result(grant_id, record)} for grant_id, record in rows])


def _result(grant_id: str, record: str) -> str:
    """Return the result that a reader derives from the record. A damaged record gets one that matches no filter."""
    try:
        return parse_grant(grant_id, record).result or ""
    except Error:
        return ""
