"""Chains: holds a grant until its dependencies have ended, and then lets it start or refuses it."""

from collections import Counter
from itertools import islice

from gpuslice_placer.engine.lifecycle.lifecycle import Lifecycle
from gpuslice_placer.engine.model import dependencies
from gpuslice_placer.engine.model.dependencies import AFTER, Predecessor, open_dependencies
from gpuslice_placer.engine.model.records import Dependency, Grant, Reason, replace
from gpuslice_placer.engine.model.sweep import SweepKey, sweep_key


class Chains:
    """Passes the result of each grant or sweep on to its *dependants*, the grants that wait for it.

    A dependant's record has its dependencies and the results that have arrived, and the indexes here follow from the
    records. A sweep is one dependency, however many jobs it has. So an end costs one step for each of its dependants.

    The engine forgets a grant that has ended. Its record is kept here while it has dependants, since they are settled
    a slice at a time. A restart or an undo may leave dependants of a record that is no longer here. That record is
    then in `missing`, and the engine's owner must fetch it from the history and pass it to `recall`.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._state = lifecycle.state
        self.slice_size: int | None = None  # The most dependants that are settled after each `begin_slice`.
        self._left: int | None = None
        # By open dependency, the ids of its dependants, the oldest first. Equal dependencies are one key.
        self._dependants: dict[Dependency, dict[str, None]] = {}
        self._by_id: dict[str, dict[Dependency, None]] = {}  # The keys of `_dependants`, by their predecessor's id.
        self._ended: dict[str, Predecessor | None] = {}  # By id. None means that not even the history has a record.
        self._due: dict[Dependency, None] = {}  # Those that may have been settled.
        self.missing: dict[str, Dependency] = {}  # By id.
        self._needs_of_sweeps: dict[SweepKey, Counter[Dependency]] = {}  # The open dependencies of each sweep's jobs.
        self._state.grant_observers.append(self._reindex)
        lifecycle.end_observers.append(self._note_change)
        self._state.sweep_observers.append(self._note_change)

    @property
    def has_work(self) -> bool:
        """Whether `settle` has left dependants for the next slice."""
        return bool(self._due)

    def gate(self, grant: Grant) -> Grant | Reason:
        """Return a new grant, with a hold if it has open dependencies; or the reason to refuse it."""
        if not grant.dependencies:
            return grant
        if refusal := dependencies.refusal(grant):
            return refusal
        hold = dependencies.hold(grant)
        if hold is None:
            return grant
        if not grant.request.wait:
            return Reason(AFTER, f"It was told not to wait, and would have to wait {dependencies.awaited(grant)}.")
        if self._closes_a_cycle(grant):
            return Reason(AFTER, "It would wait for ever, since what it comes after waits for its own sweep.")
        return grant.with_hold(hold)

    def begin_slice(self) -> None:
        """Allow `settle` to settle another `slice_size` dependants."""
        self._left = self.slice_size

    def settle(self) -> bool:
        """Settle the dependants of what has ended, and return whether any has changed.

        A refusal makes the refused grant's own dependants due, so it runs down a chain in this loop.
        """
        changed = False
        while self._due and self._left != 0:
            dependency, _ = self._due.popitem()
            outcome = self._outcome_of(dependency)
            if outcome.result is None:
                continue
            grant_ids = list(islice(self._dependants[dependency], self._left))
            for grant_id in grant_ids:
                self._state.steps.count()
                self._pass_on(self._state.grants[grant_id], dependency, outcome)
            changed = True
            if self._left is not None:
                self._left -= len(grant_ids)
            if dependency in self._dependants:
                self._due[dependency] = None
        return changed

    def recall(self, predecessor_id: str, stored: Predecessor | None) -> None:
        """Take what the history has for an id that was in `missing`. With None, `after` is refused to be safe."""
        if self.missing.pop(predecessor_id, None) is None:
            return
        if not self._live(predecessor_id) and not (stored and stored.live):
            self._ended.setdefault(predecessor_id, stored)
        self._due |= self._by_id[predecessor_id]

    def _live(self, predecessor_id: str) -> Predecessor | None:
        return self._state.grants.get(predecessor_id) or self._state.sweeps.get(predecessor_id)

    def _outcome_of(self, dependency: Dependency) -> Dependency:
        """Return the dependency with its result, or as it is if its predecessor goes on or is missing."""
        if live := self._live(dependency.id):
            return dependencies.settled(dependency, live)
        if dependency.id in self._ended:
            return dependencies.settled(dependency, self._ended[dependency.id])
        self.missing[dependency.id] = dependency
        return dependency

    def _pass_on(self, grant: Grant, dependency: Dependency, outcome: Dependency) -> None:
        """Store one dependency's result in a dependant, and refuse it, release it or say what else it waits for."""
        known = tuple(outcome if each == dependency else each for each in grant.dependencies)
        grant = replace(grant, dependencies=known)
        if refusal := dependencies.refusal(grant):
            self._lifecycle.refuse(grant, refusal)
        elif hold := dependencies.hold(grant):
            self._lifecycle.put(grant.with_hold(hold))
        else:
            self._lifecycle.put(grant.without_hold(AFTER, self._lifecycle.clock.now))

    def _note_change(self, predecessor: Predecessor) -> None:
        if awaited := self._by_id.get(predecessor.id):
            self._due |= awaited
            if not predecessor.live:
                self._ended[predecessor.id] = predecessor

    def _closes_a_cycle(self, grant: Grant) -> bool:
        """Whether the new grant joins a sweep that its dependencies wait for, directly or through others.

        Nothing else can close a cycle, since no grant has dependants before it is stored.
        """
        key = sweep_key(grant)
        own_sweep = self._state.sweep_names.get(key) if key else None
        if own_sweep is None:
            return False
        stack = open_dependencies(grant)
        is_awaited = own_sweep.id in self._by_id
        seen = set()
        while stack:
            self._state.steps.count()
            dependency = stack.pop()
            if dependency.id == own_sweep.id:
                return True
            if not is_awaited or dependency.id in seen:
                continue
            seen.add(dependency.id)
            predecessor = self._live(dependency.id)
            if isinstance(predecessor, Grant):
                stack += open_dependencies(predecessor)
            elif predecessor:
                stack += self._needs_of_sweeps.get(predecessor.key, ())
        return False

    def _reindex(self, old: Grant | None, new: Grant | None) -> None:
        before = old.dependencies if old else ()
        after = new.dependencies if new else ()
        if before is after:
            return
        was_open = dict.fromkeys(open_dependencies(old) if old else ())
        is_open = dict.fromkeys(open_dependencies(new) if new else ())
        if old:
            for dependency in [each for each in was_open if each not in is_open]:
                self._remove(old, dependency)
        if new:
            for dependency in [each for each in is_open if each not in was_open]:
                self._add(new, dependency)

    def _add(self, grant: Grant, dependency: Dependency) -> None:
        self._dependants.setdefault(dependency, {})[grant.id] = None
        self._by_id.setdefault(dependency.id, {})[dependency] = None
        self._due[dependency] = None  # The predecessor may have ended since the name was bound.
        if key := sweep_key(grant):
            self._needs_of_sweeps.setdefault(key, Counter())[dependency] += 1

    def _remove(self, grant: Grant, dependency: Dependency) -> None:
        if key := sweep_key(grant):
            needs = self._needs_of_sweeps[key]
            needs[dependency] -= 1
            if not needs[dependency]:
                del needs[dependency]
            if not needs:
                del self._needs_of_sweeps[key]
        del self._dependants[dependency][grant.id]
        if self._dependants[dependency]:
            return
        del self._dependants[dependency], self._by_id[dependency.id][dependency]
        self._due.pop(dependency, None)
        if not self._by_id[dependency.id]:
            del self._by_id[dependency.id]
            self._ended.pop(dependency.id, None)
            self.missing.pop(dependency.id, None)
