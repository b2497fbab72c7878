"""The client's dataclasses mirror the messages of the .proto.

The client passes each field of a message to the dataclass of the same name. A field that is on one side only would
fail in a user's program, on the first answer that holds that message.
"""

import dataclasses
import types
import typing

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

import gpuslice
from gpuslice import _fleet_models, _models
from gpuslice_shared.v1 import placer_pb2

MESSAGES = placer_pb2.DESCRIPTOR.message_types_by_name
DEFINED = vars(_fleet_models) | vars(_models)
CLASSES = {name: kind for name, kind in DEFINED.items() if dataclasses.is_dataclass(kind)}
MESSAGE_OF = {name: name for name in CLASSES} | {"Capacity": "CapacityResponse"}
SCALARS = {
    FieldDescriptor.CPPTYPE_BOOL: bool,
    FieldDescriptor.CPPTYPE_STRING: str,
    FieldDescriptor.CPPTYPE_DOUBLE: float,
    FieldDescriptor.CPPTYPE_FLOAT: float,
    FieldDescriptor.CPPTYPE_INT32: int,
    FieldDescriptor.CPPTYPE_INT64: int,
    FieldDescriptor.CPPTYPE_UINT32: int,
    FieldDescriptor.CPPTYPE_UINT64: int,
}


def is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def is_repeated(field):
    return not field.has_presence and (field.message_type is not None or field.default_value == [])


def python_type(field):
    """Return the annotation that stands for a field of a message, leaving aside whether it may be None."""
    if is_map(field):
        key, value = field.message_type.fields
        return dict[python_type(key), python_type(value)]
    if field.message_type is None:
        item = SCALARS[field.cpp_type]
    elif field.message_type.name in ("Request", "ServiceSpec"):
        item = dict[str, typing.Any]  # The client gives it as a file would.
    else:
        item = CLASSES[field.message_type.name]
    return tuple[item, ...] if is_repeated(field) else item


def plain(annotation):
    """Return an annotation without `| None`, and with `str` for each choice of words."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        (kind,) = set(arguments) - {types.NoneType}
        return plain(kind)
    if origin is typing.Literal:
        return str
    if origin is tuple:
        return tuple[plain(arguments[0]), ...]
    return annotation


def test_every_public_dataclass_is_checked():
    public = {name for name in gpuslice.__all__ if dataclasses.is_dataclass(getattr(gpuslice, name))}
    assert public and public <= CLASSES.keys()


@pytest.mark.parametrize("name", CLASSES)
def test_a_dataclass_has_the_fields_and_types_of_its_message(name):
    annotations = typing.get_type_hints(CLASSES[name])
    fields = MESSAGES[MESSAGE_OF[name]].fields
    assert {key: plain(kind) for key, kind in annotations.items()} == {each.name: python_type(each) for each in fields}
    for field in fields:
        may_be_none = types.NoneType in typing.get_args(annotations[field.name])
        # The .proto cannot say that a nested message is always sent, so only other fields are checked.
        if field.message_type is None or is_repeated(field):
            assert may_be_none == field.has_presence, field.name


@pytest.mark.parametrize("name", CLASSES)
def test_an_empty_message_becomes_its_dataclass(name):
    message = GetMessageClass(MESSAGES[MESSAGE_OF[name]])()
    assert type(_models.from_message(message)) is CLASSES[name]


@pytest.mark.parametrize(("fields", "message"), [(gpuslice.RequestFields, "Request"), (gpuslice.RoleFields, "Role")])
def test_the_keyword_arguments_are_the_fields_of_their_message(fields, message):
    keys = {key.removesuffix("_") for key in fields.__annotations__}
    # The client itself fills in a role's `order`, from its position in the caller's mapping.
    assert keys == set(MESSAGES[message].fields_by_name) - {"order"}
