"""The pass over the nominated grants: each starts, goes on waiting for work to exit, or loses its nomination."""

from collections.abc import Callable

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.cluster.state import State
from gpuslice_placer.engine.lifecycle import suspension
from gpuslice_placer.engine.lifecycle.lifecycle import Lifecycle
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.reservation import is_leaving
from gpuslice_placer.engine.queues.transaction import QuotaTransaction
from gpuslice_placer.engine.queues.tree import QuotaCounter


def start_nominated(lifecycle: Lifecycle, accounts: Accounts, sync: Callable[[], None]) -> None:
    """Start the nominated grants whose places have emptied, and withdraw the nominations that cannot succeed.

    `sync` brings the accounts up to date after each grant.
    """
    booked = accounts.booked
    for entry in [entry for entry in accounts.nominated.values() if entry.grant.in_line]:
        fits = _slots_fit(accounts, entry)
        exceeded = _exceeded_limits(entry)
        # If the victims took too long to exit, the grant would run into another's booking, or outlast its own.
        outlasts_booking = entry.in_booking and not booked.is_in_booking(entry.grant)
        if outlasts_booking or booked.in_the_way(entry.grant, entry.grant.promised):
            lifecycle.withdraw_nomination(entry.grant)
        elif fits and not exceeded and not accounts.is_forbidden(entry):
            if entry.grant.suspension:
                suspension.resume(lifecycle, entry.grant)
            else:
                lifecycle.start_nominated(entry.grant)
        elif not _awaits_an_exit(accounts.state, entry, exceeded):
            lifecycle.withdraw_nomination(entry.grant)
        sync()


def _slots_fit(accounts: Accounts, entry: GrantAccount) -> bool:
    """Whether all the slots that were promised to the grant fit now."""
    with QuotaTransaction(accounts) as transaction:
        for slot, member in zip(entry.grant.promised, entry.demand.members, strict=True):
            host = accounts.state.hosts[slot.host]
            if not filters.accepts_slot(host, slot, member.need):
                return False
            transaction.add_slot(host, slot)
    return True


def _awaits_an_exit(state: State, entry: GrantAccount, exceeded: list[QuotaCounter]) -> bool:
    """Whether work is still ending under one of the exceeded limits, or on one of the grant's nominated hosts."""
    if any(counter.ending for counter in exceeded):
        return True
    hosts = (state.hosts[slot.host] for slot in entry.grant.promised)
    return any(is_leaving(state, slot) for host in hosts for slot in host.slots.values())


def _exceeded_limits(entry: GrantAccount) -> list[QuotaCounter]:
    """Return the limits that a nominated grant would exceed if it started now, beside what runs, idles or is ending."""
    exceeded = []
    for counter in entry.limits:
        own = entry.nominated[counter.scope]
        in_use = counter.use - counter.nominated + counter.ending + counter.idle
        if own and in_use + own > counter.limit:
            exceeded.append(counter)
    return exceeded
