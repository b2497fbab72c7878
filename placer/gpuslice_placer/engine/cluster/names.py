"""The index of live grants by name. A name is unique only among one user's live grants."""

from collections.abc import Iterator, Mapping, Sequence

from gpuslice_placer.engine.model.records import Grant
from gpuslice_shared.base.errors import Conflict
from gpuslice_shared.base.units import some

MAX_LISTED = 10  # The most grants that the error for an ambiguous name lists.


def only_one(name: str, grants: Sequence[Grant]) -> Grant:
    """Return the one grant that a name can mean. If there are several, raise Conflict with their ids."""
    if len(grants) == 1:
        return grants[0]
    listed = some([f"{grant.id} ({grant.user}'s, {grant.state})" for grant in grants], MAX_LISTED)
    raise Conflict(f"name: several users have a grant named {name!r}; give one of the ids {listed}")


class NameIndex(Mapping[str, Grant]):
    """The live grants by name and user. As a mapping it gives a name's only grant, and raises Conflict for several."""

    def __init__(self) -> None:
        self._by_name: dict[str, dict[str, Grant]] = {}

    def of(self, user: str, name: str | None) -> Grant | None:
        """Return the user's live grant of that name, or None."""
        by_user = self._by_name.get(name or "")
        return by_user.get(user) if by_user else None

    def of_all_users(self, name: str) -> list[Grant]:
        """Return the live grants of that name."""
        return list(self._by_name.get(name, {}).values())

    def add(self, grant: Grant) -> None:
        self._by_name.setdefault(grant.name, {})[grant.user] = grant

    def remove(self, grant: Grant) -> None:
        by_user = self._by_name[grant.name]
        del by_user[grant.user]
        if not by_user:
            del self._by_name[grant.name]

    def __getitem__(self, name: str) -> Grant:
        return only_one(name, list(self._by_name[name].values()))

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)
