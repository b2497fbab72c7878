"""The name of this process's time zone. It is apart from `time_zones.py`, which the engine imports."""

import os
from contextlib import suppress
from pathlib import Path

from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.time_zones import checked_zone


def local_zone() -> str:
    """Return this process's time zone, from `TZ` or else /etc/localtime. As in the C library, a bad one means UTC."""
    setting = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    with suppress(BadInput, OSError, IndexError):
        if not setting.startswith("/"):
            return checked_zone(setting)
        _, is_link, name = os.path.realpath(setting).rpartition("/zoneinfo/")
        # A copy of a zone's file does not have its name, but its last line is the zone's present rule.
        return checked_zone(name if is_link else Path(setting).read_bytes().splitlines()[-1].decode("latin-1"))
    return "UTC"
