"""The look-ups of sweeps that several commands share. A placer of release 0.3.0 knows none, and so finds none."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from gpuslice import _models
from gpuslice._models import Grant
from gpuslice._operations import Unsupported
from gpuslice._sync import Client
from gpuslice_launcher.detached.sweep import look_up
from gpuslice_shared.base.errors import Conflict
from gpuslice_shared.base.namesakes import meant_by
from gpuslice_shared.base.sweeps import NAME_TAG


def sweep_meant(client: Client, name: str) -> _models.Sweep | None:
    """Return the sweep of that name, or None if there is none or the name rather means a grant."""
    sweep = look_up(client.sweep, name)
    if sweep is None:
        return None
    found: list[Grant | _models.Sweep | Conflict | None] = [look_up(client.get, name), sweep]
    meant = meant_by(client.info().user, name, found)
    return meant if isinstance(meant, _models.Sweep) else None


def sweeps_of(client: Client, grants: Sequence[Grant]) -> list[_models.Sweep]:
    """Return the records of the sweeps that these grants may be jobs of."""
    jobs = [grant for grant in grants if NAME_TAG in grant.tags]
    if jobs:
        with suppress(Unsupported):
            return client.sweeps(ended_since=min((job.ended_at for job in jobs if job.ended_at), default=None))
    return []
