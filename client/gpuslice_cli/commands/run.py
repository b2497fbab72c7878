"""The `run` command: asks for a grant, runs a command in its slot, and releases the grant.

Start-up time matters here, since every job pays it. Modules that only `--detach` or `--anywhere` need are imported
where they are used.
"""

import contextlib
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from shlex import quote
from typing import IO, TYPE_CHECKING, Any

import click

from gpuslice import _config, _internal
from gpuslice._agent import local_agents
from gpuslice._models import Grant, Refused
from gpuslice._operations import Attempt
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.commands.grants import announce_wait, file_option, load_request, warn_if_not_notified
from gpuslice_cli.commands.via import arrival, destination, hand_over, via_option
from gpuslice_launcher.foreground import local
from gpuslice_launcher.foreground.lease import BlockedSignals, run_under_lease
from gpuslice_launcher.process import command_records, journald
from gpuslice_launcher.process.command import Command, ProcessContext, report_exec_failure
from gpuslice_launcher.process.command_records import CommandRecord
from gpuslice_shared.base.errors import BadInput, Denied, Error
from gpuslice_shared.base.slot_env import allowance
from gpuslice_shared.base.stderr import say
from gpuslice_shared.base.units import counted, parse_size, some

if TYPE_CHECKING:
    from gpuslice_launcher.detached.spool import DetachedJob

FOREGROUND_TTL = "30s"
_MAX_HOSTS_NAMED = 5
_SIZE_UNITS = ("g", "gb", "gib", "m", "mb", "mib")


def _variables(_context: object, _parameter: object, values: Sequence[str]) -> dict[str, str]:
    """A click callback that turns each `--env` into a variable. Its value is kept whole, commas and spaces too."""
    variables = {}
    for value in values:
        name, equals, text = value.partition("=")
        if name.split() != [name]:
            raise click.BadParameter(f"{name!r} is not a variable's name; write NAME=VALUE")
        if not equals and name not in os.environ:
            raise click.BadParameter(f"{name} is not set here; write {name}=VALUE")
        variables[name] = text if equals else os.environ[name]
    return variables


env_option = click.option(
    "--env",
    multiple=True,
    callback=_variables,
    metavar="NAME[=VALUE]",
    help="A variable for a detached command. Without a value, it has the one that it has here.",
)


@click.command(context_settings={"allow_interspersed_args": False})
@options.request
@file_option
@click.option("-d", "--detach", is_flag=True, help="Print the grant's name and return; wait and run in the background.")
@click.option(
    "--each", multiple=True, metavar="ARGUMENT", help="Detach one command for each, which takes the place of {}."
)
@click.option(
    "--sweep", type=click.File("rb"), help="The same for each line of this file, which may have several words."
)
@click.option("--log-limit", metavar="SIZE", help="How much of a detached command's output is kept.  [default: 64MiB]")
@click.option("--anywhere", is_flag=True, help="Take a slot on any host, and start COMMAND there over ssh.")
@via_option
@click.option("--chdir", metavar="DIR", help="A detached command's folder. With --via, it starts from your home there.")
@env_option
@options.indices
@options.command
def run(
    command: Sequence[str],
    file: Path | None,
    detach: bool,
    each: Sequence[str],
    sweep: IO[bytes] | None,
    log_limit: str | None,
    anywhere: bool,
    via: str | None,
    chdir: str | None,
    env: dict[str, str],
    indices: bool,
    **flags: Any,
) -> int:
    """Run COMMAND in a slot, and exit as it did. Waits for room unless told --no-wait."""
    is_sweep = bool(each or sweep)
    detach = detach or is_sweep
    if each and sweep:
        raise BadInput("give --each or --sweep, not both")
    if not detach:
        _refuse_detached_flags(log_limit, via=via, chdir=chdir, env=env or None)
    if flags.get("memory") and command[0].lower() in _SIZE_UNITS:
        raise BadInput(f"--memory: write {flags['memory']}{command[0]}, without the space")
    if detach and (host := destination(via)) is not None:
        return hand_over(host, file, sweep)
    allowance(os.environ | env)  # This raises if the user's setting is invalid: better now than after the wait.

    command_lines = _expand_sweep(command, each, sweep) if is_sweep else [list(command)]
    commands = [Command(words, indices) for words in command_lines]
    with _in_folder(chdir):
        context = ProcessContext.capture() if detach else None
        if not anywhere:
            for program in {words[0] for words in command_lines}:
                if not shutil.which(program, path=env.get("PATH")):
                    return report_exec_failure(program, "Permission denied", env.get("PATH"))

    config_path = _config.find().absolute()
    config = _config.load(config_path)
    if not config.placers:
        raise BadInput(f"client.yaml has only `via`, for detached commands; add --detach, or log in to {config.via}")
    request = {"wait": True} | load_request(file, options.given(flags))
    asked_hosts = request.get("hosts")
    if anywhere:
        check_anywhere(config)
    else:
        request = restrict_to_this_host(request, local_agents(config.agents))

    explain_wait = partial(tell_of_wait, request=request, asked_hosts=asked_hosts, anywhere=anywhere)

    if context:
        context.env.update(env if chdir is None else {"PWD": context.folder} | env)
        log_limit_mib = parse_size(log_limit) if log_limit else None
        return _detach(
            config_path, request, commands, context, log_limit_mib, explain_wait, anywhere=anywhere, is_sweep=is_sweep
        )
    journald.keep_output_in_unit()
    signals = BlockedSignals.block()
    with Client(config_path) as client:
        request = {"ttl": FOREGROUND_TTL} | request
        return _run_in_foreground(client, request, commands[0], signals, explain_wait, anywhere=anywhere)


def _refuse_detached_flags(log_limit: str | None, **others: object) -> None:
    """Raise BadInput if a command in the foreground was given a flag that only a detached one takes."""
    if log_limit:
        raise BadInput("--log-limit: only a detached command has a log; add --detach")
    for name in options.given(others):
        raise BadInput(f"--{name}: this is only for a detached command; add --detach")


@contextmanager
def _in_folder(folder: str | None) -> Iterator[None]:
    """Work in the folder that `--chdir` names, if any, for the length of the block."""
    with ExitStack() as stack:
        if folder is not None:
            path = os.path.expanduser(folder)  # noqa: PTH111  Unlike Path's, it leaves an unknown ~user as it is.
            try:
                stack.enter_context(contextlib.chdir(path))
            except OSError as error:
                hint = "; a relative folder starts from your home there" if arrival() else ""
                raise BadInput(
                    f"--chdir: {path} cannot be entered on {os.uname().nodename}: {error.strerror}{hint}"
                ) from None
        yield


def _expand_sweep(command: Sequence[str], each: Sequence[str], file: IO[bytes] | None) -> list[list[str]]:
    """Return one command line for each `--each`, or for each line of the `--sweep` file."""
    from gpuslice_launcher.detached import sweep

    sweep.check_size(len(each), "--each")
    rows = sweep.parse(file.read(sweep.MAX_FILE_BYTES + 1), file.name) if file else [[argument] for argument in each]
    return [sweep.expand(command, row) for row in rows]


def restrict_to_this_host(request: dict[str, Any], agents: Mapping[str, Path]) -> dict[str, Any]:
    """Return the request, limited to the hosts whose agents are local. Only simulated hosts can be more than one."""
    if request.get("members", 1) > 1 or request.get("roles"):
        raise BadInput("members: a gang needs --anywhere, which starts the command in each member")
    hosts = [host for host in agents if host in request.get("hosts", agents)]
    if not hosts:
        raise BadInput(
            f"hosts: `run` starts its command here, on {', '.join(agents)}; for another host, add --anywhere"
        )
    return request | {"hosts": hosts}


def check_anywhere(config: _config.ClientConfig) -> None:
    """Raise if ssh is missing, and warn if the user has no token with which to get slots on other hosts."""
    from gpuslice_launcher.foreground.ssh import ssh_command

    program = ssh_command()[0]
    if not shutil.which(program):
        raise Error(f"--anywhere needs {program}, which is not installed")
    if not config.token:
        say("without a token of your own, only this host can be had; an admin makes one with `gpuslice token create`")


def _detach(
    config: Path,
    request: dict[str, Any],
    commands: list[Command],
    context: ProcessContext,
    log_limit_mib: int | None,
    explain_wait: Callable[[Client, Grant], None],
    *,
    anywhere: bool,
    is_sweep: bool,
) -> int:
    """Submit each command as a detached job, and print the name of the job or sweep."""
    from gpuslice_launcher.detached import logs, submit, sweep
    from gpuslice_launcher.detached.spool import DetachedJob

    if log_limit_mib == 0:
        raise BadInput("--log-limit: must be at least 1MiB")
    prefix = "s" if is_sweep else "g"
    name = request.get("name") or f"{prefix}-{os.urandom(4).hex()}"
    tags = request.get("tags", {}) | {submit.TAG: os.uname().nodename}
    names_and_tags = sweep.request_fields(name, len(commands), tags) if is_sweep else [{"name": name, "tags": tags}]
    requests: Any = [{"ttl": submit.TTL} | request | fields for fields in names_and_tags]

    cpus = sorted(os.sched_getaffinity(0))
    log_limit_mib = log_limit_mib or logs.DEFAULT_LIMIT_MIB
    jobs = [DetachedJob(command, context, anywhere, log_limit_mib, cpus) for command in commands]
    pairs = list(zip(requests, jobs, strict=True))
    return submit_detached(config, name, pairs, explain_wait, is_sweep=is_sweep, must_be_free=True)


def submit_detached(
    config: Path,
    name: str,
    jobs: Sequence[tuple[Any, "DetachedJob"]],
    explain_wait: Callable[[Client, Grant], None],
    *,
    is_sweep: bool,
    must_be_free: bool,
) -> int:
    """Submit each job with its request, and print `name`. Without `must_be_free`, the jobs may join a live sweep."""
    from gpuslice_launcher.detached import submit, sweep

    # These signals now raise KeyboardInterrupt, as Ctrl-C does, so that a half-submitted sweep is withdrawn.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with Client(config) as client:
        if is_sweep and must_be_free:
            first_request, _ = jobs[0]
            sweep.require_free_name(client, name, first_request.get("user"))
        warn_if_not_notified(client, [request for request, _ in jobs])
        grants = submit.submit(client, config, jobs)
        pending = [grant for grant in grants if grant.state == "pending"]
        if pending:
            explain_wait(client, pending[0])
    click.echo(name)
    what = f"{counted(len(grants), 'command')}, of which {len(pending):,} must wait" if is_sweep else "it"
    arrived = arrival()
    via_flag = f" --via {quote(arrived.typed_host)}" if arrived and arrived.typed_host else ""
    say(f"detached {what}; see `gpuslice logs{via_flag} --follow {quote(name)}`, and `wait` or `cancel`")
    return 0


def _run_in_foreground(
    client: Client,
    request: Any,
    command: Command,
    signals: BlockedSignals,
    explain_wait: Callable[[Client, Grant], None],
    *,
    anywhere: bool,
) -> int:
    """Acquire a grant and run the command in it, again each time that it is requeued. Return the exit code."""
    launch = local.launch
    if anywhere:
        from gpuslice_launcher.foreground import ssh

        launch = ssh.launch

    warn_if_not_notified(client, [request])
    attempt = Attempt(request, sole=True, reports_exit_code=True)

    def record(grant: Grant) -> Grant:
        with suppress(FileNotFoundError):  # A command may run in a folder that has been deleted.
            kept = CommandRecord(command.words, str(Path.cwd()), command.indices, anywhere, log_limit_mib=None)
            command_records.save({grant.id: kept})
        return grant

    def acquire() -> Grant:
        # The command is recorded as soon as there is a grant, so that `show` has it during the wait too.
        return record(_internal.acquire(client, attempt, lambda grant: explain_wait(client, record(grant))))

    wait_for_grant: Callable[[], Grant] = acquire
    while True:
        try:
            grant = _wait_interruptibly(client, wait_for_grant, attempt, signals)
        except _Signalled as signalled:
            return 128 + signalled.number
        except Denied:  # The token may have been revoked while a preempted grant waited to start again.
            _internal.withdraw(client, attempt)
            raise
        except Refused as refused:
            # Only the agents know whether a command had exited by itself before it was preempted.
            if refused.grant.result != "succeeded":
                raise
            say(
                f"{refused.grant.name} had finished before it was stopped, so it has succeeded and does not start again"
            )
            return 0
        result = run_under_lease(client, grant, launch(client, grant, command, signals))
        if result.interrupted:
            _die_of_sigint()
        if not result.requeued:
            return result.code
        wait_for_grant = partial(_internal.wait_for_restart, client, grant)


def _die_of_sigint() -> None:
    """End this process with SIGINT. After Ctrl-C, a shell leaves its loop only if its child died of that signal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.raise_signal(signal.SIGINT)


def tell_of_wait(client: Client, grant: Grant, *, request: Any, asked_hosts: list[str] | None, anywhere: bool) -> None:
    """Say why the grant waits. If `run` tied it to this host, also name the other hosts that have room for it.

    `asked_hosts` are the hosts that the user gave, if any. No host outside them is named.
    """
    announce_wait(client, grant)
    if anywhere or (grant.reason and grant.reason.code == "after"):
        return
    with suppress(Error):
        as_asked = request | {"name": None, "hosts": asked_hosts}
        capacity = client.capacity(**as_asked)
        others = [host for host in capacity.hosts if host not in request["hosts"]]
        if capacity.slots and others:
            hosts = some(others, _MAX_HOSTS_NAMED)
            say(f"there is room now on {hosts}; log in there, or use `gpuslice run --anywhere`")


class _Signalled(Exception):
    """A signal arrived while `run` was waiting for its grant."""

    def __init__(self, number: int) -> None:
        self.number = number


def _wait_interruptibly(
    client: Client, wait_for_grant: Callable[[], Grant], attempt: Attempt, signals: BlockedSignals
) -> Grant:
    """Return what `wait_for_grant` returns. If a signal comes first, withdraw the request and raise `_Signalled`.

    The signals are blocked, so they cannot interrupt a call. The call is therefore made in another thread, while this
    one waits for signals. That thread announces its end with a SIGCHLD.
    """
    results: list[Grant | Exception] = []
    main_thread = threading.get_ident()

    def acquire() -> None:
        try:
            results.append(wait_for_grant())
        except Exception as error:
            results.append(error)
        signal.pthread_kill(main_thread, signal.SIGCHLD)

    thread = threading.Thread(target=acquire, daemon=True)
    thread.start()
    while (number := signal.sigwait(signals.awaited)) == signal.SIGCHLD:
        if results:
            if isinstance(results[0], Exception):
                raise results[0]
            return results[0]
    for _ in range(2):  # The first withdrawal may overtake a request that is still on its way.
        _internal.withdraw(client, attempt)
        thread.join(1)
    raise _Signalled(number)
