"""The rows of the tables `runs`, `price_lists` and `booking_meters`, which reports are made from."""

import json
import logging
import math
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import ConfigDict, TypeAdapter

from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.model.booking_meter import BookingMeter
from gpuslice_placer.engine.model.gpu_hour_prices import PriceList
from gpuslice_placer.engine.model.records import Interval, Run
from gpuslice_placer.store.schema import booking_meters, price_lists, runs

log = logging.getLogger(__name__)
_FINITE = ConfigDict(allow_inf_nan=False)
_INTERVALS = TypeAdapter(tuple[tuple[str, float, float, float], ...], config=_FINITE)
_PRICES = TypeAdapter(tuple[tuple[str, float], ...], config=_FINITE)
_METER = TypeAdapter(BookingMeter)
_INSERT_RUN = runs.insert()


def write(db: sa.Connection, changes: Changes) -> None:
    """Store the runs, price lists and booking meters of a commit."""
    if changes.runs:
        db.execute(_INSERT_RUN, [run._asdict() | {"intervals": json.dumps(run.intervals)} for run in changes.runs])
    for since, prices in changes.price_lists:
        db.execute(price_lists.insert().values(since=since, prices=json.dumps(prices)))
    for name, meter in changes.booking_meters.items():
        db.execute(booking_meters.delete().where(booking_meters.c.name == name))
        if meter:
            db.execute(booking_meters.insert().values(name=name, record=_METER.dump_json(meter).decode()))


def read_booking_meters(db: sa.Connection) -> dict[str, BookingMeter]:
    """Return the meters by the name of their booking. A damaged one is left out, so its hours are not charged."""
    found = {}
    for name, record in db.execute(sa.select(sa.cast(booking_meters.c.name, sa.Text), booking_meters.c.record)):
        try:
            found[name] = _METER.validate_json(record)
        except ValueError:
            log.warning("the latest unused hours of booking %r are damaged in the database, and are left out", name)
    return found


def parse_run(row: Sequence[Any]) -> Run:
    """Return the run in a row. If its intervals are damaged, its hours count as those of an unknown model."""
    try:
        intervals = tuple(map(Interval._make, _INTERVALS.validate_json(row[-1])))
    except ValueError:
        intervals = ()
    return Run._make((*row[:-1], intervals))


def read_price_lists(db: sa.Connection) -> list[PriceList]:
    """Return the price lists, oldest first. A damaged one has no prices, so that its hours show as unpriced."""
    found = []
    query = sa.select(price_lists).where(price_lists.c.since < math.inf).order_by(price_lists.c.since)
    for since, prices in db.execute(query):
        try:
            found.append(PriceList(since, _PRICES.validate_json(prices)))
        except ValueError:
            log.warning("the prices from %s on are damaged in the database, so those hours have no price", since)
            found.append(PriceList(since, ()))
    return found
