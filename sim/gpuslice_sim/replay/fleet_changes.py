"""The changes that `gpuslice whatif` can make to an exported fleet."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, model_validator

from gpuslice_placer.engine.model.config import DEFAULT_QUEUE, SchedulerConfig
from gpuslice_placer.engine.model.membership import QueueAccess
from gpuslice_shared.base.errors import BadInput, Denied
from gpuslice_shared.base.units import some
from gpuslice_shared.spec import files
from gpuslice_shared.spec.booking import BookingSpec
from gpuslice_shared.spec.fields import HostName, InputModel
from gpuslice_shared.spec.request import Role
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.events import Event
from gpuslice_sim.replay.workloads import ReplayRequest

R = TypeVar("R", bound=Role)
_MAX_NAMED = 12
_COPY = "-new-"  # An added host's name is that of its original, this, and a number.


class Addition(InputModel):
    """The value of `--add`: so many more hosts like an existing one."""

    like: HostName
    count: Annotated[int, Field(ge=1, le=10_000)] = 1

    @classmethod
    def from_flag(cls, text: str) -> "Addition":
        pairs = [[word.strip() for word in part.split("=", 1)] for part in text.split(",")]
        fields = {pair[0].lower(): pair[-1] for pair in pairs}
        if any(len(pair) != 2 for pair in pairs) or len(fields) != len(pairs):
            raise BadInput(f"--add: {text!r} is not like=HOST,count=N")
        try:
            return cls.parse(fields)
        except BadInput as error:
            raise BadInput(f"--add: {error}") from None


class _QueuesFile(SchedulerConfig):
    """The scheduling settings in a file, which may be a whole placer config or fleet file."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Drop the keys that are not about scheduling. This replaces the base class's check of the same name."""
        if "queues" not in data:
            raise ValueError("has no `queues`; write them as in the placer's config")
        # The cluster's own bookings stay, since a file's times, such as `tue 14:00`, would not mean the past.
        known = cls.model_fields.keys() - {"bookings"}
        return {key: value for key, value in data.items() if key in known and value is not None}


def read_settings(path: Path) -> dict[str, Any]:
    """Return the scheduling settings that a file gives: its queues, and any others."""
    config = files.load(_QueuesFile, path)
    return {"queues": {}} | {key: getattr(config, key) for key in config.model_fields_set}


def changed(fleet: Fleet, additions: Sequence[Addition], removals: Sequence[str], settings: dict[str, Any]) -> Fleet:
    """Return the fleet with hosts added and removed, and those settings replaced. A new host may copy a removed one."""
    hosts = fleet.by_name()
    for flag, name in [("--add", each.like) for each in additions] + [("--remove", name) for name in removals]:
        if name not in hosts:
            raise BadInput(f"{flag}: no host is named {name!r}; there are {some(list(hosts), _MAX_NAMED)}")
    for addition in additions:
        names = (f"{addition.like}{_COPY}{number}" for number in count(1))
        for name in islice((name for name in names if name not in hosts), addition.count):
            hosts[name] = hosts[addition.like]
    kept = [
        spec.model_copy(update={"name": name, "count": None}) for name, spec in hosts.items() if name not in removals
    ]
    if not kept:
        raise BadInput("--remove: no host would be left")
    fleet = fleet.model_copy(update=settings | {"hosts": tuple(kept)})
    return fleet.model_copy(update={"bookings": tuple(_possible_bookings(fleet))})


def retargeted(events: Sequence[Event], before: Fleet, after: Fleet) -> list[Event]:
    """Return the events with their requests' hosts and queues adapted to the changed fleet.

    `gpuslice run` names the host that it runs on, so added hosts would otherwise get no work, and a removed one's work
    would vanish. A request may use the copies of its hosts. If none of its hosts is left, it may use any.

    Work of `default`, or of a queue that has gone, moves to the one queue whose `users` newly name its user.
    """
    old, new = before.by_name(), after.by_name()
    successors = {name: [name] if name in new else [] for name in old}
    for name in [name for name in new if name not in old]:
        successors[name.rpartition(_COPY)[0]].append(name)

    def adapted(role: R) -> R:
        if not role.hosts:
            return role
        hosts = tuple(each for name in role.hosts for each in successors.get(name, [name]))
        return role.model_copy(update={"hosts": hosts})

    @cache
    def new_queue(user: str, queue: str) -> str:
        own = _own_queue(after, user)
        if queue == DEFAULT_QUEUE:  # A user who already had that queue chose `default` on purpose.
            return own if own != _own_queue(before, user) else queue
        return queue if queue in after.queues or own == DEFAULT_QUEUE else own

    def with_roles(request: ReplayRequest) -> ReplayRequest:
        if request.user and (queue := new_queue(request.user, request.queue)) != request.queue:
            request = request.model_copy(update={"queue": queue})
        if request.roles:
            request = request.model_copy(update={"roles": {key: adapted(role) for key, role in request.roles.items()}})
        return adapted(request)

    return [
        event.model_copy(update={"requests": tuple(map(with_roles, event.requests))}) if event.requests else event
        for event in events
    ]


def _own_queue(fleet: Fleet, user: str) -> str:
    """Return the one queue whose `users` name the user, or else `default`. A history has no groups."""
    try:
        return QueueAccess(fleet, user, exempt=True).choose()
    except Denied:
        return DEFAULT_QUEUE


def _possible_bookings(fleet: Fleet) -> Iterator[BookingSpec]:
    """Yield the bookings without the hosts that have gone. Like its work, a lost queue's booking goes to `default`."""
    hosts = fleet.by_name()
    for booking in fleet.bookings:
        remaining = tuple(name for name in booking.hosts if name in hosts)
        queue = booking.queue if booking.queue in (None, *fleet.queues) else DEFAULT_QUEUE
        if remaining or not booking.hosts:
            yield booking.model_copy(update={"hosts": remaining, "queue": queue})
