"""Adds the service to the runs of replicas. Earlier runs get none, since any grant may be named like a replica."""

import sqlalchemy as sa
from alembic import op

revision = "16"
down_revision = "15"


def upgrade() -> None:
    op.add_column("runs", sa.Column("service", sa.Text, nullable=False, server_default=""))
