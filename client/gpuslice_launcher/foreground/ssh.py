"""`run --anywhere`: runs a command in each of a grant's slots, over the user's own ssh.

On each host, ssh starts the hidden command `gpuslice member`, which is in `ssh_member.py`.
"""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpuslice._agent import SlotHandle, local_agents
from gpuslice._internal import agent_sockets
from gpuslice._models import Grant, Slot
from gpuslice._sync import Client
from gpuslice_launcher.foreground import ssh_member
from gpuslice_launcher.foreground.lease import BlockedSignals, RunResult, was_requeued
from gpuslice_launcher.process.command import Command, ProcessContext
from gpuslice_launcher.process.grace import pause
from gpuslice_launcher.process.pipes import write_all
from gpuslice_shared.base.errors import BadInput, Error
from gpuslice_shared.base.procs import shell_code
from gpuslice_shared.base.stderr import say

_EXIT_SSH_FAILED = 255
_POLL_INTERVAL_S = 5.0
_FINAL_OUTPUT_TIMEOUT_S = 5.0

# Each member's process on this host, which is usually ssh, by the member's rank.
_Members = dict[int, subprocess.Popen[bytes]]


def ssh_command() -> list[str]:
    """Return the program and options with which to reach other hosts: GPUSLICE_SSH, or else plain ssh."""
    try:
        return shlex.split(os.environ.get("GPUSLICE_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise BadInput(f"GPUSLICE_SSH: {error}") from None


def remote_command(host: str, subcommand: str) -> list[str]:
    """Return the command line that starts one of gpuslice's hidden commands on the host, without a terminal."""
    remote_gpuslice = os.environ.get("GPUSLICE_REMOTE") or "gpuslice"
    return [*ssh_command(), "-T", "--", host, f"{remote_gpuslice} {subcommand}"]


@contextmanager
def launch(client: Client, grant: Grant, command: Command, signals: BlockedSignals) -> Iterator[RunResult]:
    """Run the command in every slot of the grant, and yield how it ended. See `lease.run_under_lease`.

    Some members may still be running at the yield. The caller's release ends them, and they are reaped after it.
    """
    agents = agent_sockets(client)
    context = ProcessContext.capture()
    with suppress(Error):  # A login host has no agent.
        agents = dict(local_agents(agents))
    members: _Members = {}
    with ExitStack() as stack:
        stack.callback(_reap, members)
        for rank, slot in enumerate(grant.slots):
            message = ssh_member.start_message(SlotHandle.of(slot, agents), command, context)
            members[rank] = _start_member(slot, agents, message, forward_stdin=rank == 0)
        stack.enter_context(_periodic_wakeups())
        yield _supervise(client, grant, dict(members), signals)
        _wait_for_grace(client, grant, members)


def _start_member(
    slot: Slot, agents: Mapping[str, Path], message: bytes, *, forward_stdin: bool
) -> subprocess.Popen[bytes]:
    """Start `gpuslice member` on the slot's host, and send it the start message. A slot on this host needs no ssh.

    ssh inherits this process's blocked signals, so it survives Ctrl-C and still delivers the command's last output.
    """
    over_ssh = remote_command(slot.host, "member")
    is_local = slot.host in agents and not slot.simulated
    words = [sys.executable, "-P", "-m", "gpuslice", "member"] if is_local else over_ssh
    reader, writer = os.pipe()
    try:
        process = subprocess.Popen(words, stdin=reader, start_new_session=is_local)
    except OSError as error:
        raise Error(f"{over_ssh[0]} could not be run: {error.strerror}") from None
    finally:
        os.close(reader)

    def send_input() -> None:
        with suppress(OSError):
            write_all(writer, message)
            # A terminal is not read: ssh may need it for a password, and reading it would stop a background job.
            if forward_stdin and not os.isatty(0):
                while data := os.read(0, 2**16):
                    write_all(writer, data)
        os.close(writer)

    threading.Thread(target=send_input, name="gpuslice input", daemon=True).start()
    return process


@contextmanager
def _periodic_wakeups() -> Iterator[None]:
    """Send the calling thread a SIGCHLD every few seconds, so that its `sigwait` returns even if no member exits."""
    done = threading.Event()
    waiting_thread = threading.get_ident()

    def tick() -> None:
        while not done.wait(_POLL_INTERVAL_S):
            signal.pthread_kill(waiting_thread, signal.SIGCHLD)

    threading.Thread(target=tick, name="gpuslice ticks", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _supervise(client: Client, grant: Grant, running: _Members, signals: BlockedSignals) -> RunResult:
    """Wait until a member fails, all have succeeded, the grant's slots have ended, or a signal arrives."""
    slots_ended = False
    while True:
        number = signal.sigwait(signals.awaited)
        if number != signal.SIGCHLD:
            return RunResult(128 + number, interrupted=number == signal.SIGINT, stopped_as="cancelled")

        exit_codes = _exit_codes(running)
        if not exit_codes:
            # ssh to a host that has died may never return. Once the slots have ended, it gets one more interval.
            if slots_ended:
                if _has_succeeded(client, grant):
                    return RunResult(0)
                return RunResult(1, requeued=grant.requeue and was_requeued(client, grant))
            slots_ended = _slots_have_ended(client, grant)
            continue

        if grant.requeue and _is_known_requeued(client, grant):
            _wait_for_preempted_members(client, grant, running)
            return RunResult(1, requeued=True)
        for rank, code in exit_codes.items():
            del running[rank]
            if code:
                _report_failure(grant, rank, code, others_run=bool(running))
            if code or not running:
                return RunResult(code)
            with suppress(Error):  # If this fails, the member's slot is released later, with the rest.
                client.release(grant.id, member=rank, timeout=0, attempt_number=grant.attempts)


def _exit_codes(members: _Members) -> dict[int, int]:
    """Return the exit code of each member that has exited, by rank."""
    codes = {}
    for rank, process in members.items():
        code = process.poll()
        if code is not None:
            codes[rank] = shell_code(code)
    return codes


def _report_failure(grant: Grant, rank: int, code: int, *, others_run: bool) -> None:
    """Name the member that failed, unless the exit code of `run` already says all."""
    if code == _EXIT_SSH_FAILED:
        message = "ssh failed, or the command exited with 255"
    elif others_run:
        message = f"it exited with {code}"
    else:
        return
    if others_run:
        message += "; the others are ended"
    say(f"member {rank} on {grant.slots[rank].host}: {message}")


def _is_known_requeued(client: Client, grant: Grant) -> bool:
    """Return whether the grant was preempted and requeued. Unlike `was_requeued`, this needs the placer's word."""
    with suppress(Error):
        return client.get(grant.id).preemptions > grant.preemptions and was_requeued(client, grant)
    return False


def _has_succeeded(client: Client, grant: Grant) -> bool:
    """Return whether the agents have told the placer of a success that ssh has not delivered."""
    with suppress(Error):
        return client.get(grant.id).result == "succeeded"
    return False


def _wait_for_preempted_members(client: Client, grant: Grant, running: _Members) -> None:
    """Wait for the other members of a preempted grant, which have their grace period in which to save their work."""
    while any(process.poll() is None for process in running.values()) and not _slots_have_ended(client, grant):
        time.sleep(0.25)


def _wait_for_grace(client: Client, grant: Grant, members: _Members) -> None:
    """Wait for members whose grace outlasts the release's wait. Ending their ssh would break their output."""
    deadline = time.monotonic() + (grant.grace_seconds or 0)
    with suppress(Error):
        while time.monotonic() < deadline and any(process.poll() is None for process in members.values()):
            if client.get(grant.id).state != "draining" or not pause(0.25):
                return


def _slots_have_ended(client: Client, grant: Grant) -> bool:
    """Return whether the slots in `grant` have ended. A requeued grant lives on, but with other slots or none."""
    with suppress(Error):
        current = client.get(grant.id)
        return not current.live or [slot.id for slot in current.slots] != [slot.id for slot in grant.slots]
    return False


def _reap(members: _Members) -> None:
    """Give the members' processes a few seconds to deliver their last output, and then kill those that remain."""
    deadline = time.monotonic() + _FINAL_OUTPUT_TIMEOUT_S
    for process in members.values():
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()
