"""The look-ups of sweeps that several commands share. A placer of release 0.3.0 knows none, and so finds none."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from gpuslice import _models
from gpuslice._models import Grant
from gpuslice._operations import Unsupported
from gpuslice._sync import Client
from gpuslice_shared.base.errors import Conflict, NotFound
from gpuslice_shared.base.sweeps import NAME_TAG


def sweep_meant(client: Client, name: str) -> _models.Sweep | None:
    """Return the sweep of that name, or None if there is none or the name rather means a grant.

    If both have the name, the caller's own wins. Then a live one does, the grant first; and otherwise the newer.
    """
    try:
        sweep = client.sweep(name)
    except (NotFound, Unsupported):
        return None
    except Conflict:  # Several others have a sweep of that name, which matters only if no grant has it.
        with suppress(NotFound):
            client.get(name)
            return None
        raise
    try:
        grant = client.get(name)
    except (NotFound, Conflict):
        return sweep
    user = client.info().user
    sweep_rank = sweep.user == user, sweep.ended_at is None, sweep.ended_at is not None and sweep.created_at
    grant_rank = grant.user == user, grant.live, not grant.live and grant.created_at
    return sweep if sweep_rank > grant_rank else None


def sweeps_of(client: Client, grants: Sequence[Grant]) -> list[_models.Sweep]:
    """Return the records of the sweeps that these grants may be jobs of."""
    jobs = [grant for grant in grants if NAME_TAG in grant.tags]
    if jobs:
        with suppress(Unsupported):
            return client.sweeps(ended_since=min((job.ended_at for job in jobs if job.ended_at), default=None))
    return []
