"""Builds gRPC messages from the Python values that callers pass, with errors that name the field.

Only types are checked here. The placer validates the values, so that every client gets the same answer.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from difflib import get_close_matches
from typing import Any, TypeVar

from google.protobuf.message import Message

from gpuslice._models import RequestFields
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.units import parse_fraction, parse_percent
from gpuslice_shared.v1 import placer_pb2 as pb

M = TypeVar("M", bound=Message)
# These fields accept more in Python than in the API: text with commas for a list, text such as "25%" for a share, and
# a number, timedelta or datetime for text.
_LISTS = ("models", "hosts", "queues", "groups", "retry_on", "after", "after_any", "notify")
_SHARES = {"fraction": parse_fraction, "compute": parse_percent}
_TEXTS = (
    "memory",
    "max_memory",
    "host_memory",
    "time_limit",
    "ttl",
    "grace",
    "lifetime",
    "min_compute_capability",
    "earliest",
    "deadline",
    "by",
    "gpu",
)


def request_message(fields: RequestFields) -> pb.Request:
    return build_message(pb.Request, fields)


def booking_message(name: str, fields: Mapping[str, object]) -> pb.CreateBookingRequest:
    """Return the call that creates a booking. Unless it names a time zone, its times are in this process's."""
    from gpuslice_shared.base.local_zone import local_zone  # `gpuslice run` must not pay for this import.

    given = {key.removesuffix("_"): value for key, value in fields.items() if value is not None}
    if not given.get("time_zone"):
        start = given.get("from")
        given["time_zone"] = getattr(getattr(start, "tzinfo", None), "key", None) or local_zone()
    for key in given.keys() & {"from", "for", "every", "until"}:
        value = given[key]
        given[key] = f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value)
    return build_message(pb.CreateBookingRequest, {"name": name, **given})


def build_message(kind: type[M], fields: Mapping[str, object], prefix: str = "") -> M:
    """Return a message with these fields, leaving out those that are None. `prefix` precedes their names in errors."""
    message = kind()
    known = set(kind.DESCRIPTOR.fields_by_name) - {"order"}  # A role's order comes from its place in the mapping.
    for python_name, given in fields.items():
        key = "class" if python_name == "class_" else python_name
        if key not in known:
            close = get_close_matches(key, known, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise BadInput(f"{prefix}{key}: no such field{hint}")
        if key == "roles" and isinstance(given, Mapping):
            _set_roles(message, given)
            continue
        try:
            value = _converted(key, given)
        except BadInput as error:
            raise BadInput(f"{prefix}{key}: {error}") from None
        try:
            message.MergeFrom(kind(**{key: value}))  # One field at a time, so that an error can name it.
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise BadInput(f"{prefix}{key}: {value!r} is of the wrong type, or out of range") from None
    return message


def _set_roles(request: Any, roles: Mapping[Any, Any]) -> None:
    """Add the roles to a request. A protobuf map has no order, so each role carries its own."""
    for order, (name, role) in enumerate(roles.items()):
        request.roles[str(name)].CopyFrom(build_message(pb.Role, role or {}, f"roles.{name}."))
        request.roles[str(name)].order = order


def _converted(key: str, value: object) -> object:
    """Return the value in the form that the API has for this field."""
    if key in _LISTS and isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    if key in _SHARES and isinstance(value, str):
        return _SHARES[key](value)
    if key in _TEXTS:
        if isinstance(value, int | float):
            return str(value)  # If the field needs a unit, the placer's error says which it takes.
        if isinstance(value, datetime):
            return str(value.timestamp())
        if isinstance(value, timedelta):
            return f"{value.total_seconds():f}s"
    return value
