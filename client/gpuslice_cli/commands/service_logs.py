"""`gpuslice service logs`: prints replicas' logs, from this host's disk or over ssh from the hosts that have them."""

import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import click

from gpuslice._internal import agent_sockets
from gpuslice._sync import Client
from gpuslice_cli.app import FAILED
from gpuslice_cli.commands.via import arrival, command_line, via_option
from gpuslice_launcher.detached import via
from gpuslice_launcher.detached.logs import JobLog
from gpuslice_launcher.process.pipes import write_all
from gpuslice_launcher.replicas.logs import StoredLog, stored_logs
from gpuslice_shared.base.errors import Error, NotFound, Unavailable
from gpuslice_shared.base.stderr import say

_LOG_POLL_INTERVAL_S = 0.2
_PLACER_POLL_INTERVAL_S = 2.0
_WRITER_TIMEOUT_S = 15.0  # A log is followed for this long without a supervisor, since its runner may be restarting.
_MAX_LINE_BYTES = 2**16  # A longer line is printed in parts.

_follow_option = click.option("-f", "--follow", is_flag=True, help="Go on until stopped, with new replicas too.")
_tail_option = click.option(
    "-n", "--tail", type=click.IntRange(min=0), metavar="N", help="Begin at the last N lines of each log."
)


class _Source(NamedTuple):
    """The members that one replica has on one host."""

    name: str
    grant_id: str
    host: str
    user: str | None = None  # In whose home folder the logs are. None if they were found on this disk.


class _Style(NamedTuple):
    """How logs are printed."""

    follow: bool
    tail: int | None
    labels: bool  # Whether each line begins with its replica's name. A gang's lines always do.


@click.command()
@click.argument("name")
@click.option("--replica", metavar="NAME", help="Only this replica, such as chat.3. It may have ended.")
@_follow_option
@_tail_option
@via_option
def logs(name: str, replica: str | None, follow: bool, tail: int | None, via: str | None) -> int:
    """Print the output of a service's replicas, and of the one that last failed."""
    if via is not None:
        return _hand_over(via)
    style = _Style(follow, tail, labels=replica is None)
    try:
        with Client() as client:
            sources = _sources(client, name, replica)
            if follow:
                return _follow(client, name, replica, sources, style)
            if sources := sources or _newest_stored(name, replica):
                return max(_print_source(client, source, style) for source in sources)
    except (Unavailable, NotFound) as error:
        # Logs can be read without the placer, and outlive their service.
        sources = _newest_stored(name, replica)
        if not sources:
            raise
        say(f"{error}; this is the newest log on this host")
        return max(_print_stored(source.grant_id, source.host, style) for source in sources)
    raise NotFound(f"name: {replica or name} has no log here, and nothing of it runs")


@click.command("read-log", hidden=True)
@click.argument("grant_id")
@click.argument("host")
@_follow_option
@_tail_option
@click.option("--labels", is_flag=True)
def read_log(grant_id: str, host: str, follow: bool, tail: int | None, labels: bool) -> int:
    """Print a replica's logs for a `service logs` on another host. Other releases call this, so it must not change."""
    return _print_stored(grant_id, host, _Style(follow, tail, labels))


def _hand_over(host: str) -> int:
    return via.call(host, ["service", *command_line(click.get_current_context())]).code


def _sources(client: Client, name: str, replica: str | None) -> list[_Source]:
    """Return where the logs are: those of `replica`, or else of the last failed replica and all that have started."""
    service = client.service(name)
    places = []
    if failed := service.failed_replica:
        places.append((failed.name, failed.grant_id, failed.host))
    for each in service.replicas:
        if each.endpoint:  # It gets its port from its runner, which has made the log by then.
            places += [(each.name, each.grant_id, gpu.host) for gpu in each.gpus]
    if replica:
        places = [place for place in places if replica in place[:2]]
    if replica and not places:
        grant = client.get(replica)
        if grant.service != name:
            raise NotFound(f"replica: {replica} is no replica of {name}")
        places = [(grant.name, grant.id, slot.host) for slot in grant.slots]
    return [_Source(*place, service.user) for place in dict.fromkeys(places)]


def _newest_stored(name: str, replica: str | None) -> list[_Source]:
    """Return the logs on this disk of the service's newest replica, or of the newest that is called `replica`."""
    found = [log for log in stored_logs() if log.service == name and replica in (None, log.name, log.grant_id)]
    newest = (_Source(log.name, log.grant_id, log.host) for log in found if log.grant_id == found[-1].grant_id)
    return list(dict.fromkeys(newest))


def _follow(client: Client, name: str, replica: str | None, sources: list[_Source], style: _Style) -> int:
    """Print each source in a thread of its own, until the service is gone or the chosen replica has ended."""
    threads: dict[_Source, threading.Thread] = {}
    codes = [0]
    context = click.get_current_context()

    def print_source(source: _Source, style: _Style) -> None:
        with context.scope(cleanup=False):
            try:
                codes.append(_print_source(client, source, style))
            except BrokenPipeError:
                reader_has_gone.set()

    reader_has_gone = threading.Event()
    is_expecting_more = True
    while is_expecting_more or any(thread.is_alive() for thread in threads.values()):
        for source in sources:
            if source not in threads:
                threads[source] = threading.Thread(target=print_source, args=(source, style), daemon=True)
                threads[source].start()
        style = style._replace(tail=None)  # A replica that starts later is printed whole.
        if reader_has_gone.wait(_PLACER_POLL_INTERVAL_S):
            break
        if replica and threads:
            is_expecting_more = False
        elif is_expecting_more:
            try:
                with suppress(Unavailable):
                    sources = _sources(client, name, replica)
            except NotFound:
                is_expecting_more = False
    return max(codes)


def _print_source(client: Client, source: _Source, style: _Style) -> int:
    """Print the source's logs from wherever they are, and return an exit code. A failure does not stop the others."""
    if _stored_on(source.grant_id, source.host):
        return _print_stored(source.grant_id, source.host, style)
    try:
        # ssh goes only to hosts of the caller's own work. A command that has come over ssh has no keys to go further.
        if arrival() or source.user != client.info().user or not via.is_host_name(source.host):
            login = f"{source.user}@{source.host}"
            raise NotFound(f"{source.name} has its log in {source.user}'s home folder; give `--via {login}`")
        if source.host == os.uname().nodename or source.host in agent_sockets(client):
            return _print_stored(source.grant_id, source.host, style)
        flags = [flag for flag, is_on in (("--follow", style.follow), ("--labels", style.labels)) if is_on]
        if style.tail is not None:
            flags.append(f"--tail={style.tail}")
        return via.call(source.host, ["service", "read-log", *flags, "--", source.grant_id, source.host]).code
    except Error as error:
        say(error)
        return FAILED


def _stored_on(grant_id: str, host: str) -> list[StoredLog]:
    """Return the logs of the replica's members on that host. A shared home folder has other hosts' logs as well."""
    return [stored for stored in stored_logs(grant_id) if stored.host == host]


def _print_stored(grant_id: str, host: str, style: _Style) -> int:
    """Print the logs that this disk has of the replica's members on that host, and return an exit code."""
    printers: dict[int, _Printer] = {}
    last_written_at = time.monotonic()
    while True:
        if not printers or len(printers) < next(iter(printers.values())).members:
            for stored in _stored_on(grant_id, host):
                if stored.member not in printers:
                    printers[stored.member] = _Printer(stored, style)
        if any(printer.log.has_writer for printer in printers.values()):
            last_written_at = time.monotonic()
        is_last = not style.follow or time.monotonic() > last_written_at + _WRITER_TIMEOUT_S
        for printer in printers.values():
            printer.print_new_output(is_last=is_last)
        if is_last:
            break
        time.sleep(_LOG_POLL_INTERVAL_S)
    if not printers:
        say(f"replica {grant_id} has no log in your home folder on {host}; see its runner's journal")
        return FAILED
    return 0


class _Printer:
    """Prints one log in whole lines, so that the lines of several logs do not mix."""

    def __init__(self, stored: StoredLog, style: _Style) -> None:
        self.log = JobLog(stored.folder)
        self.members = stored.members
        self._prefix = f"{stored.label} | ".encode() if style.labels or stored.members > 1 else b""
        self._unfinished_line = b""
        if style.tail is not None:
            self.log.skip_to_last(style.tail)

    def print_new_output(self, *, is_last: bool) -> None:
        for data in self.log.read():
            *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
            for line in lines:
                write_all(1, self._prefix + line + b"\n")
            if len(self._unfinished_line) > _MAX_LINE_BYTES:
                self._finish_line()
        if is_last and self._unfinished_line:
            self._finish_line()

    def _finish_line(self) -> None:
        write_all(1, self._prefix + self._unfinished_line + b"\n")
        self._unfinished_line = b""
