"""Gives bookings their rooms, so that no two hold one GPU at one time, and moves some to make room for others."""

from collections import Counter, defaultdict
from collections.abc import Set
from math import ceil
from typing import NamedTuple

from gpuslice_placer.engine.bookings.choice import Preferences, choose
from gpuslice_placer.engine.bookings.fleet import BookableFleet
from gpuslice_placer.engine.bookings.overlaps import Overlap, ever_overlap, overlaps
from gpuslice_placer.engine.bookings.running_work import RunningWork
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.booked_room import BookedGpu, BookedGpus, Room
from gpuslice_placer.engine.model.booking import Booking
from gpuslice_placer.engine.model.config import SchedulerConfig

_NONE = frozenset[BookedGpu]()
_EMPTY = Room()
# The search for moves stops once it has looked at so many GPUs, bookings and overlaps.
_MAX_EFFORT = 100_000
_USUAL_WEIGHT = 10**6  # In a shortfall, the usual GPUs count as this many occurrences.


class Shortfall(NamedTuple):
    """What a room lacks, summed over its occurrences. The lesser of two is the better."""

    missing: int = 0  # The GPUs that it should hold, and does not.
    unusable: int = 0  # Those that it holds, but that are out of service.


class Allocation:
    """A working copy of the rooms of all bookings that are not over. Nothing here changes a record."""

    def __init__(
        self, state: State, config: SchedulerConfig, fleet: BookableFleet, now: float, new: Booking | None = None
    ) -> None:
        self._state = state
        self._config = config
        self._fleet = fleet
        self._now = now
        every = state.bookings | ({new.name: new} if new else {})
        self.next = {name: found for name, each in every.items() if (found := each.next_occurrence(now))}
        # Where two want the same GPU, the earlier in this order keeps it.
        in_order = sorted((every[name] for name in self.next), key=_seniority)
        self.bookings = {booking.name: booking for booking in in_order}
        self.rooms = {booking.name: booking.room or _EMPTY for booking in in_order}
        self._effort = 0

    @property
    def is_half_spent(self) -> bool:
        """Whether half of the effort for one pass is used up. A search that began now might be cut short."""
        return self._effort > _MAX_EFFORT // 2

    def work(self, booking: Booking) -> RunningWork:
        """Return the view of the running work for a booking."""
        return RunningWork(self._state, self._config, booking, self._now)

    def wanted(self, booking: Booking) -> int:
        """Return the number of GPUs that the booking should hold."""
        return booking.gpus or len(self._fleet.matching(booking))

    def shortfall(self, booking: Booking) -> Shortfall:
        """Return what the booking's room lacks."""
        room, wanted, unusable = self.rooms[booking.name], self.wanted(booking), self._fleet.unusable(booking)
        exceptions = [gpus for number, gpus in room.exceptions if number >= self.next[booking.name].number]
        weighted = [(_USUAL_WEIGHT - len(exceptions), room.usual), *((1, gpus) for gpus in exceptions)]
        return Shortfall(
            sum(weight * (wanted - len(gpus)) for weight, gpus in weighted),
            sum(weight * len(unusable.intersection(gpus)) for weight, gpus in weighted),
        )

    def assign(self, booking: Booking) -> None:
        """Give the booking the best room that it can get.

        Bookings by count move out of its way, if that leaves them no worse off. Maintenance always gets its hosts.
        """
        self.rooms[booking.name] = self._best_room(booking)
        for loser in self.in_conflict(booking):
            self.rooms[loser.name] = self._best_room(loser)
            self._make_room(loser, Shortfall(), (), set())
        self._make_room(booking, Shortfall(), (), set())

    def holds_lost_gpus(self, booking: Booking) -> bool:
        """Whether the booking holds a GPU that has left the fleet, or no longer matches."""
        return not self.rooms[booking.name].all_gpus <= self._fleet.matching(booking)

    def mend(self, booking: Booking) -> None:
        """Assign the booking anew if it lacks GPUs, or holds lost ones."""
        holds_lost_gpus = self.holds_lost_gpus(booking)
        before = self.shortfall(booking)
        if holds_lost_gpus or before != Shortfall():
            saved = dict(self.rooms)
            self.assign(booking)
            if not holds_lost_gpus and self.shortfall(booking) >= before:
                self.rooms = saved

    def in_conflict(self, booking: Booking) -> list[Booking]:
        """Return the bookings that hold one of this one's GPUs at the same time."""
        mine = self.rooms[booking.name]
        found = []
        for other in self._rivals(booking, mine.all_gpus):
            theirs = self.rooms[other.name]
            if mine.exceptions or theirs.exceptions:
                shared = self._overlaps(booking, other)
                pairs = {(mine.gpus_in(each.mine), theirs.gpus_in(each.theirs)) for each in shared}
                if all(set(ours).isdisjoint(others) for ours, others in pairs):
                    continue
            found.append(other)
        return found

    def holders(self, booking: Booking, number: int) -> list[Booking]:
        """Return the bookings that hold GPUs which would do for one of this booking's occurrences."""
        matching = self._fleet.matching(booking)
        return [
            other
            for other in self._rivals(booking, matching)
            if any(
                each.mine == number and not matching.isdisjoint(self.rooms[other.name].gpus_in(each.theirs))
                for each in self._overlaps(booking, other)
            )
        ]

    def improve(self, booking: Booking) -> None:
        """Move a booking by count that starts soon, if it can then be free in time or be on fewer hosts."""
        if booking.gpus is None or not self._is_soon(booking) or self._effort > _MAX_EFFORT:
            return
        old, before = self.rooms[booking.name], self._quality(booking)
        if before[1:3] <= (False, self._fewest_hosts(booking) if before[2] > 1 else 1):
            return
        self.rooms[booking.name] = self._best_room(booking)
        if self._quality(booking) >= before:
            self.rooms[booking.name] = old

    def _quality(self, booking: Booking) -> tuple[Shortfall, bool, int, int]:
        """Return a key that is less for a better room. It agrees with `choose`, so that no room moves to and fro."""
        gpus = self._next_gpus(booking)
        busy = len(self._busy(booking, self._fleet.matching(booking).intersection(gpus)))
        return self.shortfall(booking), busy > 0, len({gpu.host for gpu in gpus}), busy

    def _fewest_hosts(self, booking: Booking) -> int:
        largest = max(Counter(gpu.host for gpu in self._fleet.matching(booking)).values())
        return ceil(self.wanted(booking) / largest)

    def _is_soon(self, booking: Booking) -> bool:
        return self.next[booking.name].starts_at <= self._now + self._config.booking_lead

    def _next_gpus(self, booking: Booking) -> BookedGpus:
        return self.rooms[booking.name].gpus_in(self.next[booking.name].number)

    def _busy(self, booking: Booking, gpus: frozenset[BookedGpu]) -> set[BookedGpu]:
        """Return the GPUs that the owner may not get whole at the next start, for their work or their mode."""
        divided = {each for each in gpus if (gpu := self._fleet.gpu(each)).pin or gpu.found}
        return divided | self.work(booking).obstructed(gpus, self.next[booking.name])

    def _in_use(self, booking: Booking) -> Set[BookedGpu]:
        """Return the GPUs on which the owner's work runs, if an occurrence is under way."""
        if self.next[booking.name].starts_at > self._now:
            return _NONE
        return self.work(booking).owners_gpus(self._next_gpus(booking))

    def _rivals(self, booking: Booking, gpus: frozenset[BookedGpu]) -> list[Booking]:
        """Return the other bookings that overlap this one in time, and that ever hold one of these GPUs."""
        self._effort += len(self.bookings)
        return [
            other
            for name, other in self.bookings.items()
            if not gpus.isdisjoint(self.rooms[name].all_gpus)
            and name != booking.name
            and not (booking.maintenance and other.maintenance)
            and ever_overlap(booking, other, self._now)
        ]

    def _overlaps(self, booking: Booking, other: Booking) -> list[Overlap]:
        found = overlaps(booking, other, self._now)
        self._effort += len(found)
        return found

    def _best_room(self, booking: Booking, taking: Set[BookedGpu] = _NONE, settled: tuple[str, ...] = ()) -> Room:
        """Return the best room beside the others'. It may also have the GPUs `taking`, from bookings that can move."""
        matching = self._fleet.matching(booking)
        self._effort += len(matching)
        if booking.maintenance and booking.gpus is None:
            return Room(tuple(sorted(matching)))
        rivals = self._rivals(booking, matching)
        yielded = {other.name: taking and taking & self._movable(other, settled) for other in rivals}
        first, wanted, unusable = self.next[booking.name], self.wanted(booking), self._fleet.unusable(booking)
        preferences = Preferences(unusable, self._busy(booking, matching), set(self._next_gpus(booking)))
        in_use = (self._in_use(booking) & matching) - unusable

        def best(taken: Set[BookedGpu], **changes: Set[BookedGpu]) -> BookedGpus:
            self._effort += len(matching)
            return choose(self._fleet, matching - taken, wanted, preferences._replace(**changes))

        def is_whole(gpus: BookedGpus) -> bool:
            return len(gpus) == wanted and unusable.isdisjoint(gpus)

        # Most often, the same GPUs will do for every occurrence.
        ever_taken = _NONE.union(*(self.rooms[other.name].all_gpus - yielded[other.name] for other in rivals))
        usual = best(ever_taken, in_use=in_use)
        is_ready = preferences.busy.isdisjoint(usual) and in_use <= set(usual)
        if not rivals or (is_whole(usual) and is_ready):
            return Room(usual)

        taken_in = self._taken_by_occurrence(booking, rivals, yielded)
        next_gpus = best(taken_in.pop(first.number, _NONE), in_use=in_use)
        if first.ends_at == booking.ends_at:
            return Room(next_gpus)
        if not is_whole(usual):
            commonest = [taken for taken, _ in Counter(taken_in.values()).most_common(1)]
            usual = next((gpus for gpus in map(best, commonest) if is_whole(gpus)), ()) or best(_NONE)
        instead = {taken: best(taken, held=set(usual)) for taken in set(taken_in.values()) if taken & set(usual)}
        by_number = {number: instead.get(taken, usual) for number, taken in taken_in.items()}
        by_number[first.number] = next_gpus
        return Room(usual, tuple((number, gpus) for number, gpus in sorted(by_number.items()) if gpus != usual))

    def _taken_by_occurrence(
        self, booking: Booking, rivals: list[Booking], yielded: dict[str, Set[BookedGpu]]
    ) -> dict[int, frozenset[BookedGpu]]:
        """Return the GPUs that rivals hold during each of the booking's occurrences that has any."""
        parts: dict[int, list[tuple[str, BookedGpus]]] = defaultdict(list)
        for other in rivals:
            room = self.rooms[other.name]
            for each in self._overlaps(booking, other):
                parts[each.mine].append((other.name, room.gpus_in(each.theirs)))
        unions = {
            key: _NONE.union(*(frozenset(gpus) - yielded[name] for name, gpus in key))
            for key in set(map(tuple, parts.values()))
        }
        return {number: unions[tuple(key)] for number, key in parts.items()}

    def _movable(self, booking: Booking, settled: tuple[str, ...]) -> frozenset[BookedGpu]:
        """Return the GPUs that a booking could give up for others that match."""
        if booking.gpus is None or booking.name in settled:
            return _NONE
        return self.rooms[booking.name].all_gpus - self._in_use(booking)

    def _make_room(self, booking: Booking, goal: Shortfall, settled: tuple[str, ...], tried: set[BookedGpu]) -> None:
        """Move other bookings until this one's shortfall is down to `goal`, or no move is found.

        This is a search for augmenting paths, as in bipartite matching. `settled` has the bookings on the path so far,
        and `tried` the GPUs that the search has been through.
        """
        if self.shortfall(booking) <= goal or self._effort > _MAX_EFFORT:
            return
        matching = self._fleet.matching(booking)
        movable = _NONE.union(*(self._movable(other, settled) for other in self._rivals(booking, matching)))
        contested = (movable & matching) - tried
        # With a choice of all those GPUs, the booking gets the best linked. If their holders cannot all move, some may.
        if len(contested) > 1 and not settled:
            self._take(booking, contested, settled, set())
        for gpu in sorted(contested):
            if self.shortfall(booking) <= goal or self._effort > _MAX_EFFORT:
                return
            if gpu not in tried:
                tried.add(gpu)
                if self._take(booking, {gpu}, settled, tried):
                    tried.clear()

    def _take(self, booking: Booking, gpus: Set[BookedGpu], settled: tuple[str, ...], tried: set[BookedGpu]) -> bool:
        """Let the booking have those GPUs, if that helps it and harms none of their holders. Return whether it did."""
        saved, before = dict(self.rooms), self.shortfall(booking)
        self.rooms[booking.name] = self._best_room(booking, gpus, settled)
        path = (*settled, booking.name)
        if self.shortfall(booking) < before and all(
            self._move(each, path, tried) for each in self.in_conflict(booking)
        ):
            return True
        self.rooms = saved
        return False

    def _move(self, booking: Booking, settled: tuple[str, ...], tried: set[BookedGpu]) -> bool:
        """Give a booking another room, and return whether that is as good, and as free if it starts soon."""
        shortfall, _, _, busy = self._quality(booking)
        self.rooms[booking.name] = self._best_room(booking)
        self._make_room(booking, shortfall, settled, tried)
        new_shortfall, _, _, new_busy = self._quality(booking)
        is_as_free = new_busy <= busy or not self._is_soon(booking)
        return is_as_free and all(new <= old for new, old in zip(new_shortfall, shortfall, strict=True))


def _seniority(booking: Booking) -> tuple[bool, float, bool, str]:
    """Return a sort key: maintenance first, then the older booking, and then whole hosts, which cannot move."""
    return not booking.maintenance, booking.created_at, booking.gpus is not None, booking.name
