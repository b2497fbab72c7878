"""Binds the names in new requests' `after` and `after_any` to ids.

A name means the first of these: a new request of the same user in the same call, the user's live grant, the user's live
sweep, or what the caller has found for it elsewhere, which is in `Submission.predecessors`.
"""

from collections.abc import Callable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.dependencies import Predecessor, dependency_on
from gpuslice_placer.engine.model.records import Dependency, Grant
from gpuslice_placer.engine.model.sweep import SweepKey
from gpuslice_shared.base.errors import BadInput, NotFound
from gpuslice_shared.base.sweeps import NAME_TAG
from gpuslice_shared.base.units import some
from gpuslice_shared.spec.request import Request

_MAX_NAMED = 10


def names_in(request: Request) -> Iterator[tuple[str, str]]:
    """Yield each name that the request depends on, with the field that has it. Success implies an end."""
    needs_success = dict.fromkeys(request.after)
    yield from (("after", name) for name in needs_success)
    yield from (("after_any", name) for name in dict.fromkeys(request.after_any) if name not in needs_success)


def live_predecessor(state: State, user: str, name: str) -> Predecessor | None:
    """Return the live grant or sweep with that id, or the user's with that name."""
    grant = state.grants.get(name) or state.names.of(user, name)
    return grant or state.sweeps.get(name) or state.sweep_names.get(SweepKey(user, name))


class Binder:
    """Binds the dependencies of one call's new requests, which may name each other."""

    def __init__(self, state: State, submissions: Sequence[Submission]) -> None:
        """Raise an error if a name means nothing, or if the requests wait for each other in a cycle."""
        self._state = state
        self._submissions = submissions
        self._indexes: dict[tuple[str, str], int] = {}  # By user and name.
        self._jobs: dict[SweepKey, list[int]] = {}  # The indexes of the submissions that join each sweep.
        self._earlier: dict[tuple[int, str], Predecessor] = {}  # What each name meant before this call, by index.
        self.order: Sequence[int] = range(len(submissions))  # The order in which the grants must be made.
        if any(each.request.after or each.request.after_any for each in submissions):
            self._index_names()
            self.order = self._dependencies_first()

    def dependencies(self, index: int, made: Callable[[int], Grant]) -> tuple[Dependency, ...]:
        """Return a submission's dependencies. `made` gives the grant of each submission that is earlier in `order`."""
        bound = []
        for field, name in names_in(self._submissions[index].request):
            needs_success = field == "after"
            predecessor = self._earlier.get((index, name)) or self._new_predecessor(index, name, made, needs_success)
            bound.append(dependency_on(predecessor, needs_success=needs_success))
        return tuple(dict.fromkeys(bound))

    def _new_predecessor(self, index: int, name: str, made: Callable[[int], Grant], needs_success: bool) -> Predecessor:
        user = self._submissions[index].user
        if (user, name) in self._indexes:
            return made(self._indexes[user, name])
        # A sweep begins with its first job that is not refused, and does not count those before. So if the call's
        # first job was refused, that one stands for the sweep's failure.
        key = SweepKey(user, name)
        first_job = made(self._jobs[key][0])
        if needs_success and not first_job.live:
            return first_job
        return self._state.sweep_names.get(key, first_job)

    def _index_names(self) -> None:
        for index, submission in enumerate(self._submissions):
            self._state.steps.count()
            request = submission.request
            if request.name:
                self._indexes[submission.user, request.name] = index
            if sweep := request.tags.get(NAME_TAG):
                self._jobs.setdefault(SweepKey(submission.user, sweep), []).append(index)

    def _dependencies_first(self) -> list[int]:
        """Return the indexes with each request after those that it names, and otherwise in the order given."""
        # A sweep is a node of its own, so a sweep after a sweep has one edge for each job, and not for each pair.
        needs: dict[int | SweepKey, Sequence[int | SweepKey]] = dict(self._jobs.items())
        for index in range(len(self._submissions)):
            needs[index] = list(self._needed_in_call(index))
        sorter = TopologicalSorter(needs)
        depth: dict[int | SweepKey, int] = {}
        try:
            for node in sorter.static_order():
                self._state.steps.count()
                depth[node] = 1 + max((depth[each] for each in needs[node]), default=0)
        except CycleError as error:
            names = [self._name_of(node) for node in error.args[1][1:]]
            raise BadInput(f"after: {some(names, _MAX_NAMED)} would wait for each other for ever") from None
        return sorted(range(len(self._submissions)), key=depth.__getitem__)

    def _needed_in_call(self, index: int) -> Iterator[int | SweepKey]:
        """Yield the requests and sweeps of this call that a submission names, and look up its other names."""
        submission = self._submissions[index]
        request, user = submission.request, submission.user
        for field, name in names_in(request):
            self._state.steps.count()
            if name in (request.name, request.tags.get(NAME_TAG)):
                raise BadInput(
                    f"{field}: {name!r} cannot wait for itself; for an earlier one of that name, give its id"
                )
            if (user, name) in self._indexes:
                yield self._indexes[user, name]
            elif SweepKey(user, name) in self._jobs and not self._state.names.of(user, name):
                yield SweepKey(user, name)
            else:
                self._earlier[index, name] = self._look_up(submission, field, name)

    def _look_up(self, submission: Submission, field: str, name: str) -> Predecessor:
        found = live_predecessor(self._state, submission.user, name) or submission.predecessors.get(name)
        if found is None:
            raise NotFound(f"{field}: no grant or sweep is named {name!r}")
        if isinstance(found, str):
            raise BadInput(f"{field}: {found}")
        return found

    def _name_of(self, node: int | SweepKey) -> str:
        if isinstance(node, SweepKey):
            return f"the sweep {node.name}"
        return self._submissions[node].request.name or "a request without a name"
