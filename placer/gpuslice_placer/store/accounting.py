"""The rows of the tables `runs` and `price_lists`, which reports are made from."""

import json
import logging
import math
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import ConfigDict, TypeAdapter

from gpuslice_placer.engine.model.gpu_hour_prices import PriceList
from gpuslice_placer.engine.model.records import Interval, Run
from gpuslice_placer.store.schema import price_lists, runs

log = logging.getLogger(__name__)
_FINITE = ConfigDict(allow_inf_nan=False)
_INTERVALS = TypeAdapter(tuple[tuple[str, float, float, float], ...], config=_FINITE)
_PRICES = TypeAdapter(tuple[tuple[str, float], ...], config=_FINITE)
_INSERT_RUN = runs.insert()


def insert(db: sa.Connection, new_runs: Sequence[Run], new_lists: Sequence[PriceList]) -> None:
    """Append runs and price lists."""
    if new_runs:
        db.execute(_INSERT_RUN, [run._asdict() | {"intervals": json.dumps(run.intervals)} for run in new_runs])
    if new_lists:
        db.execute(price_lists.insert(), [{"since": since, "prices": json.dumps(each)} for since, each in new_lists])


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
