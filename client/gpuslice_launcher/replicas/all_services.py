"""`gpuslice service run --all`: runs every service of this user on this host, with a thread and a `Runner` for each."""

import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from gpuslice._models import Service
from gpuslice._sync import Client
from gpuslice_launcher.replicas import port_locks
from gpuslice_launcher.replicas.runner import Runner, is_fatal_at_start
from gpuslice_launcher.replicas.service_feed import ServiceFeed
from gpuslice_shared.base.errors import Blocked, Error
from gpuslice_shared.base.stderr import say
from gpuslice_shared.base.users import user_name

_SIGNAL_CHECK_INTERVAL_S = 0.2
_RETRY_DELAY_S = 2.0


class _ServiceThread(threading.Thread):
    """The thread of one service's runner. An error ends only this thread, and this service's replicas."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(daemon=True)
        self.runner = runner
        self.error: str | None = None
        self.last_seen: Service | None = None  # The service as it was when the runner was last told of it.

    def run(self) -> None:
        with closing(self.runner):
            try:
                self.runner.run()
            except Exception as error:
                self.error = str(error) if isinstance(error, Error) else repr(error)


class AllServicesRunner:
    """Starts a runner for each of the user's services as it appears, and retires it when the service has gone.

    Each runner takes the lock that `service run NAME` takes. So a service that has such a runner is left to it, and is
    taken over when that one has ended.
    """

    def __init__(self, client: Client, agents: Mapping[str, Path], *, indices: bool) -> None:
        self._client = client
        self._agents = agents
        self._indices = indices
        self._user = user_name(os.geteuid())
        self._threads: dict[str, _ServiceThread] = {}  # By the service's name.
        self._failures: dict[str, tuple[str, float]] = {}  # By name: why its runner last failed, and when to retry.
        self._feed_problem: str | None = None
        self._stop_signals = 0  # The count of SIGTERMs and SIGINTs so far.
        self._locks = [port_locks.try_lock(f"services-{self._user} {path}") for path in agents.values()]
        if not all(self._locks):
            raise Blocked("another `gpuslice service run --all` of yours runs on this host")

    def serve(self) -> None:
        """Serve until SIGTERM or SIGINT, then drain all services at once. A second signal skips the drain."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._count_stop_signal)
        try:
            with ServiceFeed(self._client) as feed:
                while not self._stop_signals:
                    self._check_feed(feed)
                    self._reconcile(feed.services or {})
                    feed.wait(_SIGNAL_CHECK_INTERVAL_S)
        finally:
            self._stop_runners()

    def _count_stop_signal(self, *_: object) -> None:
        self._stop_signals += 1

    def _check_feed(self, feed: ServiceFeed) -> None:
        """Print a new problem with the watch, or raise it if the watch has never worked and never will."""
        error = feed.problem
        if error and feed.services is None and is_fatal_at_start(error, self._agents):
            raise error
        problem = f"new and deleted services are not noticed: {error}; trying again" if error else None
        if problem and problem != self._feed_problem:
            say(problem)
        self._feed_problem = problem

    def _reconcile(self, services: Mapping[str, Service]) -> None:
        """Give each of the user's services a runner, and tell the runners what has changed."""
        wanted = {name: each for name, each in services.items() if each.user == self._user and _has_command(each)}
        for name, thread in list(self._threads.items()):
            if not thread.is_alive():
                del self._threads[name]
                if thread.error:
                    self._note_failure(name, thread.error)
            elif wanted.get(name) != thread.last_seen:
                thread.last_seen = wanted.get(name)
                thread.runner.on_service_changed(thread.last_seen)
        self._failures = {name: failure for name, failure in self._failures.items() if name in wanted}
        for name in sorted(wanted.keys() - self._threads.keys()):
            if name not in self._failures or time.monotonic() >= self._failures[name][1]:
                self._start(wanted[name])

    def _start(self, service: Service) -> None:
        try:
            runner = Runner(self._client, service.name, self._agents, indices=self._indices, watched=True)
        except Blocked as error:
            self._note_failure(service.name, str(error))
            return
        thread = self._threads[service.name] = _ServiceThread(runner)
        thread.last_seen = service
        thread.start()

    def _note_failure(self, name: str, message: str) -> None:
        """Put off the service's next runner. The message is printed unless it is the same as the last time."""
        if name not in self._failures or self._failures[name][0] != message:
            say(f"{name}: {message}; trying again")
        self._failures[name] = message, time.monotonic() + _RETRY_DELAY_S

    def _stop_runners(self) -> None:
        """Pass the stop signals on to every runner, and wait until all replicas have ended."""
        passed_on = 0
        while alive := [thread for thread in self._threads.values() if thread.is_alive()]:
            if passed_on < max(self._stop_signals, 1):
                passed_on += 1
                for thread in alive:
                    thread.runner.request_stop()
            alive[0].join(_SIGNAL_CHECK_INTERVAL_S)


def _has_command(service: Service) -> bool:
    """Whether any replica may have a command to run. The spec is that of the latest revision only."""
    return bool(service.spec.get("command")) or any(each.revision != service.revision for each in service.replicas)
