"""The OpenAPI document of the HTTP API, made from the descriptors and the comments of `placer.proto`."""

import re
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor, MethodDescriptor, ServiceDescriptor

from gpuslice_placer.transport.http_errors import STATUSES
from gpuslice_shared.release import RELEASE

Json = dict[str, Any]
# The comments of the .proto, under keys of the forms `rpc NAME`, `message NAME` and `MESSAGE.FIELD`.
_Comments = dict[str, str]
_SCALARS: dict[int, Json] = {
    FieldDescriptor.TYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.TYPE_STRING: {"type": "string"},
    FieldDescriptor.TYPE_BYTES: {"type": "string", "contentEncoding": "base64"},
    FieldDescriptor.TYPE_DOUBLE: {"type": "number", "format": "double"},
    FieldDescriptor.TYPE_FLOAT: {"type": "number", "format": "float"},
    FieldDescriptor.TYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.TYPE_UINT32: {"type": "integer", "minimum": 0, "maximum": 2**32 - 1},
    # Protobuf's JSON has these as strings, since JavaScript's numbers cannot hold them all.
    FieldDescriptor.TYPE_INT64: {"type": "string", "format": "int64", "pattern": "^-?[0-9]+$"},
    FieldDescriptor.TYPE_UINT64: {"type": "string", "format": "uint64", "pattern": "^[0-9]+$"},
}
_ERROR = {
    "type": "object",
    "required": ["code", "message"],
    "properties": {
        "code": {"type": "string", "enum": [code.name for code in STATUSES], "description": "The gRPC status code."},
        "message": {"type": "string", "description": "A sentence that is fit to show to a user."},
    },
}
_DESCRIPTION = (
    "Requests and answers are protobuf's JSON. A request may also spell its fields as the .proto does, with "
    "underscores. An absent field of an answer is unknown or does not apply. Times are seconds since 1970."
)
_DECLARATION = re.compile(r"(?P<kind>rpc|message) (?P<name>\w+)|.* (?P<field>\w+) = \d+.*;")


def document(service: ServiceDescriptor) -> Json:
    """Return the document for a service."""
    comments = _comments(files("gpuslice_shared.v1").joinpath("placer.proto").read_text(encoding="utf-8"))
    messages = service.file.message_types_by_name
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpuslice", "version": RELEASE, "description": _DESCRIPTION},
        "security": [{"token": []}],
        "paths": {
            f"/{service.full_name}/{method.name}": {"post": _operation(method, comments)} for method in service.methods
        },
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {name: _message(each, comments) for name, each in messages.items()} | {"Error": _ERROR},
            "responses": {"Error": {"description": "The call has failed.", "content": _json(_reference("Error"))}},
        },
    }


def _operation(method: MethodDescriptor, comments: _Comments) -> Json:
    schema = _reference(method.output_type.name)
    answer = {"description": "The answer.", "content": _json(schema)}
    if method.server_streaming:
        line = {"anyOf": [schema, _reference("Error")]}
        answer = {
            "description": "JSON Lines, each of which has this schema. An error is the last line.",
            "content": {"application/jsonl": {"schema": line}},
        }
    errors = {str(status.value): {"$ref": "#/components/responses/Error"} for status in STATUSES.values()}
    return {
        "operationId": method.name,
        **_described(comments, f"rpc {method.name}"),
        "requestBody": {"content": _json(_reference(method.input_type.name))},
        "responses": {"200": answer, **errors},
    }


def _message(message: Descriptor, comments: _Comments) -> Json:
    properties = {
        field.json_name: _field(field) | _described(comments, f"{message.name}.{field.name}")
        for field in message.fields
    }
    return {"type": "object", **_described(comments, f"message {message.name}"), "properties": properties}


def _field(field: Any) -> Json:
    inner = field.message_type
    if inner and inner.GetOptions().map_entry:
        return {"type": "object", "additionalProperties": _field(inner.fields_by_name["value"])}
    value = _reference(inner.name) if inner else _SCALARS[field.type]
    return {"type": "array", "items": value} if field.is_repeated else value


def _reference(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _described(comments: _Comments, key: str) -> Json:
    return {"description": comments[key]} if comments.get(key) else {}


def _comments(source: str) -> _Comments:
    """Return the comment above and beside each declaration. The generated descriptors have none."""
    comments: _Comments = {}
    message = ""
    lines: list[str] = []
    for line in source.splitlines():
        code, _, comment = (part.strip() for part in line.partition("//"))
        if comment:
            lines.append(comment)
        if found := _DECLARATION.match(code):
            if found["kind"] == "message":
                message = found["name"]
            comments[found[0] if found["kind"] else f"{message}.{found['field']}"] = " ".join(lines)
        if code or not comment:
            lines = []
    return comments
