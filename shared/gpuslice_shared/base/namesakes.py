"""The rule for whether a name means a grant or a sweep, and whose. The commands, the placer and replay all follow it.

1. An id means its grant or sweep.
2. The user's own come before anybody else's, even if they have ended.
3. If the user has none and several others do, the name is ambiguous.
4. Of one user's, a live one wins, the grant first; and otherwise the newer.
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from gpuslice_shared.base.errors import Conflict
from gpuslice_shared.base.units import some

_MAX_LISTED = 10


class Namesake(Protocol):
    """What the rule reads of a grant or a sweep."""

    @property
    def id(self) -> str: ...
    @property
    def user(self) -> str: ...
    @property
    def created_at(self) -> float: ...
    @property
    def ended_at(self) -> float | None: ...


_N = TypeVar("_N", bound=Namesake)


def meant_by(user: str, name: str, found: Sequence[_N | Conflict | None]) -> _N | None:
    """Return what the name means to the user, or None if nothing. Raise Conflict if it is ambiguous.

    `found` has the outcomes of looking the name up, those among grants first. A Conflict stands for several others'.
    """
    namesakes = [each for each in found if each is not None and not isinstance(each, Conflict)]
    preferred = [each for each in namesakes if each.id == name] or [each for each in namesakes if each.user == user]
    if not preferred:
        for each in found:
            if isinstance(each, Conflict):
                raise each
        if len({each.user for each in namesakes}) > 1:
            ids = some([f"{each.id} ({each.user})" for each in namesakes], _MAX_LISTED)
            raise Conflict(f"name: several users have the name {name!r}; give one of the ids {ids}")
    candidates = preferred or namesakes
    live = [each for each in candidates if each.ended_at is None]
    return live[0] if live else max(candidates, key=lambda each: each.created_at, default=None)
