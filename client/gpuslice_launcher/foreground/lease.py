"""Holds a grant while its command runs, and releases it with the command's exit code."""

import signal
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from math import inf
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from gpuslice._agent import SlotHandle
from gpuslice._models import Grant, Notice
from gpuslice._operations import will_requeue
from gpuslice._sync import Client, renewing
from gpuslice_launcher.process.grace import ENDING_SIGNALS
from gpuslice_shared.base.agent_socket import ask_agent
from gpuslice_shared.base.errors import Denied, Error, Unavailable
from gpuslice_shared.base.stderr import say
from gpuslice_shared.base.units import format_duration

# `run` passes these signals on to its command.
FORWARDED_SIGNALS = (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_MAX_WARNING_LEAD_S = 300.0
_RELEASE_PATIENCE_S = 60.0
# The codes of the placer's own notices. The agent's come through the slot's relay.
_PRINTED = ("idle", "grace", "drain")


class BlockedSignals(NamedTuple):
    """The signals that this process has blocked, so that its main thread can take them with `sigwait`."""

    awaited: set[signal.Signals]  # SIGCHLD, and each forwarded signal that the caller does not ignore.
    original_mask: Iterable[int]  # The signal mask from before, which the command is given.

    @classmethod
    def block(cls) -> "BlockedSignals":
        """Block the signals, so that each stays pending until it is taken, and comes with its sender.

        Call this before gRPC starts its threads. They inherit the mask, and would otherwise receive the signals.
        """
        awaited = {signal.SIGCHLD}
        awaited.update(number for number in FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        return cls(awaited, signal.pthread_sigmask(signal.SIG_BLOCK, awaited))


class RunResult(NamedTuple):
    """How one run of a command ended."""

    code: int  # The exit code, as a shell would report it.
    interrupted: bool = False  # Ctrl-C ended it.
    requeued: bool = False  # It was preempted or is retried, and its grant waits for new slots.
    left_with_agent: bool = False  # The slot's agent has the exit code, and will pass it on to the placer.
    stopped_as: str | None = None  # The grant's result, if this process knows that the command was cut short.


def run_under_lease(
    client: Client, grant: Grant, launch: AbstractContextManager[RunResult], config: Path | None = None
) -> RunResult:
    """Run a command while renewing its grant, and then release the grant unless it was requeued.

    Entering `launch` runs the command to its end. `launch` is left only after the release, so that it can clean up
    after the processes that the release ends.

    A detached job passes the path of its client `config`. The release then waits for an absent placer, and reads the
    config again if the token has been replaced meanwhile.
    """
    result = RunResult(1)
    if grant.attempts > 1:
        say(f"{grant.name}: attempt {grant.attempts} of {grant.retries + 1} starts")
    with renewing(client, grant, _EndWarner(grant).check), ExitStack() as stack:
        try:
            result = stack.enter_context(launch)
        except Error as error:
            if not grant.retries:
                raise
            say(error)  # The command could not be started, which is a failure like any other.
        finally:
            if result.requeued:
                say(
                    f"{grant.name} was stopped {_why_stopped(client, grant)}; its command starts again once it has room"
                )
            elif _release(client, grant, result, config):
                result = result._replace(requeued=True)
    return result


def _why_stopped(client: Client, grant: Grant) -> str:
    """Return the cause of the requeue that has happened since `grant` was fetched, as words that follow "stopped"."""
    with suppress(Error):
        for notice in client.get(grant.id).notices:
            if notice.code == "drained" and notice not in grant.notices:
                return f"by a drain of host {notice.host}"
    return "for other work"


def was_requeued(client: Client, grant: Grant) -> bool:
    """Return whether the grant has been preempted since `grant` was fetched, and is to run again."""
    try:
        current = client.get(grant.id)
    except (Unavailable, Denied):
        return True  # The caller goes on to wait for the grant, and learns the truth then.
    preempted = current.preemptions > grant.preemptions
    return preempted and current.live and (current.state != "draining" or will_requeue(current))


def leave_exit_code(handle: SlotHandle, code: int) -> bool:
    """Give the command's exit code to the slot's agent, in case no release reaches the placer. Return whether it did.

    An agent refuses the code if the slot is ending, or if it is of release 0.3.0.
    """
    with suppress(Error):
        ask_agent(Path(handle.agent), op="exit", slot=handle.slot, exit_code=code)
        return True
    return False


def _release(client: Client, grant: Grant, result: RunResult, config: Path | None) -> bool:
    """Release the grant with the exit code, and tell the user if it had ended for another reason.

    Return whether the grant lives on for another attempt.
    """
    try:
        ended = _release_patiently(client, grant, result, is_detached=config is not None)
    except Error as error:
        if config and isinstance(error, Denied):
            with Client(config) as new_client:
                return _release(new_client, grant, result, None)
        if result.left_with_agent:
            say(f"{grant.name} will be released through its agent, which has the exit code: {error}")
        elif isinstance(error, Denied):  # If its user has been removed, the grant has ended already.
            say(f"{grant.name} has stopped, and the placer no longer accepts your calls: {error}")
        else:
            say(f"{grant.name} could not be released, and will end by itself: {error}")
        return False
    if ended.retrying or (ended.live and ended.attempts > grant.attempts > 0):
        say(f"{grant.name}: {_why_retried(grant, ended)}")
        return True
    if ended.reason and ended.result != "succeeded":
        say(f"{ended.name} is {ended.state}: {ended.reason.message}")
    # A failure that has a reason is the slot's, and not the command's own.
    cut_short = bool(ended.reason) if ended.result == "failed" else ended.result not in (None, "succeeded")
    if cut_short and not result.interrupted:  # Whoever pressed Ctrl-C knows.
        say(f"{ended.name} was cut short: its result is {ended.result}, and its command exited with {result.code}")
    return False


def _why_retried(grant: Grant, latest: Grant) -> str:
    """Return the placer's account of the attempt that has just ended. It has none until the grant has drained."""
    if latest.state != "draining":
        for notice in reversed(latest.notices):
            if notice.code == "retry":
                return notice.message
    cause = f" {latest.reason.message}" if latest.reason else ""
    return f"Attempt {grant.attempts} of {grant.retries + 1} is over, and another follows.{cause}"


def _release_patiently(client: Client, grant: Grant, result: RunResult, *, is_detached: bool) -> Grant:
    """Release the grant, and wait for an absent placer for as long as that is worth it.

    Nobody waits for a detached job, so it tries for ever. A foreground `run` tries again only if no agent has the exit
    code, and stops at a signal or after a while. If another attempt may follow, only a signal stops it.
    """
    may_retry = 0 < grant.attempts <= grant.retries and result.code != 0 and not result.stopped_as
    deadline = time.monotonic() + _RELEASE_PATIENCE_S
    announced = False
    while True:
        try:
            return client.release(
                grant.id, timeout=30, exit_code=result.code, result=result.stopped_as, attempt_number=grant.attempts
            )
        except Unavailable as error:
            if is_detached:
                time.sleep(1)
                continue
            if not may_retry and (result.left_with_agent or result.interrupted or time.monotonic() >= deadline):
                raise
            if not announced:
                announced = True
                how_long = "until it is back" if may_retry else f"for {format_duration(_RELEASE_PATIENCE_S)}"
                say(f"{error}; trying {how_long} to report the exit code")
            if signal.sigtimedwait(ENDING_SIGNALS, 1):
                raise


def _is_of_earlier_run(notice: Notice, grant: Grant) -> bool:
    """Whether a notice about a host is outdated, since the grant has been placed again."""
    was_stopped = any(each.code in ("drained", "retry") and each.at >= notice.at for each in grant.notices)
    return was_stopped or all(slot.host != notice.host for slot in grant.slots)


class _EndWarner:
    """Warns the user before a grant is ended by a drain, for being idle, or for reaching its time limit.

    It also says when the grant is found suspended or resumed, since a suspended command only seems to hang.
    Each time limit gets one warning, when a tenth of it is left, or five minutes if that is less.
    """

    def __init__(self, grant: Grant) -> None:
        # The grant's own start time is not used, since this host's clock may differ from the placer's.
        # It may have been suspended before its command started.
        self._started_at = time.monotonic() - grant.suspended_seconds
        self._warned_limit: float | None = None
        self._last_notice_at = 0.0
        self._was_suspended = False

    def check(self, grant: Grant) -> float:
        """Print the warnings that are due, and return the seconds until the next check is needed."""
        new_notices = [each for each in grant.notices if each.code in _PRINTED and each.at > self._last_notice_at]
        for notice in new_notices:
            self._last_notice_at = notice.at
            if notice.code != "drain" or not _is_of_earlier_run(notice, grant):
                say(f"{grant.name}: {notice.message}")

        if grant.state == "suspended" and not self._was_suspended:
            self._was_suspended = True
            say(f"{grant.name} is suspended" + (f": {grant.reason.message}" if grant.reason else ""))
        elif grant.state == "active" and self._was_suspended:
            self._was_suspended = False
            say(f"{grant.name} has been resumed")

        limit = grant.time_limit_seconds
        if not limit or limit == self._warned_limit or grant.state != "active":
            return inf
        seconds_left = self._started_at + limit + grant.suspended_seconds - time.monotonic()
        until_warning = seconds_left - min(_MAX_WARNING_LEAD_S, limit / 10)
        if until_warning > 0:
            return until_warning
        self._warned_limit = limit
        say(
            f"{grant.name} reaches its time limit in {format_duration(max(1, seconds_left))}; "
            f"`gpuslice update {quote(grant.name)} --time-limit` can raise it"
        )
        return inf
