"""The reports as CSV. `gpuslice report --csv` and the placer's `ExportReport` both write theirs with this module."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

DEFAULT_KEYS = ("queue", "user")
_FORMULA_PREFIXES = ("=", "+", "-", "@")  # A spreadsheet takes a cell that begins with one of these for a formula.

# The fields of the message `Usage` that are not keys.
_USAGE_COLUMNS = (
    "gpu_hours",
    "starts",
    "wait_p50_seconds",
    "wait_p90_seconds",
    "wait_p99_seconds",
    "completions",
    "expirations",
    "preemptions",
    "lost_gpu_hours",
    "outside_gpu_hours",
    "cost",
    "unpriced_gpu_hours",
    "unused_booked_gpu_hours",
)
# The fields of the message `WastefulGrant`, and then those of its `use`.
WASTE_COLUMNS = (
    "id",
    "name",
    "user",
    "queue",
    "state",
    "devices",
    "memory_mib",
    "idle",
    "wasted_gpu_hours",
    "suggested_memory_mib",
    "suggested_mig_profile",
    "suggested_gpus",
    "advice",
    "suggested_max_memory_mib",
    "seconds",
    "idle_seconds",
    "peak_mib",
    "mean_mib",
    "mean_utilization",
)


def usage_keys(by: Iterable[str] | None) -> list[str]:
    """Return the keys that a usage report is grouped by, in lower case and without repeats."""
    return list(dict.fromkeys(key.lower() for key in by or DEFAULT_KEYS))


def usage_columns(by: Iterable[str] | None) -> list[str]:
    """Return the columns of a usage report that is grouped by these keys."""
    return [*usage_keys(by), *_USAGE_COLUMNS]


def waste_row(grant: Mapping[str, Any]) -> dict[str, object]:
    """Return a wasteful grant with the fields of its `use` beside its own."""
    return {**grant, **grant["use"]}


def header(columns: Sequence[str]) -> str:
    """Return the first line of a CSV file."""
    return _line(columns)


def line(columns: Sequence[str], row: Mapping[str, object]) -> str:
    """Return a row's line. A field that the row lacks is an empty cell."""
    return _line([_cell(row.get(column)) for column in columns])


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"  # Without the quote, a spreadsheet would run a name that looks like a formula.
    if isinstance(value, float):
        return round(value, 6)
    return value
