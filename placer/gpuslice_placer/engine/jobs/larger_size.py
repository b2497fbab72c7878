"""The size of the attempt that follows one which ran out of memory."""

from typing import Any

from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.scheduler.scheduler import Scheduler
from gpuslice_shared.spec.request import Role

_BISECTIONS = 10  # They find the largest size to within a thousandth of the last.


def larger_terms(scheduler: Scheduler, grant: Grant) -> dict[str, Any]:
    """Return the request's fields that double its size, or that come as near to that as it could ever be granted.

    There are none if it cannot grow. The roles of a gang all grow by the same factor, each up to its `max_memory`.
    """

    def could_start(terms: dict[str, Any]) -> bool:
        account = scheduler.accounts.blank_account(grant.with_terms(**terms))
        return scheduler.explainer.could_ever_fit(account.demand) and not scheduler.accounts.is_forbidden(account)

    doubled = _scaled_terms(grant, 2.0)
    if not doubled or could_start(doubled):
        return doubled
    best: dict[str, Any] = {}
    fits, too_large = 1.0, 2.0
    for _ in range(_BISECTIONS):
        factor = (fits + too_large) / 2
        terms = _scaled_terms(grant, factor)
        if could_start(terms):
            fits, best = factor, terms
        else:
            too_large = factor
    return best


def _scaled_terms(grant: Grant, factor: float) -> dict[str, Any]:
    """Return the request's fields that change when each role's size is multiplied by `factor`."""
    held_mib: dict[str | None, int] = {}
    for slot in grant.slots:
        for device in slot.devices:
            held_mib[slot.role] = max(held_mib.get(slot.role, 0), device.memory_mib)
    parts = grant.request.parts()
    if _lacked_host_memory(grant):
        sizes = {name: _scaled_host_memory(role, factor) for name, role in parts.items()}
    else:
        sizes = {name: _scaled_size(role, held_mib.get(name, 0), factor) for name, role in parts.items()}
    roles = grant.request.roles
    if not roles:
        return sizes[None]
    if not any(sizes.values()):
        return {}
    return {"roles": {name: role.model_copy(update=sizes[name]) for name, role in roles.items()}}


def _lacked_host_memory(grant: Grant) -> bool:
    """Whether the kernel killed a process of this attempt for its host memory, which more GPU memory cannot cure."""
    since = grant.started_at or 0.0
    return any(notice.code == "out_of_memory" and notice.at > since for notice in grant.notices)


def _scaled_host_memory(role: Role, factor: float) -> dict[str, Any]:
    mib = int(role.host_memory * factor)
    return {"host_memory": mib} if mib > role.host_memory else {}


def _scaled_size(role: Role, held_mib: int, factor: float) -> dict[str, Any]:
    """Return one role's new size, or nothing if it stays. A role with whole GPUs has no size to raise.

    The start is what a device really held. That may be more than was asked for, as with a share that has grown, or a
    MIG instance, and doubling the request could then give the same device again.
    """
    if not (role.memory or role.fraction or role.mig_profile):
        return {}
    if role.fraction and not role.max_memory:
        fraction = min(1.0, round(role.fraction * factor, 6))
        return {"fraction": fraction} if fraction > role.fraction else {}
    mib = int(held_mib * factor)
    if role.max_memory:
        mib = min(mib, role.max_memory)
    # A share that grew to its limit still gains by starting there, since the room is then sure to be its own.
    if mib <= (role.memory or held_mib):
        return {}
    size: dict[str, Any] = {"memory": mib, "fraction": None, "mig_profile": None}
    return size | {"isolation": "mig"} if role.mig_profile else size
