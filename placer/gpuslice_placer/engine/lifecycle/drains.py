"""Forced drains: stopping all work on a host, at once or at the time that its record names."""

from math import inf

from gpuslice_placer.engine.lifecycle.lifecycle import Lifecycle
from gpuslice_placer.engine.model.records import Grant, Reason, replace


class Drains:
    """Forces hosts' drains. The times are in the hosts' records, so a restart, an undo and a forecast all keep them."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._state = lifecycle.state
        self._first_due = inf
        self._records_version = -1  # The version of the records from which `_first_due` was computed.

    @property
    def wake_at(self) -> float:
        """When the next drain is to be forced. None is while the clock is in doubt, since the date may be wrong."""
        state = self._state
        if self._records_version != state.records_version:
            self._records_version = state.records_version
            times = (host.record.drain_by for host in state.hosts.values())
            self._first_due = min((at for at in times if at is not None), default=inf)
        return inf if self._lifecycle.timers.clock_in_doubt else self._first_due

    def force_due(self) -> None:
        """Force the drains whose time has come."""
        now = self._lifecycle.clock.now
        if self.wake_at > now:
            return
        for name, host in list(self._state.hosts.items()):
            if host.record.drain_by is not None and host.record.drain_by <= now:
                self.force(name)

    def force(self, name: str) -> None:
        """Stop every grant that runs on the host. One that asked to be requeued is pending again afterwards."""
        record = self._state.hosts[name].record
        if record.drain_by is not None:
            self._state.put_host(name, replace(record, drain_by=None))
        message = with_note(f"An admin drained host {name}.", record.note)
        for grant in self.running_on(name):
            if grant.request.requeue:
                # To its holder this is a preemption, which clients of every release answer by waiting for new slots.
                # `stopped_as` gives the result if the grant is ended before it is pending again.
                told = self._lifecycle.notify(replace(grant, stopped_as="drained"), name, "drained", message)
                self._lifecycle.preempt(told, message)
            else:
                self._lifecycle.end(grant, "released", Reason("drained", message))

    def running_on(self, name: str) -> list[Grant]:
        """Return each grant that has a slot on the host which has not been told to end."""
        state = self._state
        slots = state.hosts[name].slots.values()
        grant_ids = dict.fromkeys(state.owners[slot.id] for slot in slots if slot.id in state.owners)
        grants = (state.grants[grant_id] for grant_id in grant_ids)
        return [grant for grant in grants if any(slot.host == name and slot.running for slot in grant.slots)]


def with_note(sentence: str, note: str) -> str:
    """Return the sentence, followed by the admin's note if there is one."""
    return f'{sentence} The admin\'s note is "{note}".' if note else sentence
