"""Who may use a queue, by its `users` and `groups`, and which queue takes a request that names none."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuslice_placer.engine.model.config import DEFAULT_QUEUE, QueueSpec, SchedulerConfig
from gpuslice_shared.base.errors import Denied
from gpuslice_shared.base.units import some

_MAX_NAMED = 8  # The most queues, groups or users that a message lists.


class QueueAccess(NamedTuple):
    """One person's access to the queues. It is the same rule for requests, services, bookings and replay."""

    config: SchedulerConfig
    user: str
    groups: frozenset[str] | None = frozenset()  # None if they are unknown, which admits to no group's queue.
    bound_to: Sequence[str] = ()  # The queues of a token, each with its children. Empty means all.
    exempt: bool = False  # Whether `users` and `groups` bar nothing, as for an admin.

    def may_use(self, queue: str) -> bool:
        return self.is_in_bounds(queue) and self._barred_by(queue) is None

    def is_in_bounds(self, queue: str) -> bool:
        return not self.bound_to or any(name in self.bound_to for name, _ in self.config.lineage(queue))

    def usable(self) -> list[str]:
        """Return the queues that the person may use, in the config's order."""
        return [name for name in dict.fromkeys((*self.config.queues, DEFAULT_QUEUE)) if self.may_use(name)]

    def require(self, queue: str) -> None:
        """Raise `Denied`, with the reason and the queues that would do, unless the person may use the queue."""
        if not self.is_in_bounds(queue):
            allowed = ", ".join(self.bound_to)
            raise Denied(f"queue: {self.user} may use only {allowed}, not {queue}; name one with `--queue`")
        barrier = self._barred_by(queue)
        if barrier is None:
            return
        spec = self.config.queues[barrier]
        subject = "it" if barrier == queue else f"{barrier}, above it,"
        message = f"queue: {self.user} may not use {queue}, since {subject} is only for {_members(spec)}"
        if self.groups is None and any(each.groups for each in self.config.queues.values()):
            message += "; this host's agent has not told your groups, and may need an upgrade"
        usable = self.usable()
        advice = f"`--queue` can name {some(usable, _MAX_NAMED)}" if usable else "ask an admin for a queue"
        raise Denied(f"{message}; {advice}")

    def choose(self) -> str:
        """Return the queue for a request that names none, or raise `Denied` if there are several or none."""
        candidates = self._own_queues()
        if not candidates and not self.may_use(DEFAULT_QUEUE):
            candidates = [name for name in dict.fromkeys(self.bound_to) if self.may_use(name)]
        if len(candidates) > 1:
            raise Denied(
                f"queue: {self.user} has several queues: {some(candidates, _MAX_NAMED)}; "
                "name one with `--queue`, in GPUSLICE_QUEUE, or as `queue:` in client.yaml"
            )
        if candidates:
            return candidates[0]
        queue = self.bound_to[0] if self.bound_to and not self.may_use(DEFAULT_QUEUE) else DEFAULT_QUEUE
        self.require(queue)
        return queue

    def _own_queues(self) -> list[str]:
        """Return the usable queues that name the person, without `default`. A child stands in for its ancestors."""
        named = [
            name
            for name, spec in self.config.queues.items()
            if self._is_named_by(spec) and name != DEFAULT_QUEUE and self.may_use(name)
        ]
        ancestors = {above for name in named for above, _ in self.config.lineage(name) if above != name}
        return [name for name in named if name not in ancestors]

    def _barred_by(self, queue: str) -> str | None:
        """Return the nearest of the queue and its ancestors that has members and does not name the person."""
        if not self.exempt:
            for name, spec in self.config.lineage(queue):
                if spec.has_members and not self._is_named_by(spec):
                    return name
        return None

    def _is_named_by(self, spec: QueueSpec) -> bool:
        return self.user in (spec.users or ()) or bool(self.groups and self.groups.intersection(spec.groups or ()))


def _members(spec: QueueSpec) -> str:
    parts = [
        f"{kind}{'s' if len(names) > 1 else ''} {some(list(names), _MAX_NAMED)}"
        for kind, names in (("group", spec.groups), ("user", spec.users))
        if names
    ]
    return " and ".join(parts) or "admins"
