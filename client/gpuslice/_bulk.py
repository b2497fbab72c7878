"""Calls on many grants, such as the jobs of a sweep, made in chunks of a bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import Message

from gpuslice._messages import request_message
from gpuslice._models import Grant, RequestFields, from_message
from gpuslice._operations import Unsupported
from gpuslice._sync import Client
from gpuslice_shared.base.errors import NotFound
from gpuslice_shared.v1 import placer_pb2 as pb

T = TypeVar("T")
CHUNK = 200  # The most grants in one call.
_CHUNK_BYTES = 2**20  # Large requests go in smaller chunks, so that a call stays far below the limit on its size.


def chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    """Yield the items in runs of `size`."""
    for start in range(0, len(items), size):
        yield items[start : start + size]


class Bulk:
    """Acts on many grants in order, with one call for each chunk, or for each grant if the placer is of release 0.3.0.

    The methods yield the grants, and make each call only when its first grant is asked for. So a caller must exhaust
    them, and can show its progress meanwhile. Names that no grant has are skipped.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    def acquire(self, requests: Sequence[RequestFields], attempt: str) -> Iterator[Grant]:
        """Submit named requests, each of which must make a new grant, without waiting for their slots."""

        def acquire_one(request: pb.Request) -> pb.AcquireRequest:
            return pb.AcquireRequest(request=request, timeout_seconds=0, attempt=attempt, must_be_new=True)

        for chunk in chunks(requests):
            messages = [request_message(fields) for fields in chunk]
            largest = max(message.ByteSize() for message in messages)
            for part in chunks(messages, max(1, _CHUNK_BYTES // largest)):
                try:
                    yield from self._call_many("AcquireMany", pb.AcquireManyRequest(requests=part, attempt=attempt))
                except Unsupported:
                    yield from (self._call_one("Acquire", acquire_one(request)) for request in part)

    def get(self, names: Sequence[str]) -> Iterator[Grant]:
        """Yield the grants, live or ended."""
        return self._call_for_names("Get", names, lambda name: pb.GrantRef(name=name))

    def renew(self, names: Sequence[str]) -> Iterator[Grant]:
        """Start the grants' ttls again."""
        return self._call_for_names("Renew", names, lambda name: pb.GrantRef(name=name))

    def cancel(self, names: Sequence[str]) -> Iterator[Grant]:
        """End the grants as cancelled, without waiting for their slots to end."""
        for chunk in chunks(names):
            try:
                yield from self._call_many("ReleaseMany", pb.ReleaseManyRequest(names=chunk, result="cancelled"))
            except Unsupported:
                releases = (pb.ReleaseRequest(name=name, timeout_seconds=0, result="cancelled") for name in chunk)
                yield from self._call_singly("Release", releases)

    def withdraw(self, names: Sequence[str], attempt: str) -> Iterator[Grant]:
        """End those of the grants that the attempt made. A token that has been revoked or has expired will do."""
        for chunk in chunks(names):
            try:
                yield from self._call_many("Withdraw", pb.WithdrawRequest(names=chunk, attempt=attempt))
            except Unsupported:
                releases = (pb.ReleaseRequest(name=name, timeout_seconds=0, attempt=attempt) for name in chunk)
                yield from self._call_singly("Release", releases)

    def _call_for_names(self, method: str, names: Sequence[str], single: Callable[[str], Message]) -> Iterator[Grant]:
        for chunk in chunks(names):
            try:
                yield from self._call_many(f"{method}Many", pb.GrantRefs(names=chunk))
            except Unsupported:
                yield from self._call_singly(method, map(single, chunk))

    def _call_singly(self, method: str, messages: Iterable[Message]) -> Iterator[Grant]:
        for message in messages:
            with suppress(NotFound):
                yield self._call_one(method, message)

    def _call_many(self, method: str, message: Message) -> list[Grant]:
        answer = self._client._run(self._client._flows.call(method, message))
        return [from_message(grant) for grant in answer.grants]

    def _call_one(self, method: str, message: Message) -> Grant:
        grant: Grant = from_message(self._client._run(self._client._flows.call(method, message)))
        return grant
