"""The dispatcher: one process that waits for the grants of a spool's jobs, and starts a supervisor for each.

`Spool.ensure_dispatcher` starts it as `python -m gpuslice_launcher.detached.dispatcher CONFIG LOCK_FD`. The inherited
descriptor holds the spool's lock, so a spool has at most one dispatcher. A waiting job needs no process of its own.
"""

import os
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

from gpuslice import _config
from gpuslice._bulk import Bulk, chunks
from gpuslice._models import Grant
from gpuslice._sync import Client
from gpuslice_launcher.detached import linger, logs
from gpuslice_launcher.detached.logs import JobLog
from gpuslice_launcher.detached.spool import READY, Spool
from gpuslice_shared.base.errors import Denied, Error, Unavailable

_POLL_INTERVAL_S = 0.2
_RECONNECT_DELAY_S = 1.0
_RECHECK_DELAY_S = 5.0
_MAX_RENEW_INTERVAL_S = 120.0
_PRUNE_INTERVAL_S = 300.0
_AT_ONCE = 0.0  # A time on the monotonic clock that has always passed.


class Dispatcher:
    """Renews the grants of waiting jobs, starts a supervisor when one is active, and drops jobs whose grant has ended.

    The spool is the only record of the jobs, so a new dispatcher takes over from one that was killed.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._config = _config.load(spool.config)
        self._client = Client(spool.config)
        # The grants that have changed and need a check. None stands for all grants.
        self._changed: SimpleQueue[Grant | None] = SimpleQueue()
        self._check_token_at = _AT_ONCE
        # These three are keyed by grant id.
        self._next_check_at: dict[str, float] = {}
        self._supervisors: dict[str, subprocess.Popen[bytes]] = {}
        self._last_errors: dict[str, str] = {}  # An error that repeats is written to the job's log only once.
        threading.Thread(target=self._watch_placer, name="watch", daemon=True).start()

    def serve(self) -> None:
        """Dispatch jobs until the spool is empty and every supervisor has exited."""
        prune_at = time.monotonic() + _PRUNE_INTERVAL_S
        while True:
            grant_ids = self._spool.grant_ids()
            if not grant_ids and not self._supervisors:
                break
            if time.monotonic() > prune_at:
                prune_at = time.monotonic() + _PRUNE_INTERVAL_S
                logs.prune(self._spool.grant_ids_of_all_spools())
            if grant_ids != self._next_check_at.keys():
                # New jobs are due at once, and jobs that have left the spool are dropped.
                self._next_check_at = {each: self._next_check_at.get(each, _AT_ONCE) for each in sorted(grant_ids)}
            self._reap_supervisors()
            time.sleep(_POLL_INTERVAL_S)
            try:
                self._apply_changes()
                if time.monotonic() >= self._check_token_at:
                    self._check_token()
                self._check_due_jobs()
            except Error:  # The placer cannot be reached. What was due stays due.
                time.sleep(_RECONNECT_DELAY_S)
        logs.prune(self._spool.grant_ids_of_all_spools())

    def _watch_placer(self) -> None:
        """Feed the placer's change stream into `_changed`, for ever. This runs in a thread of its own."""
        while True:
            try:
                for change in self._client.watch():
                    if change.grant or change.snapshot:
                        self._changed.put(change.grant)
            except Error:
                self._check_token_at = _AT_ONCE  # The placer ends the stream of a token that is no longer valid.
            time.sleep(_RECONNECT_DELAY_S)

    def _reap_supervisors(self) -> None:
        """Forget the supervisors that have exited. A job that one has left in the spool is checked again."""
        for grant_id, supervisor in list(self._supervisors.items()):
            if supervisor.poll() is not None:
                del self._supervisors[grant_id]
                if grant_id in self._next_check_at:
                    self._next_check_at[grant_id] = _AT_ONCE

    def _apply_changes(self) -> None:
        """Make the jobs whose grants have changed due. A waiting job whose grant has ended needs no call."""
        with suppress(Empty):
            while True:
                grant = self._changed.get_nowait()
                if grant is None:
                    self._next_check_at = dict.fromkeys(self._next_check_at, _AT_ONCE)
                elif grant.id not in self._next_check_at:
                    continue
                elif grant.live or self._is_supervised(grant.id):
                    self._next_check_at[grant.id] = _AT_ONCE
                else:
                    self._drop_job(grant.id, _describe_end(grant))

    def _is_supervised(self, grant_id: str) -> bool:
        """Whether a supervisor runs the job. It may have been started by an earlier dispatcher."""
        return grant_id in self._supervisors or JobLog.with_id(grant_id).has_writer

    def _check_due_jobs(self) -> None:
        now = time.monotonic()
        # A supervisor renews its own grant.
        due = [each for each, at in self._next_check_at.items() if at <= now and each not in self._supervisors]
        for chunk in chunks(due):
            # An earlier chunk's error may have ended or postponed every job.
            self._check_jobs([each for each in chunk if self._next_check_at.get(each, inf) <= now])

    def _check_jobs(self, grant_ids: Sequence[str]) -> None:
        """Renew the jobs' grants, and act on their states. Raise Unavailable if the placer cannot be reached."""
        try:
            grants = {grant.id: grant for grant in Bulk(self._client).renew(grant_ids)}
            for grant_id in grant_ids:
                self._act_on(grant_id, grants.get(grant_id))
        except Unavailable:
            raise
        except Error as error:
            if self._reload_config() or not self._check_token():
                return
            if len(grant_ids) == 1:
                self._postpone(grant_ids[0], str(error))
                return
            for grant_id in grant_ids:  # One job's error must not keep the others from being renewed.
                if grant_id not in self._supervisors:
                    self._check_jobs([grant_id])

    def _act_on(self, grant_id: str, grant: Grant | None) -> None:
        """Do what the state of a job's grant, which has just been renewed, calls for."""
        if grant is None:
            self._drop_job(grant_id, "the placer no longer knows this grant")
            return
        log = JobLog.with_id(grant_id)
        ttl = grant.ttl_seconds or _MAX_RENEW_INTERVAL_S
        self._next_check_at[grant_id] = time.monotonic() + min(_MAX_RENEW_INTERVAL_S, ttl / 3)
        if log.has_writer:  # An earlier dispatcher started a supervisor, which still runs.
            self._next_check_at[grant_id] = time.monotonic() + _RECHECK_DELAY_S
        elif grant.state == "active":
            self._start_supervisor(grant, log)
        elif not grant.live:
            self._drop_job(grant_id, _describe_end(grant))

    def _postpone(self, grant_id: str, problem: str) -> None:
        """Note the problem in the job's log, and check the job again later."""
        self._next_check_at[grant_id] = time.monotonic() + _RECHECK_DELAY_S
        if self._last_errors.get(grant_id) != problem:
            self._last_errors[grant_id] = problem
            JobLog.with_id(grant_id).note(problem)

    def _reload_config(self) -> bool:
        """Take up the client config if it has changed, since it may hold a new token. Return whether it has."""
        with suppress(Error):
            config = _config.load(self._spool.config)
            if config != self._config:
                self._client = Client(self._spool.config)
                self._config = config
                return True
        return False

    def _check_token(self) -> bool:
        """Return whether the placer accepts this user. If it no longer accepts their token, end the waiting jobs."""
        self._check_token_at = time.monotonic() + _RECHECK_DELAY_S
        try:
            self._client.info()
        except Denied as error:
            if self._reload_config():
                return self._check_token()
            waiting = [grant_id for grant_id in self._next_check_at if not self._is_supervised(grant_id)]
            if self._config.token:  # Without one, the agent that vouches for the user may only be restarting.
                self._withdraw(waiting, str(error))
            for grant_id in list(self._next_check_at):
                if self._is_supervised(grant_id):
                    self._next_check_at[grant_id] = self._check_token_at
                else:
                    self._postpone(grant_id, str(error))
            return False
        return True

    def _withdraw(self, grant_ids: list[str], cause: str) -> None:
        """End these jobs, whose grants would otherwise start and hold slots in which nothing can run."""
        by_attempt = defaultdict(list)
        # The newest go first, so that none starts in the room that another gives up. An id ends with a counter.
        for grant_id in sorted(grant_ids, key=lambda each: (len(each), each), reverse=True):
            if attempt := JobLog.with_id(grant_id).attempt():
                by_attempt[attempt].append(grant_id)
        # A placer refuses this if it has never known the token, or is of release 0.3.0. The grants then expire.
        with suppress(Denied):
            for attempt, submitted_together in by_attempt.items():
                for chunk in chunks(submitted_together):
                    list(Bulk(self._client).withdraw(chunk, attempt))
                    for grant_id in chunk:
                        self._drop_job(grant_id, f"the job was withdrawn: {cause}")

    def _start_supervisor(self, grant: Grant, log: JobLog) -> None:
        """Start the job's supervisor, or release the grant if that is impossible.

        A command starts at most once for each placement, even if a supervisor or a dispatcher dies. A marker file,
        named after the slot, records the start.
        """
        try:
            with self._spool.path(grant.id).open("rb") as job_file:
                logs.make_private_folder(log.folder)
                lock = logs.try_lock(log.lock)
                if lock is None:  # A reader is probing the lock, which takes only a moment.
                    self._next_check_at[grant.id] = _AT_ONCE
                    return
                with lock:
                    log.start_marker(grant.slots[0].id).touch(0o600, exist_ok=False)
                    module = [sys.executable, "-P", "-m", "gpuslice_launcher.detached.supervisor"]
                    self._supervisors[grant.id] = subprocess.Popen(
                        [*module, str(self._spool.config), grant.id, str(lock.fileno())],
                        stdin=job_file,
                        pass_fds=[lock.fileno()],
                        start_new_session=True,
                    )
        except FileNotFoundError:  # The job's supervisor has just finished, and removed the job.
            pass
        except OSError as error:
            if isinstance(error, FileExistsError):  # The marker exists, yet no supervisor holds the lock.
                log.note("the process that attended it has died")
            else:
                log.note(f"it could not be started: {error}")
            self._client.release(grant.id, timeout=0, exit_code=1, attempt_number=grant.attempts)

    def _drop_job(self, grant_id: str, message: str) -> None:
        """Remove the job from the spool, and say why in its log."""
        self._next_check_at.pop(grant_id, None)
        self._last_errors.pop(grant_id, None)
        # If the file is gone, a supervisor ran the job to its end, and has said all there is to say.
        with suppress(FileNotFoundError):
            self._spool.path(grant_id).unlink()
            JobLog.with_id(grant_id).note(message)


def _describe_end(grant: Grant) -> str:
    message = f"{grant.name} is {grant.state}"
    if grant.reason and grant.reason.message:
        message += f": {grant.reason.message}"
    return message


def main(config: Path, lock_fd: int) -> None:
    """Become a daemon, print `READY` for the process that started this one, and serve until the spool is empty."""
    if os.fork():
        os._exit(0)
    spool = Spool(config)
    linger.leave_login(spool.agent_socket)
    dispatcher = Dispatcher(spool)
    lock: IO[bytes] | None = os.fdopen(lock_fd, "ab")
    print(READY, flush=True)
    os.chdir("/")
    for output in (1, 2):  # The starting process reads these until they close.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    try:
        while lock is not None:
            with lock:
                dispatcher.serve()
            # A job that was submitted just now found the lock held, and started no other dispatcher.
            lock = logs.try_lock(spool.lock) if spool.grant_ids() else None
    except Exception:
        for grant_id in spool.grant_ids():
            JobLog.with_id(grant_id).note(f"its dispatcher has failed:\n{traceback.format_exc()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # The watching thread is still in a gRPC call, so the interpreter is not shut down in the usual way.
