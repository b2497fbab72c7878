"""The JSON of answers, which is made in steps, and the OpenAPI document that describes it."""

import json
import random

import jsonschema
import pytest
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from gpuslice_placer.transport import http_json, openapi
from gpuslice_shared.v1 import placer_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Placer"]
DOCUMENT = openapi.document(SERVICE)


def random_value(field, rng):
    if inner := field.message_type:
        if inner.GetOptions().map_entry:
            return {key: random_value(inner.fields_by_name["value"], rng) for key in rng.sample('ab"', 2)}
        return {each.name: random_field(each, rng) for each in inner.fields if rng.random() < 0.5}
    choices = {field.TYPE_STRING: ["", 'Zoë "\n'], field.TYPE_BOOL: [True, False], field.TYPE_DOUBLE: [0, -1.5]}
    return rng.choice(choices.get(field.type, [0, 7, 2**31 - 1]))


def random_field(field, rng):
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    if field.is_repeated and not is_map:
        return [random_value(field, rng) for _ in range(rng.randrange(3))]
    return random_value(field, rng)


def text_of(answer, kind):
    return "".join(http_json.pieces(answer, kind))


def test_every_answer_is_one_line_of_protobufs_json_and_fits_its_schema():
    rng = random.Random(0)
    for descriptor in dict.fromkeys(method.output_type for method in SERVICE.methods):
        kind = GetMessageClass(descriptor)
        schema = {"$ref": f"#/components/schemas/{descriptor.name}", "components": DOCUMENT["components"]}
        for share in (0, 0.5, 1):
            message = kind(**{each.name: random_field(each, rng) for each in descriptor.fields if rng.random() < share})
            expected = MessageToDict(message, always_print_fields_with_no_presence=True)
            for text in (text_of(message, kind), text_of(message.SerializeToString(), kind)):
                assert json.loads(text) == expected and text.index("\n") == len(text) - 1
            jsonschema.Draft202012Validator(schema).validate(expected)
            assert set(expected) <= set(DOCUMENT["components"]["schemas"][descriptor.name]["properties"])


@pytest.mark.parametrize(
    "parts",
    [
        [pb.Change(snapshot={"grants": [{"name": f"{number:0100}"}]}) for number in range(1000)],
        [pb.EventExport(actual_starts={f"{number:020}": number}) for number in range(5000)],
    ],
    ids=["list", "map"],
)
def test_a_long_answer_is_decoded_and_written_in_small_steps(parts):
    kind, encoded = type(parts[0]), b"".join(part.SerializeToString() for part in parts)
    pieces = list(http_json.pieces(encoded, kind))
    assert pieces.count("") >= 3 and max(map(len, pieces)) < len(encoded) / 10
    whole = MessageToDict(kind.FromString(encoded), always_print_fields_with_no_presence=True)
    assert json.loads("".join(pieces)) == whole


def test_the_document_has_every_call_with_the_comments_of_the_proto():
    assert list(DOCUMENT["paths"]) == [f"/gpuslice.v1.Placer/{method.name}" for method in SERVICE.methods]
    assert DOCUMENT["paths"]["/gpuslice.v1.Placer/Get"]["post"]["description"].startswith("Returns a grant,")
    request = DOCUMENT["components"]["schemas"]["Request"]
    assert request["description"].startswith("What a caller asks for.")
    assert request["properties"]["memory"] == {
        "type": "string",
        "description": 'A size with its unit, such as "10GiB".',
    }
    assert request["properties"]["migProfile"] == {"type": "string"}
