"""A grant's `request`, on its way from the placer's record to the client and back."""

import pytest

from gpuslice._messages import request_message
from gpuslice._models import from_message
from gpuslice_shared.rpc import request_fields_of
from gpuslice_shared.spec.request import Request
from gpuslice_shared.v1 import placer_pb2 as pb
from tests.support.offline import TEN, Bench


@pytest.mark.parametrize(
    "fields",
    [
        {"earliest": "22:00"},
        {"memory": "1.5GiB", "max_memory": "4GiB", "cpus": 0.1, "time_limit": "2h", "grace": "0"},
        {"fraction": "1/3", "compute": "25%", "min_compute_capability": "8.0", "tags": {"lr": "é 0.1"}, "wait": False},
        {"roles": {"z": {"gpus": 0}, "a": {"members": 2, "labels": {"rack": "1"}}, "m": None}, "class": "batch"},
    ],
)
def test_the_request_has_the_fields_that_were_given_and_can_be_submitted_again(fields):
    bench = Bench({"name": "n", "gpu": TEN})
    bench.acquire("job", **fields)
    shown = from_message(pb.Grant(**bench.view("job"))).request
    assert shown.keys() == {"name", *fields} and list(shown.get("roles", ())) == list(fields.get("roles", ()))
    assert Request.parse(request_fields_of(request_message(shown))) == Request.parse({"name": "job", **fields})


def test_an_older_placers_grant_has_none():
    assert from_message(pb.Grant(name="job")).request is None
