"""The `booking` group of commands."""

import time
from typing import Any

import click

from gpuslice._models import Booking
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.render.bookings import booking_lines, draw_bookings
from gpuslice_cli.render.text import print_json
from gpuslice_shared.base.calendar_times import calendar_time, end_of
from gpuslice_shared.base.local_zone import local_zone


@click.group()
def booking() -> None:
    """Hold GPUs for a later time, or for maintenance."""


def _print_booking(found: Booking, *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(booking_lines(found)))


@booking.command()
@click.argument("name")
@click.option("--user", help="For this user.  [default: you, without --queue and --maintenance]")
@click.option("--queue", help="For this queue's users. With --user, the queue that it counts against.")
@click.option("--maintenance", is_flag=True, help="For nobody.")
@click.option("--gpus", type=int, help="So many whole GPUs.  [default: the hosts, whole]")
@click.option("--model", "--models", "models", multiple=True, callback=options.items, help="GPUs of these models.")
@click.option("--host", "--hosts", "hosts", multiple=True, callback=options.items, help="On these hosts.")
@click.option("--from", "from_", required=True, metavar="WHEN", help="Such as 'tue 14:00', 2027-01-05T08:00 or now.")
@click.option("--for", "for_", required=True, metavar="DURATION", help="Such as 2h or 3d.")
@click.option("--every", metavar="PERIOD", help="Repeat it every day, week, or duration such as 14d.")
@click.option("--until", metavar="WHEN", help="The last day or time at which a repeat may start.")
@click.option("--time-zone", metavar="ZONE", help="Such as Europe/Berlin.  [default: yours]")
@click.option("--note", default="", help="What it is for.")
@click.option("--dry-run", is_flag=True, help="Only show what would be booked, or why it cannot be.")
@options.as_json
def create(name: str, as_json: bool, **flags: Any) -> None:
    """Book GPUs, and list the running work that is in the way."""
    with Client() as client:
        _print_booking(client.create_booking(name, **options.given(flags)), as_json=as_json)
    if flags["dry_run"]:
        click.echo("This was a dry run, so nothing was booked.", err=True)


@booking.command("list")
@click.option("--user", help="Only this user's.")
@click.option("--queue", help="Only this queue's.")
@click.option("--from", "from_", metavar="WHEN", help="Show each occurrence from then on.  [default: now]")
@click.option("--until", metavar="WHEN", help="Show each occurrence until then.  [default: a week after --from]")
@options.as_json
def list_bookings(user: str | None, queue: str | None, from_: str | None, until: str | None, as_json: bool) -> None:
    """Show the bookings that are not over, or the occurrences within a span of time."""
    now, zone = time.time(), local_zone()
    since = None if from_ is None else calendar_time(from_, now, zone).at
    before = None if until is None else end_of(calendar_time(until, now, zone), zone)
    with Client() as client:
        found = client.bookings(user=user, queue=queue, since=since, until=before)
    if as_json:
        print_json(found)
    elif found:
        draw_bookings(found)
    else:
        click.echo("No bookings.")


@booking.command()
@click.argument("name")
@options.as_json
def show(name: str, as_json: bool) -> None:
    """Show a booking, its next occurrences and their GPUs."""
    with Client() as client:
        _print_booking(client.booking(name), as_json=as_json)


@booking.command()
@click.argument("name")
@options.as_json
def delete(name: str, as_json: bool) -> None:
    """Delete a booking with all its repeats. Work that runs on its GPUs goes on."""
    with Client() as client:
        deleted = client.delete_booking(name)
    if as_json:
        print_json(deleted)
    else:
        click.echo(f"Booking {deleted.name} is deleted.")
