"""The `notify` group, which tries the placer's notifications."""

import click

from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.render.text import print_json
from gpuslice_shared.base.errors import Error


@click.group()
def notify() -> None:
    """Try the placer's notifications. Admins only."""


@notify.command()
@click.option("--user", help="The name to put for {user}.  [default: yours]")
@options.as_json
def test(user: str | None, as_json: bool) -> None:
    """Have the placer send a message to each entry under `notify` in its config."""
    with Client() as client:
        deliveries = client.test_notify(user)
    if as_json:
        print_json(deliveries)
    else:
        for each in deliveries:
            outcome = f"failed: {each.error}" if each.error else "sent"
            click.echo(f"notify[{each.entry}] ({each.scheme}, on {', '.join(each.on)}): {outcome}")
    if failed := sum(bool(each.error) for each in deliveries):
        raise Error(f"{failed} of {len(deliveries)} test messages could not be sent")
