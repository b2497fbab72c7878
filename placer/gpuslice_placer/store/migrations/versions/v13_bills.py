"""Gives each run its GPU time by model, and adds the history of prices."""

import sqlalchemy as sa
from alembic import op

revision = "13"
down_revision = "12"


def upgrade() -> None:
    op.add_column("runs", sa.Column("intervals", sa.Text, nullable=False, server_default="[]"))
    op.create_table(
        "price_lists",
        sa.Column("since", sa.Double, primary_key=True),
        sa.Column("prices", sa.Text, nullable=False),
    )
