"""Protobuf's JSON for the HTTP API. Answers are made in small steps, so that a long one stalls no other call."""

import json
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from gpuslice_shared.base.errors import BadInput

_MAX_ERROR_CHARACTERS = 1000
_MAX_ITEMS = 10_000  # For a list or a map in a request. Parsing a million would take many seconds.
_DECODED_BYTES_PER_STEP = 2**15
_SCALARS_PER_STEP = 200
_VARINT, _LENGTH_DELIMITED = 0, 2  # Two of protobuf's wire types.
_FIXED_SIZES = {1: 8, 5: 4}  # The size in bytes of a value of each other wire type.
_dumps = json.JSONEncoder(separators=(",", ":")).encode


def parse(body: bytes, message_type: type[Message]) -> Message:
    """Return the message in a request's body. An empty body stands for an empty message."""
    try:
        text = body.decode(json.detect_encoding(body)).strip() or "{}"
        _check_message(json.loads(text), message_type.DESCRIPTOR, "the body")
        return json_format.Parse(text, message_type())
    except BadInput:
        raise
    except (ValueError, RecursionError, json_format.ParseError) as error:
        raise BadInput(f"the body cannot be read: {' '.join(str(error)[:_MAX_ERROR_CHARACTERS].split())}") from None


def _check_message(content: object, descriptor: Any, name: str) -> None:
    """Refuse the mistakes that protobuf's parser lets pass.

    It takes `[]` and `""` for an empty message, and an empty request asks for a whole GPU. It also takes `true` for the
    number 1, and the last of a field's two spellings.
    """
    if not isinstance(content, dict):
        raise BadInput(f"{name}: must be a JSON object")
    for key, value in content.items():
        field = descriptor.fields_by_name.get(key) or descriptor.fields_by_camelcase_name.get(key)
        if field is None or value is None:
            continue
        if key != field.name and field.name in content:
            raise BadInput(f"{field.name}: is also given as {key}")
        _check_field(value, field)


def _check_field(value: object, field: Any) -> None:
    kind = field.message_type.fields_by_name["value"] if _is_map(field) else field
    items: Collection[object] = [value]
    if field.is_repeated and isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
    if len(items) > _MAX_ITEMS:
        raise BadInput(f"{field.name}: may have at most {_MAX_ITEMS:,} items")
    for item in items:
        if kind.message_type:
            _check_message(item, kind.message_type, field.name)
        elif isinstance(item, bool) and kind.type != kind.TYPE_BOOL:
            raise BadInput(f"{field.name}: cannot be true or false")


def _is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def pieces(answer: Message | bytes, message_type: type[Message]) -> Iterator[str]:
    """Yield the pieces of one line of JSON for a message or its encoding. Each takes little time, and may be empty."""
    if isinstance(answer, bytes):
        encoded, answer = answer, message_type()
        for block in _blocks(encoded):
            answer.MergeFromString(block)
            yield ""
    yield from _object(answer)
    yield "\n"


def _as_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, always_print_fields_with_no_presence=True)


def _object(message: Message) -> Iterator[str]:
    """Yield a message's JSON: its scalars at once, and then its lists, maps and inner messages bit by bit."""
    fields: list[tuple[Any, Any]] = list(message.ListFields())
    nested = {field.json_name: (field, value) for field, value in fields if field.is_repeated or field.message_type}
    scalars = type(message)(**{field.name: value for field, value in fields if field.json_name not in nested})
    head = {key: value for key, value in _as_dict(scalars).items() if key not in nested}
    yield _dumps(head)[:-1]
    for index, (key, (field, value)) in enumerate(nested.items()):
        yield f'{"," if head or index else ""}"{key}":'
        yield from _collection(type(message), field, value) if field.is_repeated else _object(value)
    yield "}"


def _collection(owner: type[Message], field: Any, values: Any) -> Iterator[str]:
    """Yield the JSON of a list or a map, which is the field `field` of a message of the type `owner`."""
    is_map = _is_map(field)
    items = iter(values.items() if is_map else values)
    step = 1 if field.message_type and not is_map else _SCALARS_PER_STEP
    separator = ""
    yield "{" if is_map else "["
    while batch := list(islice(items, step)):
        part = owner(**{field.name: dict(batch) if is_map else batch})
        yield separator + _dumps(_as_dict(part)[field.json_name])[1:-1]
        separator = ","
    yield "}" if is_map else "]"


def _blocks(encoded: bytes) -> Iterator[bytes]:
    """Cut an encoded message between its fields. Merging the blocks in order gives the message."""
    start = end = 0
    while end < len(encoded):
        tag, end = _varint(encoded, end)
        wire_type = tag & 0b111
        if wire_type == _LENGTH_DELIMITED:
            length, end = _varint(encoded, end)
            end += length
        elif wire_type == _VARINT:
            _, end = _varint(encoded, end)
        else:
            end += _FIXED_SIZES[wire_type]
        if end - start >= _DECODED_BYTES_PER_STEP or end == len(encoded):
            yield encoded[start:end]
            start = end


def _varint(encoded: bytes, position: int) -> tuple[int, int]:
    """Return the variable-length integer at a position, and the position after it."""
    value = shift = 0
    while True:
        byte = encoded[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
