"""The fleet as bookings see it: which GPUs match a booking, and which of them are in service."""

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.host import Gpu, Host
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.booked_room import BookedGpu
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.rejections import Rejection
from gpuslice_shared.base.gpu_names import words


def outage(gpu: Gpu) -> str | None:
    """Return a clause that says why a booking cannot count on the GPU, or None if it can.

    A back-off passes within minutes, and does not count.
    """
    host = gpu.host
    if not host.up:
        return f"{host.name} is down"
    if host.record.cordoned:
        return f"{host.name} is cordoned"
    if filters.check_gpu_health(gpu) in (None, Rejection.BACKED_OFF):
        return None
    return f"GPU {gpu.info.index} of {host.name} is out of service"


def is_unheard(host: Host) -> bool:
    """Whether the host is known only from the store, since its agent has not reported since the placer started."""
    return host.report is None and not host.up


class BookableFleet:
    """The GPUs that bookings can hold, as of the last `sync`."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._config = SchedulerConfig.model_construct()
        self.out_of_service: set[BookedGpu] = set()
        self._out_by_host: dict[str, dict[BookedGpu, str]] = {}  # With the causes, which a problem names.
        self._matching: dict[tuple[object, ...], frozenset[BookedGpu]] = {}
        self._version = self._records_version = -1
        self._trusts_unheard = False

    def sync(self, config: SchedulerConfig, *, trusts_unheard: bool) -> bool:
        """Look at the hosts that have changed, and return whether anything has that rooms depend on.

        With `trusts_unheard`, the hosts that have not reported since the placer's start count as in service.
        """
        state = self._state
        inputs = state.records_version, trusts_unheard
        changed = config is not self._config or inputs != (self._records_version, self._trusts_unheard)
        if changed:
            self._config = config
            self._records_version, self._trusts_unheard = inputs
            self._matching = {}
            self._out_by_host = {}
            self._version = -1
        if self._version == state.version:
            return False
        for name, host in state.hosts.items():
            if host.version > self._version:
                trusted = trusts_unheard and is_unheard(host) and not host.record.cordoned
                out = {BookedGpu(name, gpu.uuid): cause for gpu in host.gpus if not trusted and (cause := outage(gpu))}
                changed |= out != self._out_by_host.get(name)
                self._out_by_host[name] = out
        self._version = state.version
        if changed:
            self.out_of_service = set().union(*self._out_by_host.values())
        return changed

    def gpu(self, booked: BookedGpu) -> Gpu:
        """Return the engine's object for a GPU that is in the fleet."""
        return self._state.hosts[booked.host].by_uuid[booked.uuid]

    def matching(self, booking: Booking) -> frozenset[BookedGpu]:
        """Return the GPUs that the booking may hold, in service or not.

        A count is taken only from its queue's pool, since the queue's work can run nowhere else. Slurm's GPUs are for
        maintenance alone, since Slurm may take a lent one back at any time.
        """
        lineage = self._config.lineage(booking.queue if booking.gpus else None)
        pool = frozenset(label for _, spec in lineage for label in spec.pool.items())
        key = booking.hosts, booking.models, booking.maintenance, pool
        if key not in self._matching:
            hosts = self._state.hosts
            models = [words(model) for model in booking.models]
            self._matching[key] = frozenset(
                BookedGpu(name, gpu.uuid)
                for name in booking.hosts or hosts
                if name in hosts and pool <= hosts[name].labels.items()
                for gpu in hosts[name].gpus
                if booking.maintenance or gpu.info.allocator == "placer"
                if not models or any(map(gpu.words.issuperset, models))
            )
        return self._matching[key]

    def unusable(self, booking: Booking) -> set[BookedGpu]:
        """Return the GPUs that are of no use to the booking just now. Maintenance can use any."""
        return set() if booking.maintenance else self.out_of_service
