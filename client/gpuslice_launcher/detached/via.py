"""Runs one of gpuslice's own commands on another host, over the user's ssh. `run --via` and `logs` use it.

ssh starts the hidden command `gpuslice via`. The *call* goes to it as one line of JSON on standard input, so that no
shell interprets the arguments and `ps` does not show them. The input then stays open, and its end tells the far side
that the caller has gone. The *outcome* comes back as a marked line on standard error, which tells the command's own
failure from one of ssh. The two hosts may have different releases, so the keys of both must not change.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from gpuslice_launcher.foreground.ssh import remote_command
from gpuslice_launcher.process.pipes import unnamed_file, write_all
from gpuslice_shared.base.errors import BadInput, Error, Unavailable

_FORMAT = 1
_OUTCOME_MARK = b"\x1egpuslice-outcome "
_HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_EXIT_BAD_USAGE = 2
_EXIT_NOT_FOUND = 127
_LAST_ERRORS_TIMEOUT_S = 5.0


class Call(NamedTuple):
    """A command line that has come from another host."""

    arguments: list[str]  # The subcommand's name comes first.
    typed_host: str | None  # This host as the user gave it to `--via`, or None if their client.yaml names it.


class Outcome(NamedTuple):
    """How a command ended on the other host."""

    code: int
    log_host: str | None = None  # Set if `logs` found that a third host has the log.


def is_host_name(text: str) -> bool:
    """Whether the text is a plain host name. Only such a name may go to ssh if the user did not choose it.

    Anything more could be taken for an option or a user, or reach the shell of a ProxyCommand through `%h`.
    """
    return _HOST_NAME.fullmatch(text) is not None


def call(
    host: str, arguments: Sequence[str], files: Mapping[str, bytes] | None = None, typed_host: str | None = None
) -> Outcome:
    """Run `gpuslice ARGUMENTS` on the host, with its output on ours. `files` has files' contents, by their flags."""
    if host.startswith("-") or host.split() != [host]:
        raise BadInput(f"via: {host!r} is not a host; write it as for ssh, such as gpu1 or ann@gpu1")
    message = {
        "format": _FORMAT,
        "arguments": list(arguments),
        "files": {flag: data.decode("latin-1") for flag, data in (files or {}).items()},  # This keeps every byte.
        "typed_host": typed_host,
    }
    words = remote_command(host, "via")
    try:
        ssh = subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise Error(f"{words[0]} could not be run: {error.strerror}") from None
    assert ssh.stdin
    outcomes: list[Outcome] = []
    relay = threading.Thread(target=_relay_errors, args=(ssh.stderr, outcomes), name="gpuslice errors", daemon=True)
    relay.start()
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set this.
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # ssh may fail before it has read the call.
    with ssh.stdin:
        with suppress(BrokenPipeError):
            write_all(ssh.stdin.fileno(), f"{json.dumps(message)}\n".encode())
        ssh_code = ssh.wait()
    relay.join(_LAST_ERRORS_TIMEOUT_S)  # A ProxyCommand that outlives ssh can keep the pipe open.
    if not outcomes:
        raise _failure(host, arguments[0], ssh_code)
    return outcomes[0]


def _relay_errors(errors: IO[bytes], outcomes: list[Outcome]) -> None:
    """Copy ssh's standard error to ours, up to the outcome, which is appended to `outcomes`."""
    for line in errors:
        text, mark, outcome = line.partition(_OUTCOME_MARK)
        with suppress(OSError):
            write_all(2, text)
        if mark:
            with suppress(ValueError):  # A lost connection can cut the line short.
                fields = json.loads(outcome)
                outcomes.append(Outcome(fields["code"], fields["log_host"]))
                return


def _failure(host: str, subcommand: str, ssh_code: int) -> Error:
    """Return the error for an ssh that has exited without an outcome."""
    if ssh_code == _EXIT_NOT_FOUND:
        return Error(f"gpuslice is not on the PATH that ssh gives on {host}; put its full path in GPUSLICE_REMOTE")
    if ssh_code == _EXIT_BAD_USAGE:
        return Error(f"the gpuslice on {host} did not take the call; if it is release 0.3.0, upgrade it")
    message = f"ssh to {host} failed with exit code {ssh_code}"
    if subcommand in ("run", "rerun"):
        message += "; if it had connected, see `gpuslice list` before you submit again"
    return Unavailable(message)


def receive() -> Call:
    """Read the call on the far side. From then on, this process gets SIGTERM if the caller goes away.

    Without a terminal, sshd signals nobody when a connection ends, so `logs --follow` would otherwise stay for ever.
    """
    try:
        message = json.loads(sys.stdin.buffer.readline())
    except ValueError:
        raise BadInput("this is for `gpuslice run --via`; does a shell's start-up file read its input?") from None
    if message["format"] != _FORMAT:
        raise Error(f"the gpuslice on {os.uname().nodename} is older than the one that called it; upgrade it")
    threading.Thread(target=_terminate_at_end_of_input, name="gpuslice caller", daemon=True).start()
    subcommand, *rest = message["arguments"]
    file_flags = [f"{flag}={unnamed_file(text.encode('latin-1'))}" for flag, text in message["files"].items()]
    return Call([subcommand, *file_flags, *rest], message["typed_host"])


def _terminate_at_end_of_input() -> None:
    with suppress(OSError):
        os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def answer(outcome: Outcome) -> None:
    """Send the outcome from the far side."""
    write_all(2, _OUTCOME_MARK + f"{json.dumps(outcome._asdict())}\n".encode())
