"""The rule for which grant a name means to a caller. Every use case that takes a grant's name follows it.

1. An id means its grant.
2. A name means the user's own live grant.
3. Otherwise it means a live grant that the user submitted for somebody else, as a scheduler does.
4. Otherwise it means the newest ended grant that the user owned or submitted.
5. Otherwise it means another user's live grant or, if there is none, another user's newest ended one.

Step 4 comes before step 5 so that a name does not pass to somebody else's work when the user's own grant ends. If a
step finds the grants of several users, the name is ambiguous, and the error lists their ids.
"""

from collections.abc import Sequence

from gpuslice_placer.engine.cluster.names import MAX_LISTED, only_one
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.model.sweep import Sweep, SweepKey
from gpuslice_placer.store.history import Namesakes
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Conflict, NotFound


def own_live(state: State, user: str, name: str) -> Grant | None:
    """Return the live grant with that id, or the user's with that name. These steps need no look at the history."""
    return state.grants.get(name) or state.names.of(user, name)


def made_by_attempt(state: State, name: str, attempt: str) -> Grant | None:
    """Return the live grant with that name or id that the attempt made, whoever owns it."""
    candidates = [state.grants[name]] if name in state.grants else state.names.of_all_users(name)
    return next((grant for grant in candidates if grant.attempt == attempt), None)


class NameResolver:
    """Finds the grants that names mean to a user, among the live grants and in the history.

    A grant that it returns as live may have changed or ended since. To act on it, look its id up within an event.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def resolve(self, user: str, name: str) -> Grant:
        """Return the grant that a name or id means. Raise NotFound if there is none, and Conflict if several."""
        (grant,) = await self.resolve_each(user, [name])
        if grant is None:
            raise NotFound(f"name: no grant is named {name!r}")
        return grant

    async def resolve_each(self, user: str, names: Sequence[str]) -> list[Grant | None]:
        """Return, for each of a few names or ids, the grant that it means or None. Raise Conflict if several."""

        def look_up(state: State) -> dict[str, Grant | list[Grant]]:
            return {name: own_live(state, user, name) or state.names.of_all_users(name) for name in names}

        # This waits for the commit, so a grant that has just left the engine is in the history by the next step.
        live = await self._writer.apply_durably(lambda engine: look_up(engine.state))
        found: dict[str, Grant | None] = {name: each for name, each in live.items() if isinstance(each, Grant)}
        if open_names := {name: each for name, each in live.items() if isinstance(each, list)}:
            stored = await self._writer.reader.namesakes(user, list(open_names), MAX_LISTED)
            for (name, others_live), namesakes in zip(open_names.items(), stored, strict=True):
                found[name] = _choose(user, name, others_live, namesakes)
        return [found[name] for name in names]

    async def resolve_sweep(self, user: str, name: str) -> Sweep:
        """Return the sweep that a name or id means, by the same steps. Raise as `resolve` does."""

        def own_live_sweep(state: State) -> Sweep | None:
            return state.sweeps.get(name) or state.sweep_names.get(SweepKey(user, name))

        if own := await self._writer.apply_durably(lambda engine: own_live_sweep(engine.state)):
            return own
        ended = [sweep for sweep in await self._writer.reader.sweeps_named(user, name) if not sweep.live]
        live = await self._writer.apply_durably(
            lambda engine: [sweep for sweep in engine.state.sweeps.values() if sweep.name == name]
        )
        return _choose_sweep(user, name, live, ended)


def _choose_sweep(user: str, name: str, others_live: list[Sweep], ended: list[Sweep]) -> Sweep:
    """Take steps 3 to 5, for a user who has no live sweep of the name."""
    ended = sorted(ended, key=lambda sweep: sweep.created_at)
    own = next((sweep for sweep in reversed(ended) if user in (sweep.user, sweep.submitted_by)), None)
    submitted = [sweep for sweep in others_live if sweep.submitted_by == user]
    if own and own.user == user and own.ended_at is not None:
        submitted = [sweep for sweep in submitted if sweep.created_at >= own.ended_at]  # As in `_choose`.
    if own and not submitted:
        return own
    newest_by_user = {sweep.user: sweep for sweep in submitted or others_live or ended}
    if not newest_by_user:
        raise NotFound(f"name: no sweep is named {name!r}")
    if len(newest_by_user) > 1:
        ids = [f"{sweep.id} ({owner})" for owner, sweep in sorted(newest_by_user.items())[:MAX_LISTED]]
        raise Conflict(f"name: several users have a sweep named {name!r}; give its id: {', '.join(ids)}")
    return next(iter(newest_by_user.values()))


def _choose(user: str, name: str, others_live: list[Grant], stored: Namesakes) -> Grant | None:
    """Take steps 3 to 5, for a user who has no live grant of the name."""
    own = stored.own
    submitted = [grant for grant in others_live if grant.submitted_by == user]
    if own and own.user == user and own.ended_at is not None:
        # While both were live, the name meant the user's own grant, and the end of that grant must not change this.
        submitted = [grant for grant in submitted if grant.created_at >= own.ended_at]
    if submitted:
        return only_one(name, submitted)
    if own:
        return own
    others = others_live or stored.others
    return only_one(name, others) if others else None
