"""The tasks that reload the config and prune the history."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpuslice_placer.api.tokens import Tokens
from gpuslice_placer.background import bookings
from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.notifications.notifier import Notifier
from gpuslice_placer.store.store import Store
from gpuslice_placer.writer.audit import PLACER
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Error, Unavailable
from gpuslice_shared.spec import files

log = logging.getLogger(__name__)
_RELOADABLE_KEYS = {*SchedulerConfig.model_fields, "history", "audit_history", "tokens", "local_users", "notify"}
_PRUNE_EVERY_S = 3600.0
_PAUSE_FACTOR = 3  # The pause after a batch, as a multiple of its time. It leaves room for commits.


def _log_warnings(config: PlacerConfig) -> None:
    for warning in config.warnings():
        log.warning("%s", warning)


class Maintenance:
    """Reloads `placer.yaml`, and deletes what is older than its `history` and `audit_history`."""

    def __init__(self, writer: Writer, tokens: Tokens, notifier: Notifier, config: PlacerConfig, path: Path) -> None:
        self._writer = writer
        self._tokens = tokens
        self._notifier = notifier
        self._path = path
        self._started_with = config  # Its keys that cannot be reloaded stay in force.
        self._latest = config  # The last one that was loaded without an error.
        self.problem: str | None = None  # Why the last reload failed, for `gpuslice queues` to show.
        _log_warnings(config)

    async def follow_reloads(self) -> None:
        """Reload the config at each SIGHUP."""
        hangup = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
        while await hangup.wait():
            hangup.clear()
            await self._reload()

    async def _reload(self) -> None:
        """Put the file's reloadable settings in force. A file with an error changes nothing."""
        try:
            # The first `notify` entry imports Apprise, and no grant is to wait for that.
            config = await asyncio.to_thread(files.load, PlacerConfig, self._path)
        except (Error, OSError) as error:
            self.problem = f"The config was not reloaded, so the old one is in force: {error}"
            log.error("%s", self.problem)
            return
        self.problem = None
        self._latest = config
        _log_warnings(config)

        def apply(engine: Engine) -> None:
            engine.reconfigure(config)
            bookings.follow_config(engine)
            self._writer.audit(PLACER, "reload", str(self._path))

        self._writer.apply(apply)
        self._notifier.reconfigure(config.notify)
        try:
            await self._tokens.reconfigure(config)
        except Unavailable as error:
            log.error("a token that has left the config is refused here, but could not be revoked: %s", error)
        changed = [key for key, value in config if value != getattr(self._started_with, key)]
        need_restart = [key for key in changed if key not in _RELOADABLE_KEYS]
        note = f"; a change to {', '.join(need_restart)} needs a restart" if need_restart else ""
        log.info("reloaded %s%s", self._path, note)

    async def prune(self) -> None:
        """Delete old history and old audit records, until the task is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._prune_hourly(Store.prune, lambda: self._latest.history))
            tasks.create_task(self._prune_hourly(Store.prune_audit_log, lambda: self._latest.audit_history))

    async def _prune_hourly(self, delete_batch: Callable[..., int], keep_for: Callable[[], float | None]) -> None:
        """Delete what is older than `keep_for` says, in small batches, since commits share the store's thread."""
        pruned_at = -_PRUNE_EVERY_S
        while True:
            keep = keep_for()
            # A clock that is far ahead would make all of the history look old.
            if (
                keep
                and not self._writer.engine.timers.clock_in_doubt
                and time.monotonic() >= pruned_at + min(keep, _PRUNE_EVERY_S)
            ):
                pruned_at = time.monotonic()
                try:
                    # The setting is read for each batch, so that a reload can stop the deleting.
                    while keep := keep_for():
                        began = time.monotonic()
                        if not await self._writer.in_store(
                            partial(delete_batch, before=self._writer.engine.now - keep)
                        ):
                            break
                        await asyncio.sleep(_PAUSE_FACTOR * (time.monotonic() - began))
                except Unavailable as error:
                    log.error("%s", error)
            await asyncio.sleep(1)
