"""The cost of a victim: the GPU time that stopping or suspending it would lose, and then the rules for ties."""

from typing import NamedTuple

from gpuslice_placer.engine.cluster.host import Host
from gpuslice_placer.engine.model.records import Slot
from gpuslice_placer.engine.queues.account import GrantAccount

# A victim's cost is one integer, in which each criterion starts at one of these bits. The gaps are so wide that a sum
# over many victims never carries from one criterion into the next. So sums compare criterion by criterion.
WORK_SHIFT = 150
COUNT_SHIFT = 120
_SIZE_SHIFT = 68
_PRIORITY_SHIFT = 40
_PRIORITY_OFFSET = 2**20  # It makes every priority positive.

# The assumed speed of the driver's copy, in either direction. It makes 32 s of 80 GiB, and has not been measured.
_COPY_MIB_PER_S = 2560
_MIN_COPY_S = 1.0


class Victim(NamedTuple):
    """A candidate with the cost of evicting it. The cost of a set of victims is the sum of theirs."""

    cost: int
    entry: GrantAccount
    copy_s: float | None = None  # The time to copy out and in, if it is to be suspended and not stopped.

    @property
    def is_suspended(self) -> bool:
        """Whether the victim is to be suspended."""
        return self.copy_s is not None


def copy_seconds(host: Host, slot: Slot) -> float:
    """Return the time to copy the slot's GPU state out and in: its measured peak, or else all that it may use."""
    use = host.use_of(slot.id)
    measured_mib = sum(device.peak_mib for device in use.devices) if use else 0
    return max(_MIN_COPY_S, 2 * (measured_mib or slot.copy_needs_mib) / _COPY_MIB_PER_S)


def mib_copied_in(seconds: float) -> int:
    """Return how much GPU state the driver is taken to copy, in one direction, in that time."""
    return round(seconds * _COPY_MIB_PER_S)


def victim(entry: GrantAccount, now: float, copy_s: float | None = None) -> Victim:
    """Return the candidate with the cost of stopping it, or with `copy_s` that of suspending it.

    The cheapest set loses the least work, which is the charge times the time since the start or the last checkpoint,
    or times `copy_s`. Then it has the fewest grants; then the least charge; then the lowest priorities; and then the
    latest requests.
    """
    grant = entry.grant
    size = entry.use[0]
    lost_ms = int(1000 * (max(0, now - grant.unsaved_since(now)) if copy_s is None else copy_s))
    cost = (
        ((size * lost_ms) << WORK_SHIFT)
        + (1 << COUNT_SHIFT)
        + (size << _SIZE_SHIFT)
        + ((grant.request.priority + _PRIORITY_OFFSET) << _PRIORITY_SHIFT)
        - grant.number
    )
    return Victim(cost, entry, copy_s)


def cost_of_less_work(cost: int) -> int:
    """Return the bound that exactly those sets of victims are below which lose less work than a set of this cost."""
    return cost >> WORK_SHIFT << WORK_SHIFT


def cost_to_beat(cost: int, *, ties_win: bool) -> int:
    """Return the bound that a set of victims must be below to replace one of this cost that another action has found.

    Only the lost work and the number of grants are compared. Where both are equal, `ties_win` decides.
    """
    return ((cost >> COUNT_SHIFT) + ties_win) << COUNT_SHIFT
