"""Adds the users whom an admin has removed."""

import sqlalchemy as sa
from alembic import op

revision = "12"
down_revision = "11"


def upgrade() -> None:
    op.create_table("removed_users", sa.Column("name", sa.Text, primary_key=True))
