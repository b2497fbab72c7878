"""Submits detached jobs: asks for their grants, stores them in the spool, and makes sure that a dispatcher runs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from shutil import rmtree

from gpuslice._bulk import CHUNK, Bulk
from gpuslice._models import Grant, Refused, RequestFields
from gpuslice._sync import Client
from gpuslice_launcher.detached.logs import JobLog
from gpuslice_launcher.detached.spool import DetachedJob, Spool
from gpuslice_launcher.process import command_records
from gpuslice_launcher.process.command_records import CommandRecord
from gpuslice_shared.base.errors import Error
from gpuslice_shared.base.progress import Progress
from gpuslice_shared.base.states import DETACHED_TAG

# The default ttl is long, since a user without a token cannot renew while the agent is away. That costs little: the
# death of a supervisor is noticed at once, without the ttl.
TTL = "10m"
# Each detached job's grant has this tag. Its value is the host that has the job's spool and log.
TAG = DETACHED_TAG


def submit(client: Client, config: Path, jobs: Sequence[tuple[RequestFields, DetachedJob]]) -> list[Grant]:
    """Submit each job with its named request, and return the grants. If any step fails, all are withdrawn."""
    spool = Spool(config)
    bulk = Bulk(client)
    attempt = os.urandom(8).hex()
    requests = [request for request, _ in jobs]
    grants: list[Grant] = []
    try:
        with Progress("submitting", len(jobs)) as progress:
            for grant in progress.each(bulk.acquire(requests, attempt)):
                if not grant.live:
                    raise Refused(grant)
                grants.append(grant)
                JobLog.create(grant, attempt)
            by_id = {grant.id: job for grant, (_, job) in zip(grants, jobs, strict=True)}
            command_records.save({grant_id: _record_of(job) for grant_id, job in by_id.items()})
            spool.add(by_id)
        spool.ensure_dispatcher()
    except BaseException:
        for grant in grants:
            with suppress(OSError):
                rmtree(JobLog.with_id(grant.id).folder, ignore_errors=True)
                spool.path(grant.id).unlink()
        names = [str(request["name"]) for request in requests]
        _withdraw(bulk, attempt, answered=names[: len(grants)], unanswered=names[len(grants) : len(grants) + CHUNK])
        raise
    return grants


def _record_of(job: DetachedJob) -> CommandRecord:
    command = job.command
    return CommandRecord(command.words, job.surroundings.folder, command.indices, job.anywhere, job.log_limit_mib)


def _withdraw(bulk: Bulk, attempt: str, *, answered: list[str], unanswered: list[str]) -> None:
    """Withdraw the grants of a submission that has failed. `unanswered` are those that its last call may have made.

    The newest go first, so that a waiting grant does not start in the room that an earlier one gives up. The
    unanswered ones also go last, since the first withdrawal may overtake a call that the placer is still working on.
    """
    with suppress(Error), Progress("withdrawing", len(answered)) as progress:
        list(bulk.withdraw(unanswered[::-1], attempt))
        list(progress.each(bulk.withdraw(answered[::-1], attempt)))
        list(bulk.withdraw(unanswered[::-1], attempt))
