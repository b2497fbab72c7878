"""The client's side of a watch of services, against scripted streams."""

from itertools import islice
from types import SimpleNamespace

import grpc
import pytest

from gpuslice import Client, Error, Unavailable
from gpuslice._internal import watch_services_until_outage
from gpuslice_shared.v1 import placer_pb2 as pb

SNAPSHOT = pb.Change(cursor="r:1", service_snapshot={"services": [{"name": "s"}]})


class Outage(grpc.RpcError):
    def code(self):
        return grpc.StatusCode.UNAVAILABLE

    def details(self):
        return "the placer is stopping"


class Stream(list):
    """Some changes, and then an outage."""

    def __iter__(self):
        yield from super().__iter__()
        raise Outage

    def cancel(self):
        pass


@pytest.fixture
def client():
    with Client(address="127.0.0.1:1", token="secret") as client:
        yield client


def script(client, *streams):
    """Answer each call of Watch with the next stream, and return the list of the requests."""
    requests = []

    def watch(request, metadata):
        requests.append((request.cursor, request.services))
        return Stream(streams[len(requests) - 1])

    client._stubs = [SimpleNamespace(Watch=watch)]
    return requests


def test_services_are_asked_for_again_after_an_outage(client):
    requests = script(client, [SNAPSHOT], [pb.Change(cursor="r:2", removed_service="s")])
    first, second = islice(client.watch(services=True), 2)
    assert (first.service_snapshot.services[0].name, second.removed_service) == ("s", "s")
    assert requests == [("", True), ("r:1", True)]


def test_a_placer_that_ignores_services_is_found_out(client):
    old = [pb.Change(cursor="r:1", snapshot={})]
    requests = script(client, old, old)
    assert next(client.watch()).snapshot.grants == () and requests == [("", False)]
    with pytest.raises(Error, match="older release"):
        next(client.watch(services=True))


def test_the_commands_own_watch_tells_of_an_outage(client):
    script(client, [SNAPSHOT])
    changes = watch_services_until_outage(client)
    next(changes)
    with pytest.raises(Unavailable, match="stopping"):
        next(changes)
