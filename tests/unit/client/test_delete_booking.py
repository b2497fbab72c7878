"""Deleting a booking is safe to repeat, like every other call."""

import pytest

from gpuslice._connection import Access
from gpuslice._operations import Flows
from gpuslice_shared.base.errors import NotFound, Unavailable
from gpuslice_shared.v1 import placer_pb2 as pb


def deletion():
    return Flows(Access(None, "127.0.0.1:1", "token", None), 60).delete_booking("paper")  # A flow does no I/O.


def test_a_deletion_whose_answer_was_lost_succeeds():
    flow = deletion()
    next(flow)
    assert flow.send(pb.Booking(name="paper")).method == "DeleteBooking"
    flow.throw(Unavailable("no answer"))
    assert next(flow).method == "DeleteBooking"
    with pytest.raises(StopIteration) as done:
        flow.throw(NotFound("no such booking"))
    assert done.value.value.name == "paper"


def test_a_booking_that_never_was_is_not_found():
    flow = deletion()
    next(flow)
    with pytest.raises(NotFound):
        flow.throw(NotFound("no such booking"))
