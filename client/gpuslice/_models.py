"""The values that the client takes and returns.

Each dataclass mirrors the gRPC message of the same name, and placer.proto describes its fields. `from_message` fills in
every field of a message, so a field that is added to the .proto must be added here too, with a default. None means
unknown or not applicable. Times are seconds since 1970.

The classes are defined in `_grant_models` and `_fleet_models`. Python takes most of a millisecond to build a dataclass,
and `gpuslice run` needs only those of the first, so the second is imported when one of its names is first used.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from gpuslice._grant_models import *  # noqa: F403

if TYPE_CHECKING:
    from gpuslice._fleet_models import *  # noqa: F403

_SCALARS = (str, int, float)
_RENAMED = {"CapacityResponse": "Capacity"}


def _class_named(name: str) -> Any:
    if name in globals():
        return globals()[name]
    if name.startswith("_"):  # The import system asks for `__path__`, which must not load the other classes.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpuslice import _fleet_models

    return getattr(_fleet_models, name)


if not TYPE_CHECKING:
    __getattr__ = _class_named


@cache
def _reader(message_type: Any) -> Callable[[Any], Any]:
    """Return the function that converts one kind of message. A request or a spec becomes a dict, as in a file."""
    descriptor = message_type.DESCRIPTOR
    if descriptor.name in ("Request", "ServiceSpec"):
        from gpuslice_shared import rpc  # That module loads gRPC, which this one must not.

        return rpc.request_fields_of if descriptor.name == "Request" else rpc.fields_of
    kind = _class_named(_RENAMED.get(descriptor.name, descriptor.name))
    empty = message_type()
    unset = {
        each.name: None if each.has_presence else from_message(getattr(empty, each.name)) for each in descriptor.fields
    }
    maps = [name for name, value in unset.items() if value == {}]

    def read(message: Any) -> Any:
        # One call gives all the fields that are set, which is much faster than asking about each.
        values = unset.copy()
        for name in maps:
            values[name] = {}  # A caller may change it, so it is not shared.
        for field, value in message.ListFields():
            values[field.name] = value if isinstance(value, _SCALARS) else from_message(value)
        return kind(**values)

    return read


def from_message(message: Any) -> Any:
    """Convert a gRPC message, or one field's value, to this module's classes. A list becomes a tuple."""
    if isinstance(message, _SCALARS):
        return message
    if isinstance(message, Mapping):
        return {key: message[key] for key in sorted(message)}
    if isinstance(message, Sequence):
        return tuple(map(from_message, message))
    return _reader(message.__class__)(message)
