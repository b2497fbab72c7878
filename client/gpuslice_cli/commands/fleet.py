"""The commands for hosts and GPUs: `status`, `capacity`, `partition` and `host`."""

from pathlib import Path
from typing import Any, Literal

import click

from gpuslice._models import Gpu, Host
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.commands.grants import file_option, load_request
from gpuslice_cli.commands.sweep_lookup import sweeps_of
from gpuslice_cli.render.bookings import draw_bookings
from gpuslice_cli.render.fleet import draw_grants, draw_hosts
from gpuslice_cli.render.text import local_time, print_json, print_warnings
from gpuslice_shared.base.errors import BadInput, NotFound
from gpuslice_shared.base.stderr import say
from gpuslice_shared.base.units import counted, some
from gpuslice_shared.base.yaml_files import as_yaml

_MAX_GRANTS_NAMED = 5
_STATE_AFTER = {"cordon": "cordoned", "drain": "cordoned and empty", "resume": "resumed", "remove": "removed"}


@click.command()
@click.option("--fleet", is_flag=True, help="Print the hosts, queues and bookings as a fleet file for `replay`.")
@options.as_json
def status(fleet: bool, as_json: bool) -> None:
    """Show the hosts, their GPUs, the live grants and the bookings."""
    if fleet:
        _print_fleet_file(as_json=as_json)
        return
    with Client() as client:
        snapshot = client.status()
        sweeps = [] if as_json else sweeps_of(client, snapshot.grants)
    if as_json:
        print_json(snapshot)
    else:
        draw_hosts(snapshot.hosts, snapshot.grants)
        draw_grants(snapshot.grants, sweeps)
        if snapshot.bookings:
            draw_bookings(snapshot.bookings)
        print_warnings(snapshot.warnings)


def _print_fleet_file(*, as_json: bool) -> None:
    with Client() as client:
        content = client.export_fleet()
    if as_json:
        print_json(content)
    else:
        click.echo(as_yaml(content, compact=True), nl=False)


@click.command()
@options.request
@file_option
@options.as_json
def capacity(file: Path | None, as_json: bool, **flags: Any) -> None:
    """Count how many slots of a shape fit now, and where."""
    with Client() as client:
        room = client.capacity(**load_request(file, options.given(flags)))
    if as_json:
        print_json(room)
        return
    line = f"Room for {counted(room.slots, 'such slot')}."
    if room.reason:
        line += f" {room.reason.message}"
    click.echo(line)
    for name, count in room.hosts.items():
        click.echo(f"  {count:>5} on {name}")
    print_warnings(room.warnings)


@click.command()
@click.argument("host")
@click.argument("gpu", required=False)
@click.option(
    "--mig", multiple=True, callback=options.items, metavar="PROFILE[@START],...", help="These MIG instances."
)
@click.option("--mps", is_flag=True, help="MPS shares only.")
@click.option("--timeslice", is_flag=True, help="Time-slice shares only.")
@click.option("--slice-length", type=click.Choice(["short", "medium", "long"], case_sensitive=False))
@click.option("--auto", is_flag=True, help="Hand the GPU back to the placer.")
@click.option("--import", "source", type=click.Path(path_type=Path), help="Lay the host out as a mig-parted file says.")
@click.option("--export", is_flag=True, help="Print the host's layout as a mig-parted file.")
@click.option("--label", help="Which config of that file.  [default: its only one; for --export, current]")
@click.option("--dry-run", is_flag=True, help="With --import: only show the positions.")
@options.as_json
def partition(
    host: str, gpu: str | None, slice_length: Any, label: str | None, dry_run: bool, as_json: bool, **modes: Any
) -> None:
    """Pin a GPU (its index or UUID) to one mode or MIG layout, or lay a whole host out."""
    chosen: list[Any] = [mode for mode, value in modes.items() if value]
    if len(chosen) != 1:
        raise BadInput("give exactly one of --mig, --mps, --timeslice, --auto, --import and --export")
    if modes["source"] or modes["export"]:
        if gpu is not None or slice_length:
            raise BadInput("--import and --export are for a whole host, and take neither a GPU nor --slice-length")
        if modes["source"]:
            _import_layout(host, modes["source"], label, dry_run=dry_run, as_json=as_json)
        else:
            _export_layout(host, label or "current", as_json=as_json)
        return
    if gpu is None:
        raise BadInput("give the GPU, by its index or UUID, after the host")
    if label or dry_run:
        raise BadInput("--label and --dry-run go with --import")
    with Client() as client:
        changed = client.partition(host, gpu, chosen[0], instances=modes["mig"] or (), slice_length=slice_length)
        if as_json:
            print_json(changed)
        else:
            draw_hosts([changed], client.grants(host=host))


def _find_host(client: Client, name: str) -> Host:
    for host in client.status().hosts:
        if host.name == name:
            return host
    raise NotFound(f"host: no host is named {name!r}")


def _export_layout(name: str, label: str, *, as_json: bool) -> None:
    """Print the host's MIG layout as a mig-parted file."""
    from gpuslice_cli.formats import mig_parted

    with Client() as client:
        content = mig_parted.export_layouts(_find_host(client, name), label)
    if as_json:
        print_json(content)
    else:
        click.echo(as_yaml(content), nl=False)


def _import_layout(name: str, source: Path, label: str | None, *, dry_run: bool, as_json: bool) -> None:
    """Give the host's GPUs the MIG layouts of a mig-parted file, and print what each GPU then has."""
    from gpuslice_cli.formats import mig_parted

    with Client() as client:
        wanted = mig_parted.read_layouts(source, label, _find_host(client, name))
        layouts = client.lay_out(name, wanted, dry_run=dry_run)
    if as_json:
        print_json(layouts)
        return
    verb = "would have" if dry_run else "has"
    for layout in layouts:
        instances = ", ".join(layout.instances)
        if not instances:
            instances = "MIG without instances" if layout.mig else "no MIG pin"
        click.echo(f"GPU {layout.gpu} {verb} {instances}")


@click.command()
@click.argument("action", type=click.Choice(["cordon", "drain", "resume", "remove", "reset"]))
@click.argument("name", metavar="HOST")
@click.argument("gpu", required=False)
@click.option("--force", is_flag=True, help="For drain: stop the host's grants now. Those that requeue start again.")
@click.option("--by", metavar="WHEN", help="For drain: tell the users now, and force it then, such as 18:00 or 2h.")
@click.option("--note", metavar="TEXT", help="For cordon and drain: why. Users see it.")
@click.option("--gpu", "only_gpu", metavar="N", help="For cordon and resume: only this GPU, by its index or UUID.")
@options.as_json
def host(
    action: Literal["cordon", "drain", "resume", "remove", "reset"],
    name: str,
    gpu: str | None,
    force: bool,
    by: str | None,
    note: str | None,
    only_gpu: str | None,
    as_json: bool,
) -> None:
    """Take a host out of service, bring it back, or reset a GPU.

    \b
    cordon  It gets no new work.
    drain   Cordon it, and wait until it is empty. With --by, do not wait.
    resume  It and all its GPUs get work again. A drain is called off.
    remove  Forget a host that is down. Its grants are lost.
    reset   Reset one empty GPU, given by its index or UUID.
    """
    if action == "reset":
        if by is not None or note is not None or (gpu and only_gpu):
            raise BadInput("reset takes one GPU, and neither --by nor --note")
        _reset_gpu(name, gpu or only_gpu, force=force, as_json=as_json)
        return
    if gpu is not None:
        raise BadInput("only reset takes a GPU after the host; cordon and resume take --gpu")
    with Client() as client:
        if action == "drain" and not force and by is None and only_gpu is None:
            _announce_drain(client, name)
        reopened = _cordoned_gpus(client, name) if action == "resume" and only_gpu is None else []
        changed = client.manage_host(name, action, force=force, by=by, note=note, gpu=only_gpu)
    for each in reopened:
        say(f"GPU {each.index} is resumed too, and had been cordoned" + (f": {each.note}" if each.note else ""))
    if as_json:
        print_json(changed)
    elif only_gpu:
        still_closed = ", but its host is still cordoned" if action == "resume" and changed.cordoned else ""
        click.echo(f"GPU {only_gpu} of {name} is {_STATE_AFTER[action]}{still_closed}")
    elif by and changed.drain_by:
        click.echo(f"{name} is cordoned, and its drain will be forced at {local_time(changed.drain_by)}")
    else:
        click.echo(f"{name} is {_STATE_AFTER[action]}")


def _cordoned_gpus(client: Client, name: str) -> list[Gpu]:
    return [gpu for host in client.status().hosts if host.name == name for gpu in host.gpus if gpu.cordoned]


def _announce_drain(client: Client, name: str) -> None:
    """Name the grants that a drain of the host will wait for, if there are any."""
    grants = client.grants(host=name)
    if grants:
        named = some([f"{grant.name} of {grant.user}" for grant in grants], _MAX_GRANTS_NAMED)
        say(f"waiting for {counted(len(grants), 'grant')} to end; --force stops them: {named}")


def _reset_gpu(name: str, gpu: str | None, *, force: bool, as_json: bool) -> None:
    if gpu is None:
        raise BadInput("give the GPU, by its index or UUID, after the host")
    if force:
        raise BadInput("--force applies only to drain; a GPU is reset only when it is empty")
    with Client() as client:
        changed = client.reset_gpu(name, gpu)
    if as_json:
        print_json(changed)
    else:
        click.echo(f"GPU {gpu} of {name} was reset")
