"""What both ends of the gRPC API agree on: size limits, keepalive, and the status code for each class of error."""

from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf.message import Message

from gpuslice_shared.base.errors import BadInput, Blocked, Conflict, Denied, Error, NotFound, Unavailable

MAX_CALL_BYTES = 2**24  # The limit for one gRPC message to the placer.
_SCALARS = (str, int, float)
_CODES: dict[type[Error], grpc.StatusCode] = {
    BadInput: grpc.StatusCode.INVALID_ARGUMENT,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Conflict: grpc.StatusCode.ALREADY_EXISTS,
    Denied: grpc.StatusCode.PERMISSION_DENIED,
    Blocked: grpc.StatusCode.FAILED_PRECONDITION,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}
# Clients also meet codes that gRPC itself, or the check of tokens, gives.
_ERRORS = {code: kind for kind, code in _CODES.items()} | {
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.DEADLINE_EXCEEDED: Unavailable,
    grpc.StatusCode.CANCELLED: Unavailable,
    grpc.StatusCode.RESOURCE_EXHAUSTED: BadInput,
}


def keepalive_options(interval_ms: int = 10_000, timeout_ms: int = 10_000) -> list[tuple[str, int]]:
    """Channel or server options that close a connection whose peer no longer answers pings.

    A peer that has frozen or lost power closes nothing, so an idle stream would otherwise wait for ever.
    """
    return [
        ("grpc.keepalive_time_ms", interval_ms),
        # The first is also the socket's TCP_USER_TIMEOUT. The second is how long a ping may go unanswered.
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        # By default a client pings only once a minute after two pings with no data between them.
        ("grpc.http2.max_pings_without_data", 0),
    ]


def status_of(error: Error) -> grpc.StatusCode:
    """Return the status code with which the placer reports an error."""
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL)


def error_for(code: grpc.StatusCode) -> type[Error]:
    """Return the class of error that a client raises for a status code."""
    return _ERRORS.get(code, Error)


def fields_of(message: Message) -> dict[str, Any]:
    """Return the fields that are set in a message, as plain Python values. Maps are sorted by key."""
    return {field.name: _plain(value) for field, value in message.ListFields()}


def request_fields_of(request: Message) -> dict[str, Any]:
    """Return the fields that are set in a message `Request`, with its roles in their order."""
    fields = fields_of(request)
    if roles := fields.get("roles"):
        # A protobuf map has no order, so the sender numbers the roles.
        fields["roles"] = dict(sorted(roles.items(), key=lambda role: role[1].pop("order", 0)))
    return fields


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Message):
        return fields_of(value)
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in sorted(value)}
    return [_plain(item) for item in value]
