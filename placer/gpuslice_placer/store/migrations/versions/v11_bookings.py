"""Adds the bookings."""

import sqlalchemy as sa
from alembic import op

revision = "11"
down_revision = "10"


def upgrade() -> None:
    op.create_table(
        "bookings", sa.Column("name", sa.Text, primary_key=True), sa.Column("record", sa.Text, nullable=False)
    )
