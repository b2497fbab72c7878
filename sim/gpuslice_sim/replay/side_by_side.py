"""Runs the two replays of a comparison at the same time, the second in a process of its own."""

import gc
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from gpuslice_shared.base.errors import Error
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.comparison import Outcome, outcome_of
from gpuslice_sim.replay.events import Event
from gpuslice_sim.replay.fleet_changes import retargeted


def outcomes(
    before: Fleet, after: Fleet | None, events: Sequence[Event], period: tuple[float, float], step: Callable[[], None]
) -> dict[str, Outcome]:
    """Return the outcome under `before`, and under `after` if there is one. `step` follows each replayed event."""
    _spare_the_garbage_collector()
    if after is None:
        return {"before": outcome_of(before, events, *period, step)}
    context = multiprocessing.get_context("spawn")  # A process that has used gRPC cannot safely fork.
    reader, writer = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(writer, after, retargeted(events, before, after), period))
    found: dict[str, Outcome] = {}

    def receive() -> None:
        try:
            outcome = reader.recv()
        except EOFError:
            raise Error("the replay on the changed fleet ended without a result") from None
        if outcome is None:
            step()
        else:
            found["after"] = outcome

    def step_and_receive() -> None:
        step()
        while not found and reader.poll():
            receive()

    worker.start()
    writer.close()
    try:
        first = outcome_of(before, events, *period, step_and_receive)
        while not found:
            receive()
    finally:
        worker.kill()
        worker.join()
        reader.close()
    return {"before": first} | found


def _work(writer: Connection, fleet: Fleet, events: Sequence[Event], period: tuple[float, float]) -> None:
    """Send None after each event, and then the outcome. This ends at once if the parent has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends this process.
    _spare_the_garbage_collector()
    with suppress(BrokenPipeError):
        writer.send(outcome_of(fleet, events, *period, lambda: writer.send(None)))


def _spare_the_garbage_collector() -> None:
    """Keep the collector from walking the events again and again, since they live until the end."""
    gc.freeze()
    gc.set_threshold(20_000)
