"""Hands the current command to another host, and has the hidden `via` command, which receives it there.

The command line is rebuilt from click's own table of parameters, so a new flag needs no change here. Other releases
call `via` by that name. The launcher's `via` module is imported where it is used, since a plain `run` never needs it.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click
from click.core import ParameterSource

from gpuslice import _config
from gpuslice_cli import app
from gpuslice_cli.commands.grants import load_request
from gpuslice_shared.base.errors import Error, NotFound, Unavailable
from gpuslice_shared.base.stderr import say

# These parameters mean something only on the caller's machine. The files travel as their content.
_LOCAL_PARAMETERS = ("via", "file", "sweep")

via_option = click.option("--via", metavar="HOST", help="Do it on this host, over ssh; see also `via` in client.yaml.")


@dataclass
class Arrival:
    """The click context's object while a command runs for a caller on another host."""

    typed_host: str | None  # What the caller gave to `--via`.
    log_host: str | None = None  # Where `logs` sends the caller, if the log is not here.


def arrival() -> Arrival | None:
    """Return the current command's Arrival, or None if it was typed here."""
    return click.get_current_context().find_object(Arrival)


def destination(typed: str | None) -> str | None:
    """Return the host to hand the command to: `--via`, or else client.yaml's. One that has arrived goes no further."""
    if arrival():
        return None
    if typed is not None:
        return typed
    try:
        return _config.load().via
    except Unavailable:  # There is no client.yaml. The command says so itself, if it needs one.
        return None


def hand_over(host: str, file: Path | None = None, sweep_file: IO[bytes] | None = None) -> int:
    """Run the current command on the host, and return its exit code.

    The files are checked here first, so that an error has their real names.
    """
    from gpuslice_launcher.detached import sweep, via

    files = {}
    in_file = load_request(file, {})
    if file:
        files["--file"] = json.dumps(in_file, ensure_ascii=False).encode()
    if sweep_file:
        files["--sweep"] = sweep_file.read(sweep.MAX_FILE_BYTES + 1)
        sweep.parse(files["--sweep"], sweep_file.name)
    context = click.get_current_context()
    name, *arguments = command_line(context)
    if name == "run" and context.params.get("queue") is None and "queue" not in in_file:
        arguments = _queue_flag() + arguments
    return via.call(host, [name, *arguments], files, context.params.get("via")).code


def _queue_flag() -> list[str]:
    """Return the flag for this machine's default queue, if it has one, since the other host cannot see the setting."""
    try:
        config = _config.load()
    except Unavailable:  # `--via` needs no client.yaml.
        config = _config.ClientConfig(placers=(), token=None, ca=None, agents={})
    queue, _ = config.default_queue() or (None, None)
    return [f"--queue={queue}"] if queue else []


def fetch_log(host: str) -> int:
    """Run the current `logs` command on the host, or on the one to which that refers. Return its exit code."""
    from gpuslice_launcher.detached import via

    if arrived := arrival():  # The caller goes there itself, since this host need not have the user's keys.
        arrived.log_host = host
        return app.FAILED
    arguments = command_line(click.get_current_context())
    outcome = via.call(host, arguments)
    if outcome.log_host and via.is_host_name(outcome.log_host):
        user, at, _ = host.removeprefix("ssh://").rpartition("@")
        outcome = via.call(f"{user}{at}{outcome.log_host}", arguments)
    if outcome.log_host:
        raise NotFound(f"name: the log is on {outcome.log_host!r}; give `--via` the name by which your ssh knows it")
    return outcome.code


def command_line(context: click.Context) -> list[str]:
    """Return arguments that give the context's command the same parameters again, apart from the local ones."""
    flags: list[str] = []
    positional: list[str] = []
    for parameter in context.command.params:
        name = parameter.name or ""
        if name in _LOCAL_PARAMETERS or context.get_parameter_source(name) != ParameterSource.COMMANDLINE:
            continue
        value = context.params[name]
        if not isinstance(parameter, click.Option):
            positional += _texts(value)
        elif parameter.is_flag:
            flags.append(max(parameter.opts if value else parameter.secondary_opts, key=len))
        else:
            flags += [f"{max(parameter.opts, key=len)}={text}" for text in _texts(value)]
    return [context.command.name or "", *flags, "--", *positional]


def _texts(value: Any) -> Iterator[str]:
    """Yield a parameter's value as it would be typed, once for each use of its flag."""
    if isinstance(value, Mapping):
        yield from (f"{key}={text}" for key, text in value.items())
    elif isinstance(value, list | tuple):
        yield from map(str, value)
    elif value is not None:
        yield str(value)


@click.command("via", hidden=True)
def receive() -> int:
    from gpuslice_launcher.detached import via

    try:
        call = via.receive()
    except Error as error:
        say(error)
        via.answer(via.Outcome(app.FAILED))
        return app.FAILED
    arrived = Arrival(call.typed_host)
    code = app.run_command(call.arguments, arrived)
    via.answer(via.Outcome(code, arrived.log_host))
    return code
