"""Names as idempotency keys: a request with the name and fields of its user's live grant gets that grant again."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.model.dependencies import Predecessor
from gpuslice_placer.engine.model.records import Grant
from gpuslice_shared.base.errors import Blocked, Conflict
from gpuslice_shared.spec.request import Request


class Submission(NamedTuple):
    """A request, with its user and with what tells a retry of one call from a new call."""

    request: Request
    user: str
    attempt: str = ""  # The client's id for one call, the same in each repeat of it. It is not a run of the work.
    must_be_new: bool = False  # If set, a live grant of the same name is a conflict, unless this call made it.
    submitted_by: str | None = None  # The scheduler or admin who submits it, if that is not `user`.
    # By name in `after` and `after_any`, what the caller has found, as in the history; or why the name is ambiguous.
    predecessors: Mapping[str, Predecessor | str] = MappingProxyType({})
    reports_exit_code: bool = False  # The caller has promised an exit code with its release.


def check_names(state: State, submissions: Sequence[Submission]) -> list[Grant | int | None]:
    """Return what each submission repeats: a live grant, the index of an earlier submission, or None.

    Raises Conflict or Blocked if a name is taken by something that the submission does not repeat.
    """
    first_index: dict[tuple[str, str], int] = {}
    repeats: list[Grant | int | None] = []
    for index, submission in enumerate(submissions):
        user, name = submission.user, submission.request.name
        if not name:
            repeats.append(None)
        elif grant := state.names.of(user, name):
            _require_repeat(submission, grant)
            repeats.append(grant)
        elif (user, name) in first_index:
            earlier = submissions[first_index[user, name]]
            if earlier.request.differences(submission.request):
                raise Conflict(f"name: two different requests are named {name!r}")
            repeats.append(first_index[user, name])
        else:
            first_index[user, name] = index
            repeats.append(None)
    return repeats


def _require_repeat(submission: Submission, grant: Grant) -> None:
    """Raise an error unless the submission may be answered with the live grant that has its name."""
    if grant.ending:
        hosts = ", ".join(sorted({slot.host for slot in grant.slots if slot.holds_resources}))
        raise Blocked(f"name: {grant.name!r} is still draining on {hosts}; choose another name, or ask again later")
    if differing := submission.request.differences(grant.asked or grant.request):
        raise Conflict(f"name: the live grant {grant.name!r} differs in {', '.join(differing)}; choose another name")
    is_retry = bool(submission.attempt) and submission.attempt == grant.attempt
    if submission.must_be_new and not is_retry:
        raise Conflict(f"name: {grant.name!r} is a live grant; choose another name")
