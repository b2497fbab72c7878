"""The values for queues."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class QueueModel:
    """A queue's quota and usage of one GPU model, in GPUs."""

    model: str
    quota: float
    limit: float | None
    used: float


@dataclass(frozen=True, kw_only=True)
class QueueUser:
    """One user's usage and pending requests within a queue."""

    name: str
    used: float
    waiting: int
    waiting_gpus: float


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A team's entitlement and its usage. Amounts are in GPUs, and include the queue's children."""

    name: str
    parent: str | None
    quota: float | None
    limit: float | None
    weight: float
    priority: int
    fair_share: float
    used: float
    borrowed: float
    waiting: int
    waiting_gpus: float
    pool: dict[str, str]
    models: tuple[QueueModel, ...]
    users: tuple[QueueUser, ...]


@dataclass(frozen=True, kw_only=True)
class QueueList:
    """All the queues, each parent before its children."""

    queues: tuple[Queue, ...]
    gpus: float
    problem: str | None
