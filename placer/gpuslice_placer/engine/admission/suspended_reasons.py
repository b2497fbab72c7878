"""What a suspended grant waits for, where the cause lies with its own GPU."""

from gpuslice_placer.engine.cluster import filters
from gpuslice_placer.engine.explain import messages
from gpuslice_placer.engine.explain.filter_counts import Miss
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.model.rejections import Rejection
from gpuslice_placer.engine.queues.account import GrantAccount
from gpuslice_placer.engine.queues.accounts import Accounts
from gpuslice_placer.engine.queues.guarantee import may_be_inside_quota


def out_of_line(grant: Grant) -> str:
    """Return the sentence on how a suspended grant goes on, for one that is not in line."""
    assert grant.suspension
    if grant.phase == "resuming":
        return "Its GPU state is being restored."
    if grant.phase == "suspending":
        return "Its GPU state is being copied to host memory."
    if grant.replica:
        return "It resumes when its service needs it."
    if grant.suspension.cause == "idle" and grant.suspension.resumes == "on_request":
        return (
            "It had done no work since it last came back, so it stays away for its queue's `suspend_idle_after`, "
            "or until `gpuslice resume`."
        )
    if grant.suspension.cause == "idle":
        return "It resumes once its GPU has room that no other work wants, or in its turn after `gpuslice resume`."
    return "It stays so until `gpuslice resume`."


def own_gpu_obstacle(accounts: Accounts, entry: GrantAccount) -> str | None:
    """Return the sentence on why the grant's GPU has no room for it now, or None if it has."""
    state, need = accounts.state, entry.demand.members[0].need
    (slot,) = entry.grant.slots
    (device,) = slot.own_devices
    host = state.hosts[slot.host]
    gpu = host.by_uuid.get(device.gpu)
    if gpu is None:
        return f"It can resume only on GPU {device.gpu}, which {host.name} no longer reports; it can still be released."
    rejection = filters.check_host(host, need) or filters.check_device(gpu, need, device.isolation)
    if rejection is None:
        return None
    held_by = messages.holders(state, gpu) if rejection >= Rejection.IN_USE else ""
    return f"It waits for {messages.describe(Miss(rejection, host, gpu), need)}{held_by}."


def who_may_pass(accounts: Accounts, entry: GrantAccount) -> str:
    """Return a space and a sentence if the grant's nearest quota is full, so that others may go first, else ""."""
    queue = next((queue for queue in entry.leaf.path if queue.quota[0]), None)
    if queue is None or may_be_inside_quota(entry):
        return ""
    has_quota = accounts.table.quota[0] > 0
    has_quota[[each.index for each in entry.leaf.path]] = False
    has_quota[accounts.tree.root.index] = False
    if not has_quota.any():
        return ""
    return f" The quota of queue {queue.name} is in use, so requests inside other queues' quotas go first."
