"""The `user` group, which removes people from the cluster and lets them back in."""

import shlex

import click

from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.render.text import print_json
from gpuslice_shared.base.units import counted


@click.group()
def user() -> None:
    """Remove a person, or allow them again. Admins only."""


@user.command()
@click.argument("name")
@options.as_json
def remove(name: str, as_json: bool) -> None:
    """Revoke NAME's tokens, end their grants, services and bookings, and bar them."""
    with Client() as client:
        removal = client.remove_user(name)
    if as_json:
        print_json(removal)
        return
    click.echo(f"{removal.user} is removed, until `gpuslice user allow {shlex.quote(removal.user)}`.")
    if removal.tokens or removal.grants or removal.services or removal.bookings:
        click.echo(
            f"Revoked {counted(len(removal.tokens), 'token')}, and ended {counted(removal.grants, 'grant')}, "
            f"{counted(len(removal.services), 'service')} and {counted(len(removal.bookings), 'booking')}."
        )
    elif not removal.configured_bookings:
        click.echo("Nobody of that name had a token, a grant, a service or a booking.")
    for booking in removal.configured_bookings:
        click.echo(f"The booking {booking} is in the placer's config; take it out there, and reload the placer.")


@user.command()
@click.argument("name")
@options.as_json
def allow(name: str, as_json: bool) -> None:
    """Lift the bar on NAME. Their old tokens stay revoked."""
    with Client() as client:
        allowed = client.allow_user(name)
    if as_json:
        print_json(allowed)
    elif allowed.was_removed:
        click.echo(f"{allowed.user} is allowed again. Their old tokens stay revoked.")
    else:
        click.echo(f"{allowed.user} was not removed; `gpuslice user removed` shows who is.")


@user.command()
@options.as_json
def removed(as_json: bool) -> None:
    """Show who has been removed."""
    with Client() as client:
        names = client.removed_users()
    if as_json:
        print_json(names)
    else:
        click.echo("\n".join(names) or "Nobody has been removed.")
