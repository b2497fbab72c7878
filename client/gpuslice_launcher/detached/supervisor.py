"""A detached job's supervisor: runs the command in its slot to the end, as `run` does in the foreground.

The dispatcher starts it as `python -m gpuslice_launcher.detached.supervisor CONFIG GRANT_ID LOCK_FD`, with the job's
file as its input. The inherited descriptor holds the log's lock. A dispatcher from before an upgrade starts the new
supervisor, so these arguments must not change.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuslice._models import Grant
from gpuslice._sync import Client
from gpuslice_launcher.detached.logs import JobLog
from gpuslice_launcher.detached.output import Output
from gpuslice_launcher.detached.spool import DetachedJob, Spool
from gpuslice_launcher.foreground import local, ssh
from gpuslice_launcher.foreground.lease import BlockedSignals, RunResult, run_under_lease
from gpuslice_shared.base.errors import Denied, Error, Unavailable
from gpuslice_shared.base.stderr import say


def main(config: Path, grant_id: str, lock_fd: int) -> None:
    """Run the job with its output going to its log, and remove it from the spool unless it is to run again."""
    os.set_inheritable(lock_fd, False)  # The lock must end with this process, whatever the command leaves running.
    signals = BlockedSignals.block()
    spool = Spool(config)
    try:
        job = DetachedJob.parse(sys.stdin.buffer.read())
    except Error as error:
        JobLog.with_id(grant_id).note(str(error))
        with Client(config) as client:
            if not client.release(grant_id, timeout=0, exit_code=1).retrying:
                spool.path(grant_id).unlink(missing_ok=True)
        return
    log = JobLog.with_id(grant_id, job.log_limit_mib)

    output_reader, output_writer = os.pipe()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output_writer, 1)
    os.dup2(output_writer, 2)
    with Output(output_reader, log.write) as output:
        try:
            with Client(config) as client:
                grant = _fetch_grant(client, grant_id)
                if grant.state == "suspended":  # The command has yet to start, and will do so in this same slot.
                    log.start_marker(grant.slots[0].id).unlink(missing_ok=True)
                # In both of these cases the job stays in the spool, and the dispatcher takes it up again.
                if grant.state != "active":
                    return
                if _run_job(client, config, grant, job, signals, output).requeued:
                    return
        except Denied as error:
            say(error)
            return  # The grant may not have been released, so the job stays in the spool for the dispatcher to end.
        except Error as error:
            say(error)
        spool.path(grant_id).unlink(missing_ok=True)


def _fetch_grant(client: Client, grant_id: str) -> Grant:
    """Return the grant, waiting for as long as the placer is away."""
    while True:
        try:
            return client.get(grant_id)
        except Unavailable:
            time.sleep(1)


def _run_job(
    client: Client, config: Path, grant: Grant, job: DetachedJob, signals: BlockedSignals, output: Output
) -> RunResult:
    """Run the command in its submitter's context, and release the grant unless it was requeued."""
    os.environ.clear()  # The dispatcher's environment is that of whichever login happened to start it.
    os.environ["PYTHONUNBUFFERED"] = "1"  # Otherwise the log would lag. The submitter's own value overrides this.

    @contextmanager
    def launch_in_context() -> Iterator[RunResult]:
        # The context is applied under the lease, so that the grant is released if the folder cannot be entered.
        job.surroundings.apply()
        with suppress(OSError):  # The user may no longer have these CPUs.
            os.sched_setaffinity(0, job.cpus)
        launch = ssh.launch if job.anywhere else local.launch
        with launch(client, grant, job.command, signals) as result:
            if result.stopped_as:
                # A detached job is cancelled through the placer. A signal comes from its host, which is shutting down.
                yield result._replace(stopped_as="lost")
            elif result.code and output.tells_of_out_of_memory():
                yield result._replace(stopped_as="out_of_memory")
            else:
                yield result

    return run_under_lease(client, grant, launch_in_context(), config)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
