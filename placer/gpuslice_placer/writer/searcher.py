"""Runs the engine's searches so that none holds the event loop for long."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeVar

from greenlet import getcurrent, greenlet

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.records import Grant
from gpuslice_placer.engine.model.steps import OutOfSteps
from gpuslice_placer.engine.shadow import batch, cycle
from gpuslice_placer.engine.shadow.snapshot import Shadow, Snapshot
from gpuslice_placer.writer.pacer import Pacer
from gpuslice_shared.base.errors import Error, Unavailable
from gpuslice_shared.spec.fields import Policy

T = TypeVar("T")
# The steps that a call's own searches, and a scheduling cycle, may take on the live engine.
STEPS_FOR_CALL = 600
STEPS_FOR_CYCLE = 400
_STEPS_PER_PAUSE = 8  # A shadow engine offers to give way after so many steps.
_ADOPTION_SLICE_S = 0.003  # One event adopts proposals for about this long.


class Events(Protocol):
    """What the searcher needs of the `Writer`, which documents each of these."""

    engine: Engine
    pacer: Pacer

    def apply(self, event: Callable[[Engine], T]) -> T: ...

    async def apply_durably(self, event: Callable[[Engine], T]) -> T: ...

    async def wait_durable(self) -> None: ...

    async def wait_stored_or_undone(self) -> None: ...


class _Lane:
    """One shadow engine, on which one search runs at a time.

    The search runs in a greenlet, which is a call stack of its own on the event loop's thread. So it can be suspended
    deep in a recursion, and the engine's code needs neither `async` nor locks.
    """

    def __init__(self, writer: Events, policy: Policy) -> None:
        self._writer = writer
        self._policy = policy
        self._shadow: Shadow | None = None
        self._steps_until_pause = 0
        self.lock = asyncio.Lock()  # It is held from taking a snapshot until the result has been used.

    async def search(self, snapshot: Snapshot, search: Callable[[Engine], T]) -> T:
        """Load the snapshot, and return what `search` finds there."""
        # The shadow is put back only when it is known to be whole, and so not after a cancellation.
        shadow = self._shadow or Shadow(self._writer.engine, self._policy, self._on_step)
        self._shadow = None
        results: list[T] = []
        stack = greenlet(lambda: results.append(search(shadow.load(snapshot))))

        def pauses() -> Iterator[None]:
            while not stack.dead:
                yield stack.switch()

        try:
            async for _ in self._writer.pacer.paced(pauses()):
                pass
        except Error:
            self._shadow = shadow  # The engine checks its input before it changes anything.
            raise
        finally:
            if not stack.dead:
                self._steps_until_pause = -1  # Unwinding the stack must not pause.
                stack.throw()
                self._steps_until_pause = 0
        self._shadow = shadow
        return results[0]

    def _on_step(self) -> None:
        if self._steps_until_pause > 0:
            self._steps_until_pause -= 1
        elif self._steps_until_pause == 0:
            self._steps_until_pause = _STEPS_PER_PAUSE
            getcurrent().parent.switch()


class Searcher:
    """Gives each search a few steps on the live engine, and runs one that needs more on a shadow engine.

    Questions, new requests and cycles each have a shadow engine of their own. So a viewer's dry run delays no request,
    and no call delays a cycle by more than its turns at the pacer.
    """

    def __init__(self, writer: Events, policy: Policy) -> None:
        self._writer = writer
        self.policy = policy
        self._questions = _Lane(writer, policy)
        self._requests = _Lane(writer, policy)
        self._cycles = _Lane(writer, policy)
        self.cycle_overran = asyncio.Event()

    def attempt(self, event: Callable[[Engine], T]) -> T:
        """Apply an event that searches, or raise `OutOfSteps`. The event must then have changed no record."""
        return self._writer.apply(partial(_within_limit, event))

    async def ask(self, question: Callable[[Engine], T]) -> T:
        """Return the answer to a question that changes nothing, once all that it saw is durable."""
        try:
            return await self._writer.apply_durably(partial(_within_limit, question))
        except OutOfSteps:
            async with self._questions.lock:
                answer = await self._questions.search(await self._writer.apply_durably(Snapshot), question)
        await self._writer.wait_stored_or_undone()
        return answer

    async def simulate(self, snapshot: Snapshot, search: Callable[[Engine], T]) -> T:
        """Run a search that moves the clock on. It gets a new shadow engine, since none can go back in time."""
        return await _Lane(self._writer, self.policy).search(snapshot, search)

    async def submit(
        self, submissions: Sequence[Submission], check: Callable[[Engine], None], stored: Callable[[Grant], None]
    ) -> list[Grant]:
        """Place requests on a shadow engine, and return a grant for each once all are durable.

        `check` is called with the shadow engine first, and may raise. `stored` is called with each new grant, within
        the event that stores it. A grant may have changed again by the time that this returns.

        A caller who hangs up during the search gets no grant. Its withdrawal would find nothing yet, so a grant that
        was made afterwards would hold GPUs for nobody. Once storing has begun, the whole batch is stored.
        """
        storing = asyncio.Event()
        task = asyncio.create_task(self._submit(submissions, check, stored, storing))
        try:
            return await asyncio.shield(task)
        finally:
            if not storing.is_set():
                task.cancel()

    async def wait_for_submissions(self) -> None:
        """Wait until the requests that are being placed on a shadow engine now have been stored or dropped."""
        async with self._requests.lock:
            pass

    async def _submit(
        self,
        submissions: Sequence[Submission],
        check: Callable[[Engine], None],
        stored: Callable[[Grant], None],
        storing: asyncio.Event,
    ) -> list[Grant]:
        def search(shadow: Engine) -> batch.BatchProposal:
            check(shadow)
            return batch.search(shadow, submissions)

        async with self._requests.lock:
            snapshot = self._writer.apply(lambda engine: batch.begin(engine, len(submissions)))
            await self._writer.wait_durable()
            proposal = await self._requests.search(snapshot, search)
            latest: dict[str, Grant] = {}

            def store_all() -> Iterator[None]:
                for grant in batch.adopt(self._writer.engine, proposal):
                    if grant:
                        latest[grant.id] = grant
                        stored(grant)
                    yield

            storing.set()
            await self._adopt(store_all())
        return [latest.get(grant.id, grant) for grant in proposal.grants]

    async def run_cycles(self) -> None:
        """Limit the live engine's cycles, and run those that overrun, until the task is cancelled."""
        writer, scheduler = self._writer, self._writer.engine.scheduler
        scheduler.steps_for_cycle = STEPS_FOR_CYCLE
        while await self.cycle_overran.wait():
            self.cycle_overran.clear()
            if not scheduler.overrun:
                continue
            snapshot = writer.apply(cycle.begin)
            proposal = await self._cycles.search(snapshot, cycle.search)
            try:
                await self._adopt(cycle.adopt(writer.engine, snapshot, proposal))
            except Unavailable:
                # A failed commit has undone some of it, so the cycle must run again. The writer has logged the cause.
                scheduler.end_overrun(None)
            await writer.pacer.give_way()

    async def _adopt(self, changes: Iterator[None]) -> None:
        """Make the changes in short events, each durable before the next, so that no commit is large either."""

        def some(_: Engine) -> bool:
            ends = time.monotonic() + _ADOPTION_SLICE_S
            return any(time.monotonic() >= ends for _ in changes)

        while self._writer.apply(some):
            await self._writer.wait_durable()
            await self._writer.pacer.give_way()
        await self._writer.wait_durable()


def _within_limit(event: Callable[[Engine], T], engine: Engine) -> T:
    with engine.state.steps.limit(STEPS_FOR_CALL):
        return event(engine)
