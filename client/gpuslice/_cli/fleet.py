"""Commands about hosts and GPUs."""

from pathlib import Path
from typing import Any, Literal

import click

from gpuslice._cli import flags, say
from gpuslice._cli.draw import draw_grants, draw_hosts
from gpuslice._cli.grants import file_option, with_file
from gpuslice._cli.text import print_json
from gpuslice._sync import Client
from gpuslice_shared.errors import BadInput
from gpuslice_shared.units import counted


@click.command()
@flags.as_json
def status(as_json: bool) -> None:
    """Show the hosts, their GPUs and the live grants."""
    with Client() as client:
        snapshot = client.status()
    if as_json:
        print_json(snapshot)
    else:
        draw_hosts(snapshot.hosts, snapshot.grants)
        draw_grants(snapshot.grants)


@click.command()
@flags.request
@file_option
@flags.as_json
def capacity(file: Path | None, as_json: bool, **given: Any) -> None:
    """Count how many slots of a shape fit now, and where."""
    with Client() as client:
        found = client.capacity(**with_file(file, flags.given(given)))
    if as_json:
        return print_json(found)
    click.echo(f"Room for {counted(found.slots, 'such slot')}." + (f" {found.reason.message}" if found.reason else ""))
    for name, count in found.hosts.items():
        click.echo(f"  {count:>5} on {name}")
    return None


@click.command()
@click.argument("host")
@click.argument("gpu")
@click.option("--mig", multiple=True, callback=flags.items, metavar="PROFILE[@START],...", help="These MIG instances.")
@click.option("--mps", is_flag=True, help="MPS shares only.")
@click.option("--timeslice", is_flag=True, help="Time-slice shares only.")
@click.option("--slice-length", type=click.Choice(["short", "medium", "long"], case_sensitive=False))
@click.option("--auto", is_flag=True, help="Hand the GPU back to the placer.")
@flags.as_json
def partition(host: str, gpu: str, slice_length: Any, as_json: bool, **modes: Any) -> None:
    """Pin a GPU (its index or UUID) to one mode or MIG layout."""
    chosen: list[Any] = [mode for mode, value in modes.items() if value]
    if len(chosen) != 1:
        raise BadInput("give exactly one of --mig, --mps, --timeslice and --auto")
    with Client() as client:
        changed = client.partition(host, gpu, chosen[0], instances=modes["mig"] or (), slice_length=slice_length)
        if as_json:
            print_json(changed)
        else:
            draw_hosts([changed], client.grants(host=host))


@click.command()
@click.argument("action", type=click.Choice(["cordon", "drain", "resume", "remove"]))
@click.argument("name", metavar="HOST")
@click.option("--force", is_flag=True, help="For drain: release the host's grants instead of waiting for them.")
@flags.as_json
def host(action: Literal["cordon", "drain", "resume", "remove"], name: str, force: bool, as_json: bool) -> None:
    """Take a host out of service, or bring it back.

    \b
    cordon  It gets no new work.
    drain   Cordon it, and wait until it is empty.
    resume  It gets work again.
    remove  Forget a host that is down. Its grants are lost.
    """
    with Client() as client:
        if action == "drain" and not force and (grants := client.grants(host=name)):
            say(f"waiting for {counted(len(grants), 'grant')} to end; --force releases them")
        changed = client.manage_host(name, action, force=force)
    if as_json:
        print_json(changed)
    else:
        click.echo(f"{name} is " + {"cordon": "cordoned", "drain": "cordoned and empty"}.get(action, f"{action}d"))
