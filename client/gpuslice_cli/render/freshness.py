"""The words with which the terminal marks figures that are old or unknown."""

from gpuslice._models import Gpu, Host
from gpuslice_cli.render.text import local_time

UNKNOWN = "unknown"


def freshness_of(host: Host, gpu: Gpu) -> str:
    """Return live, old or unknown. A placer of release 0.3.0 tells only whether the host is down."""
    return gpu.freshness or ("live" if host.state == "up" else UNKNOWN)


def marked(figure: str, freshness: str | None) -> str:
    """Return a measured figure as it may be shown: as it is, marked as old, or as unknown."""
    if freshness == UNKNOWN:
        return UNKNOWN
    return f"{figure} (old)" if freshness == "old" else figure


def describe_state(host: Host) -> str:
    """Return the host's state, with when it was last heard unless it reports on time."""
    if host.freshness in (None, "live"):
        return host.state
    state = "silent" if host.freshness == "old" else host.state
    if host.last_heard_at is None:
        return f"{state}, not heard since the placer started"
    return f"{state}, last heard {local_time(host.last_heard_at)}"
