"""The `show` command. To what the placer knows of a grant it adds the command and folder, which only its owner has."""

import os
from shlex import quote

import click

from gpuslice._models import Grant
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.commands.grants import name_argument
from gpuslice_cli.commands.sweep_lookup import sweep_meant
from gpuslice_cli.commands.via import destination, hand_over, via_option
from gpuslice_cli.render.sweeps import print_sweep
from gpuslice_cli.render.text import print_grant, print_hostfile, print_json, shell_words
from gpuslice_launcher.process import command_records
from gpuslice_launcher.process.command_records import CommandRecord
from gpuslice_shared.base.errors import BadInput, Blocked, Error
from gpuslice_shared.base.states import DETACHED_TAG
from gpuslice_shared.base.stderr import say


@click.command()
@name_argument
@click.option("--hostfile", is_flag=True, help="Print a hostfile for MPI, with a slot for each GPU.")
@via_option
@options.as_json
def show(name: str, hostfile: bool, via: str | None, as_json: bool) -> int:
    """Show a sweep, or a grant with its request, its slots' environment and, if it is yours, its command."""
    if hostfile and as_json:
        raise BadInput("give --hostfile or --json, not both")
    if via is not None:
        return hand_over(via)
    with Client() as client:
        if not hostfile and (sweep := sweep_meant(client, name)):
            print_sweep(sweep, as_json=as_json, detailed=True)
            return 0
        grant = client.get(name)
        if not hostfile:
            return _show_grant(client, grant, as_json=as_json)
    if grant.state != "active":
        raise Blocked(f"{name} is {grant.state}, not active")
    print_hostfile(grant)
    return 0


def _show_grant(client: Client, grant: Grant, *, as_json: bool) -> int:
    """Print the grant with its command. If that is on another host, go through client.yaml's `via`, or say where."""
    record = _record_of(grant)
    other_host = None if record else _submitted_elsewhere(client, grant)
    if other_host and (configured := destination(None)):
        try:
            return hand_over(configured)
        except Error as error:  # ssh has failed, and all but the command can still be shown.
            say(error)
    if as_json:
        print_json(vars(grant) | ({"command": record.words, "folder": record.folder} if record else {}))
        return 0
    print_grant(grant, as_json=False, detailed=True)
    if record:
        click.echo(f"  Command: {shell_words(record.words)}\n  Folder: {shell_words([record.folder])}")
    elif other_host:
        click.echo(f"  Command: on {other_host}; see `gpuslice show --via {quote(other_host)} {grant.id}`")
    return 0


def _record_of(grant: Grant) -> CommandRecord | None:
    """Return the record of the grant's command, if this user has a usable one here."""
    try:
        return command_records.load(grant.id)
    except Error as error:
        say(f"{grant.name}: {error}")
        return None


def _submitted_elsewhere(client: Client, grant: Grant) -> str | None:
    """Return the host where the caller submitted this detached job, if it is theirs and that is not this host."""
    host = grant.tags.get(DETACHED_TAG)
    if host in (None, os.uname().nodename) or grant.user != client.info().user:
        return None
    return host
