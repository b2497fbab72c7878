"""A replay's stand-in for the placer's history, in which requests' dependencies are looked up."""

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.dependencies import Predecessor, meant_by
from gpuslice_placer.engine.scheduler.binding import live_predecessor, names_in


class History:
    """The grants and sweeps that have ended, which the engine forgets."""

    def __init__(self) -> None:
        self._by_id: dict[str, Predecessor] = {}
        self._by_name: dict[str, dict[str, Predecessor]] = {}  # By name and user, the last to end.

    def add(self, ended: Predecessor) -> None:
        self._by_id[ended.id] = ended
        self._by_name.setdefault(ended.name, {})[ended.user] = ended

    def with_predecessors(self, state: State, submission: Submission) -> Submission:
        """Return the submission with what its dependencies' names mean now."""
        if not (submission.request.after or submission.request.after_any):
            return submission
        found = {name: self._look_up(state, submission.user, name) for _, name in names_in(submission.request)}
        return submission._replace(predecessors={name: meant for name, meant in found.items() if meant})

    def _look_up(self, state: State, user: str, name: str) -> Predecessor | str | None:
        ended = self._by_name.get(name, {})
        if meant := live_predecessor(state, user, name) or self._by_id.get(name) or ended.get(user):
            return meant
        live_sweeps = [sweep for sweep in state.sweeps.values() if sweep.name == name]
        others: list[Predecessor] = [*state.names.of_all_users(name), *live_sweeps] or list(ended.values())
        if len({each.user for each in others}) > 1:
            return f"several users have the name {name!r}; give one of the ids {', '.join(each.id for each in others)}"
        return meant_by(user, others)
