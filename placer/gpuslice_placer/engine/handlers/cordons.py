"""The admins' commands that cordon, drain and resume a host, or cordon and resume one of its GPUs."""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal, Self

from pydantic import model_validator

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import hosts, pins
from gpuslice_placer.engine.lifecycle.drains import with_note
from gpuslice_placer.engine.model.records import replace
from gpuslice_shared.base.calendar_times import calendar_time
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.times import format_moment, moment
from gpuslice_shared.base.units import DAY, some
from gpuslice_shared.spec.fields import InputModel, KeyProblem, Name, Text

_MAX_NOTICE_DAYS = 366
_MAX_NAMED = 10
_ACTIONS_OF = {"force": ("drain",), "by": ("drain",), "note": ("cordon", "drain"), "gpu": ("cordon", "resume")}


class HostChange(InputModel):
    """An admin's command about a host, with its options."""

    action: Literal["cordon", "drain", "resume", "remove"]
    force: bool = False
    by: Name | None = None  # When the drain is to be forced, as the admin wrote it.
    note: Text | None = None  # Without one, an earlier note stays.
    gpu: Name | None = None  # An index or a UUID.

    @model_validator(mode="after")
    def _options_match_action(self) -> Self:
        for option, actions in _ACTIONS_OF.items():
            if getattr(self, option) not in (None, False) and self.action not in actions:
                raise KeyProblem(option, f"applies only to {' and '.join(actions)}")
        if self.force and self.by:
            raise KeyProblem("by", "does not go with force, which drains the host now")
        return self

    def __str__(self) -> str:
        """The options, as the audit log shows them."""
        options = self.force and "with force", self.gpu and f"GPU {self.gpu}", self.by and f"by {self.by}", self.note
        return ", ".join(option for option in options if option)


def check_change(engine: Engine, name: str, change: HostChange, now: float) -> None:
    """Raise the error that `apply_change` would at the time `now`, and change nothing."""
    host = hosts.host_named(engine, name)
    if change.gpu:
        pins.gpu_named(host, change.gpu)
    if change.by:
        _time_to_force(engine, change.by, now)


def apply_change(engine: Engine, name: str, change: HostChange) -> None:
    """Carry out the command."""
    check_change(engine, name, change, engine.now)
    if change.action == "remove":
        hosts.remove(engine, name)
    elif change.gpu:
        _change_gpu(engine, name, change.gpu, change)
    elif change.action == "resume":
        _resume(engine, name)
    else:
        _close(engine, name, change)


def _moment_or_named_day(text: str, now: float, utc_offset: Callable[[float], float]) -> float:
    """Parse a time, which may name a day as a booking's does, such as `fri 18:00`."""
    try:
        return moment(text, now, utc_offset)
    except BadInput:
        wall = calendar_time(text, now + utc_offset(now), "UTC").wall
        return wall - utc_offset(wall - utc_offset(wall))


def _time_to_force(engine: Engine, text: str, now: float) -> float:
    try:
        at = _moment_or_named_day(text, now, engine.clock.utc_offset)
    except BadInput as error:
        raise BadInput(f"by: {error}") from None
    if at <= now:
        raise BadInput(f"by: {text!r} has passed; force drains the host now")
    if at > now + _MAX_NOTICE_DAYS * DAY:
        raise BadInput(f"by: {text!r} is more than {_MAX_NOTICE_DAYS} days away, which is the limit")
    return at


def _change_gpu(engine: Engine, name: str, gpu_name: str, change: HostChange) -> None:
    host = engine.state.hosts[name]
    uuid = pins.gpu_named(host, gpu_name).uuid
    notes = dict(host.record.cordoned_gpus)
    earlier_note = notes.pop(uuid, "")
    if change.action == "cordon":
        notes[uuid] = earlier_note if change.note is None else change.note
    engine.state.put_host(name, replace(host.record, cordoned_gpus=notes))


def _close(engine: Engine, name: str, change: HostChange) -> None:
    """Cordon or drain the host. A time that was set earlier stays, unless the command gives another."""
    before = engine.state.hosts[name].record
    note = before.note if change.note is None else change.note
    drain_by = _time_to_force(engine, change.by, engine.now) if change.by else before.drain_by
    engine.state.put_host(name, replace(before, note=note, drain_by=drain_by))
    if change.action == "drain":
        hosts.drain(engine, name, force=change.force)
    else:
        hosts.cordon(engine, name, True)
    if change.by and drain_by is not None and (drain_by, note) != (before.drain_by, before.note):
        when = format_moment(drain_by, engine.clock.utc_offset)
        message = with_note(f"Host {name} is being drained, and work that still runs there at {when} is stopped.", note)
        _tell_owners(engine, name, f"Host {name} will be drained at {when}", message)


def _resume(engine: Engine, name: str) -> None:
    """Open the host and all its GPUs to work, and call off its drain."""
    before = engine.state.hosts[name].record
    opened = replace(before, cordoned=False, draining=False, drain_by=None, note="", cordoned_gpus={})
    engine.state.put_host(name, opened)
    if before.drain_by is not None:
        called_off = f"The drain of host {name} is called off"
        _tell_owners(engine, name, called_off, f"{called_off}, and work there goes on.")


def _tell_owners(engine: Engine, name: str, subject: str, message: str) -> None:
    """Give a notice to each grant that runs on the host, and send each of their users one notification."""
    names = defaultdict[str, list[str]](list)  # By user.
    for grant in engine.drains.running_on(name):
        if not grant.replica:  # A service moves its replicas by itself.
            engine.lifecycle.notify(grant, name, "drain", message)
            names[grant.user].append(grant.name)
    for user, theirs in names.items():
        body = f"{message} These grants of {user} run there: {some(theirs, _MAX_NAMED)}."
        engine.state.notify_user(user, engine.now, subject, body)
