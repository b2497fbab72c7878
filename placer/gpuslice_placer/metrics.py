"""The placer's Prometheus metrics. No label holds a user's text."""

from collections import Counter as Tally
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from gpuslice_placer.engine.records import LIVE_STATES
from gpuslice_placer.engine.state import Changes
from gpuslice_placer.ledger import Ledger
from gpuslice_placer.link import Link
from gpuslice_shared.units import MIB

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10, 60)


class Metrics:
    def __init__(self, ledger: Ledger, link: Link) -> None:
        self._ledger = ledger
        self.registry = registry = CollectorRegistry()
        self.calls = Histogram("gpuslice_rpc_seconds", "gRPC calls", ["method"], buckets=_SECONDS, registry=registry)
        self._ended = Counter("gpuslice_grants_ended", "Grants that ended", ["state"], registry=registry)
        self._grants = Gauge("gpuslice_grants", "Live grants", ["state"], registry=registry)
        self._hosts = Gauge("gpuslice_hosts", "Known hosts", ["state"], registry=registry)
        self._memory = Gauge(
            "gpuslice_gpu_memory_bytes", "GPU memory on hosts that are up", ["kind"], registry=registry
        )
        link.register(registry)
        registry.register(ledger.failed_commits)
        ledger.listeners.append(self._prepare)

    def _prepare(self, changes: Changes) -> Callable[[], None]:
        def announce() -> None:
            for _, grant in changes.grants.values():
                if not grant.live:
                    self._ended.labels(grant.state).inc()

        return announce

    def refresh(self) -> None:
        """Called on the event loop, since the server's thread must not read the engine."""
        state = self._ledger.engine.state
        grants = Tally[str](grant.state for grant in state.grants.values())
        for name in LIVE_STATES:
            self._grants.labels(name).set(grants[name])
        up = [host for host in state.hosts.values() if host.up]
        self._hosts.labels("up").set(len(up))
        self._hosts.labels("down").set(len(state.hosts) - len(up))
        for kind in ("usable", "free", "granted", "outside"):
            self._memory.labels(kind).set(MIB * sum(getattr(gpu, f"{kind}_mib") for host in up for gpu in host.gpus))
