"""Adds the time series of grants' use, and of the fleet's use and its queues' waits."""

import sqlalchemy as sa
from alembic import op

revision = "15"
down_revision = "14"


def upgrade() -> None:
    for table in ("grant_series", "fleet_series"):
        op.create_table(
            table,
            sa.Column("name", sa.Text, primary_key=True),
            sa.Column("saved_at", sa.Double, nullable=False, index=True),
            sa.Column("buckets", sa.LargeBinary, nullable=False),
        )
