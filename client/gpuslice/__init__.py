"""The Python library of gpuslice: ask a cluster for GPUs, and keep a framework within what was granted.

    with gpuslice.Client() as client, client.hold(memory="10GiB") as grant:
        subprocess.run(["python", "train.py"], env=gpuslice.slot_environment(grant.slots[0]))

The names in `__all__` are public, and every module is private. To learn how a call travels, read `_sync.py` for the
public methods, `_operations.py` for what each one sends and how it retries, and `_connection.py` for the channels.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gpuslice_shared.base.errors import BadInput, Blocked, Conflict, Denied, Error, NotFound, Unavailable

if TYPE_CHECKING:
    from gpuslice._async import AsyncClient
    from gpuslice._checkpoint import checkpointed
    from gpuslice._frameworks import fit_tensorflow, fit_torch, memory_fraction, slot_environment
    from gpuslice._models import (
        AllowedUser,
        AuditEntry,
        Block,
        BookedGpus,
        Booking,
        BookingFields,
        Capacity,
        Change,
        DefragPlan,
        Delivery,
        Dependency,
        Detail,
        Device,
        EventExport,
        Explanation,
        FailedReplica,
        Filter,
        FleetHistory,
        FleetPoint,
        Gpu,
        GpuRef,
        Grant,
        GrantHistory,
        GrantPoint,
        Holder,
        Holding,
        Host,
        Identity,
        Impact,
        Info,
        JobList,
        JobRow,
        Layout,
        LeftOut,
        Loan,
        Loss,
        MeasuredUse,
        MigInstance,
        MigProfile,
        Move,
        NewToken,
        Notice,
        Occurrence,
        Overview,
        Plan,
        PlanHost,
        Process,
        Queue,
        QueueList,
        QueueModel,
        QueueUser,
        Reason,
        Refused,
        Replica,
        Report,
        RequestFields,
        RoleFields,
        Score,
        Service,
        ServiceChange,
        ServiceList,
        Shortfall,
        SignInLink,
        Slot,
        SlurmJob,
        Snapshot,
        Sweep,
        Token,
        Totals,
        Usage,
        UserRemoval,
        WaitingSweep,
        WaitPoint,
        Waste,
        WastefulGrant,
        WorkInTheWay,
    )
    from gpuslice._sync import Client

__all__ = [
    "AllowedUser",
    "AsyncClient",
    "AuditEntry",
    "BadInput",
    "Block",
    "Blocked",
    "BookedGpus",
    "Booking",
    "BookingFields",
    "Capacity",
    "Change",
    "Client",
    "Conflict",
    "DefragPlan",
    "Delivery",
    "Denied",
    "Dependency",
    "Detail",
    "Device",
    "Error",
    "EventExport",
    "Explanation",
    "FailedReplica",
    "Filter",
    "FleetHistory",
    "FleetPoint",
    "Gpu",
    "GpuRef",
    "Grant",
    "GrantHistory",
    "GrantPoint",
    "Holder",
    "Holding",
    "Host",
    "Identity",
    "Impact",
    "Info",
    "JobList",
    "JobRow",
    "Layout",
    "LeftOut",
    "Loan",
    "Loss",
    "MeasuredUse",
    "MigInstance",
    "MigProfile",
    "Move",
    "NewToken",
    "NotFound",
    "Notice",
    "Occurrence",
    "Overview",
    "Plan",
    "PlanHost",
    "Process",
    "Queue",
    "QueueList",
    "QueueModel",
    "QueueUser",
    "Reason",
    "Refused",
    "Replica",
    "Report",
    "RequestFields",
    "RoleFields",
    "Score",
    "Service",
    "ServiceChange",
    "ServiceList",
    "Shortfall",
    "SignInLink",
    "Slot",
    "SlurmJob",
    "Snapshot",
    "Sweep",
    "Token",
    "Totals",
    "Unavailable",
    "Usage",
    "UserRemoval",
    "WaitPoint",
    "WaitingSweep",
    "Waste",
    "WastefulGrant",
    "WorkInTheWay",
    "checkpointed",
    "fit_tensorflow",
    "fit_torch",
    "memory_fraction",
    "slot_environment",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name on first use. gRPC is slow to load, and every command starts through this package."""
        if name not in __all__:
            raise AttributeError(f"module 'gpuslice' has no attribute {name!r}")
        if name == "Client":
            module = "_sync"
        elif name == "AsyncClient":
            module = "_async"
        elif name == "checkpointed":
            module = "_checkpoint"
        elif name.islower():  # The only other public functions are those for frameworks.
            module = "_frameworks"
        else:
            module = "_models"
        return getattr(import_module(f"gpuslice.{module}"), name)
