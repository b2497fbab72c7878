"""Runs a command as this process's child, in a slot on this host."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gpuslice._agent import SlotHandle
from gpuslice._internal import agent_sockets
from gpuslice._models import Grant
from gpuslice._sync import Client
from gpuslice_launcher.foreground.lease import BlockedSignals, RunResult, leave_exit_code, was_requeued
from gpuslice_launcher.process import containers
from gpuslice_launcher.process.command import IGNORED_BY_PYTHON, Command, report_exec_failure
from gpuslice_launcher.process.grace import wait_for_ending_slot
from gpuslice_shared.base.agent_socket import ask_agent
from gpuslice_shared.base.errors import Denied, Error
from gpuslice_shared.base.procs import shell_code

_SI_KERNEL = 0x80  # The `si_code` of a signal that the kernel sent, as it does for a key at the terminal.


class _ChildExit(NamedTuple):
    code: int
    interrupted: bool  # The terminal's Ctrl-C ended the command.
    told_to_end: bool  # This process passed on a signal that asks the command to end.
    key_pressed: bool  # The terminal sent the command a signal at some time, which it may have taken in its stride.


@contextmanager
def launch(client: Client, grant: Grant, command: Command, signals: BlockedSignals) -> Iterator[RunResult]:
    """Run the command in the grant's only slot, and yield how it ended. See `lease.run_under_lease`."""
    handle = SlotHandle.of(grant.slots[0], agent_sockets(client))
    relay = handle.relay()
    with relay.running():
        result = _run(client, grant, handle, command, signals)
        # The code 0 in the agent's hands means success, which a command that was told to end has not had.
        if not result.requeued and not (result.stopped_as and result.code == 0):
            result = result._replace(left_with_agent=leave_exit_code(handle, result.code))
        relay.pass_on()  # The agent's notices come before whatever the release says.
        yield result
        wait_for_ending_slot(handle)


def _run(client: Client, grant: Grant, handle: SlotHandle, command: Command, signals: BlockedSignals) -> RunResult:
    try:
        words, env = command.enter_slot(handle, supervises=True)
    except Denied:
        # The grant may have been preempted between becoming active and this call.
        if grant.requeue and client.get(grant.id).preemptions > grant.preemptions:
            return RunResult(1, requeued=True)
        raise
    try:
        pid = os.posix_spawnp(words[0], words, env, setsigmask=signals.original_mask, setsigdef=IGNORED_BY_PYTHON)
    except OSError as error:
        return RunResult(report_exec_failure(words[0], error.strerror))
    with containers.watching_for_escapes(words, pid):
        ended = _supervise(pid, signals)
    requeued = grant.requeue and not ended.told_to_end and _slot_is_ending(handle) and was_requeued(client, grant)
    cancelled = ended.told_to_end or (ended.key_pressed and ended.code != 0)
    return RunResult(ended.code, ended.interrupted, requeued, stopped_as="cancelled" if cancelled else None)


def _supervise(pid: int, signals: BlockedSignals) -> _ChildExit:
    """Pass signals on to the child until it exits."""
    key_pressed = False
    told_to_end = False
    while True:
        info = signal.sigwaitinfo(signals.awaited)
        if info.si_signo == signal.SIGCHLD:
            exited_pid, status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                code = os.waitstatus_to_exitcode(status)
                interrupted = key_pressed and code == -signal.SIGINT
                return _ChildExit(shell_code(code), interrupted, told_to_end, key_pressed)
        elif info.si_code == _SI_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT):
            key_pressed = True  # The terminal has sent the signal to the command too, so it is not passed on.
        else:
            os.kill(pid, info.si_signo)
            if info.si_signo not in (signal.SIGUSR1, signal.SIGUSR2):
                told_to_end = True


def _slot_is_ending(handle: SlotHandle) -> bool:
    """Return whether the agent is ending the slot, and so has signalled the command.

    The exit code cannot tell, since a preempted command may save its work and exit with 0. The agent can: it refuses
    to attach a process to a slot that is ending.
    """
    try:
        ask_agent(Path(handle.agent), op="attach", slot=handle.slot, supervises=True)
    except Error as error:
        return isinstance(error, Denied)
    return False
