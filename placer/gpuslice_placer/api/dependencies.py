"""Looks up the names in requests' `after` and `after_any`, since the engine knows only live grants and sweeps."""

from collections.abc import Sequence

from gpuslice_placer.api.names import NameResolver
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.dependencies import Predecessor
from gpuslice_placer.engine.scheduler.binding import live_predecessor, names_in
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Conflict, NotFound
from gpuslice_shared.base.namesakes import meant_by
from gpuslice_shared.base.sweeps import NAME_TAG


async def with_predecessors(writer: Writer, submissions: Sequence[Submission]) -> Sequence[Submission]:
    """Return the submissions with what their dependencies' names mean. Each name is looked up once for each user.

    A name that means nothing is no error here, since a repeat of an earlier call must still get its grant.
    """
    if not any(each.request.after or each.request.after_any for each in submissions):
        return submissions
    in_call = {
        (each.user, name) for each in submissions for name in (each.request.name, each.request.tags.get(NAME_TAG))
    }
    found: dict[str, dict[str, Predecessor | str]] = {each.user: {} for each in submissions}
    async for submission in writer.pacer.paced(submissions):
        user = submission.user
        for _, name in names_in(submission.request):
            if name in found[user] or (user, name) in in_call:
                continue
            if meant := await _look_up(writer, user, name):
                found[user][name] = meant
            elif not writer.engine.state.names.of(user, submission.request.name):
                return _with_found(submissions, found)  # The engine will reject the call for this name.
    return _with_found(submissions, found)


def _with_found(submissions: Sequence[Submission], found: dict[str, dict[str, Predecessor | str]]) -> list[Submission]:
    return [each._replace(predecessors=found[each.user]) for each in submissions]


async def _look_up(writer: Writer, user: str, name: str) -> Predecessor | str | None:
    """Return the grant or sweep that the name means to the user, or why it is ambiguous, or None."""
    if live := live_predecessor(writer.engine.state, user, name):
        return live
    resolver = NameResolver(writer)
    found: list[Predecessor | Conflict] = []
    for resolve in (resolver.resolve, resolver.resolve_sweep):
        try:
            found.append(await resolve(user, name))
        except NotFound:
            continue
        except Conflict as error:
            found.append(error)
    try:
        return meant_by(user, name, found)
    except Conflict as error:
        return str(error).removeprefix("name: ")
