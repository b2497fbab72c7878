"""The stored history and the answers that are made of it, as plain lists and dicts."""

from itertools import chain

from gpuslice_placer.engine.model.records import AuditRecord
from gpuslice_placer.store.history import NEWEST_AUDIT_RECORD
from gpuslice_placer.views.accounting import UsageReport


def stored_runs(store):
    return list(chain.from_iterable(store.history.runs(0, 1e12)))


def audit_log(store, since=0, user=None):
    """Return the audit records of a short log, oldest first."""
    step = store.history.audit_records(since, user, NEWEST_AUDIT_RECORD)
    assert step.position is None
    return [AuditRecord._make(row[2:]) for row in reversed(step.rows)]


def report(runs, by, since, until, price_lists=()):
    """Return the whole usage report of those runs."""
    usage = UsageReport(runs, by, since, until, price_lists)
    return {"rows": list(usage.finish())} | usage.summary()


async def whole(call):
    """Await a use case that answers in parts, and return its answer in one piece."""
    answer = {}
    async for part in await call:
        for key, value in part.items():
            if isinstance(value, list):
                answer.setdefault(key, []).extend(value)
            else:
                answer[key] = value
    return answer
