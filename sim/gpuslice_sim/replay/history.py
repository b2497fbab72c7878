"""A replay's stand-in for the placer's history, in which requests' dependencies are looked up."""

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.dependencies import Predecessor
from gpuslice_placer.engine.model.sweep import Sweep
from gpuslice_placer.engine.scheduler.binding import live_predecessor, names_in
from gpuslice_shared.base.errors import Conflict
from gpuslice_shared.base.namesakes import meant_by


class History:
    """The grants and sweeps that have ended, which the engine forgets."""

    def __init__(self) -> None:
        self._by_id: dict[str, Predecessor] = {}
        self._by_name: dict[str, dict[tuple[str, bool], Predecessor]] = {}  # Each user's last grant and last sweep.

    def add(self, ended: Predecessor) -> None:
        self._by_id[ended.id] = ended
        self._by_name.setdefault(ended.name, {})[ended.user, isinstance(ended, Sweep)] = ended

    def with_predecessors(self, state: State, submission: Submission) -> Submission:
        """Return the submission with what its dependencies' names mean now."""
        if not (submission.request.after or submission.request.after_any):
            return submission
        found = {name: self._look_up(state, submission.user, name) for _, name in names_in(submission.request)}
        return submission._replace(predecessors={name: meant for name, meant in found.items() if meant})

    def _look_up(self, state: State, user: str, name: str) -> Predecessor | str | None:
        if meant := live_predecessor(state, user, name) or self._by_id.get(name):
            return meant
        ended = self._by_name.get(name, {}).values()
        grants: list[Predecessor] = [*state.names.of_all_users(name)]
        sweeps: list[Predecessor] = [sweep for sweep in state.sweeps.values() if sweep.name == name]
        # As in the placer, others' ended grants count only if no grant of the name is live, and so do their sweeps.
        found: list[Predecessor] = [each for each in ended if each.user == user]
        found += grants or [each for each in ended if not isinstance(each, Sweep)]
        found += sweeps or [each for each in ended if isinstance(each, Sweep)]
        try:
            return meant_by(user, name, sorted(found, key=lambda each: isinstance(each, Sweep)))
        except Conflict as error:
            return str(error).removeprefix("name: ")
