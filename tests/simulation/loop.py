"""Virtual time, and daemons that can die between any two steps."""

import asyncio
import contextvars
from itertools import count

from testkit.virtual_time import VirtualTimeLoop

CURRENT = contextvars.ContextVar("daemon")


class NumberedTask(asyncio.Task):
    """A task that hashes by its number. A set of plain tasks is ordered by their addresses, which no seed repeats."""

    def __init__(self, loop, coroutine, **options):
        self._number = next(loop.task_numbers)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._number


class VirtualLoop(VirtualTimeLoop):
    """An event loop that jumps to its next timer instead of sleeping, and runs threads' work as tasks."""

    def __init__(self):
        super().__init__(start=1000.0)
        self.task_numbers = count()
        self.set_task_factory(NumberedTask)

    def run_in_executor(self, executor, function, *args):
        async def slowly():
            await CURRENT.get().pause()
            result = function(*args)
            await CURRENT.get().pause()
            return result

        return CURRENT.get().spawn(slowly())


class Daemon:
    """One run of a daemon's process. Once it is dead, nothing that its tasks do on their way out has any effect."""

    def __init__(self, world, random):
        self._world, self.random = world, random
        self.dead, self._tasks = asyncio.Event(), set()
        self.steps_left = None

    def spawn(self, coroutine, checked=False):
        context = contextvars.copy_context()
        context.run(CURRENT.set, self)
        task = asyncio.create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if checked:
            task.add_done_callback(self._world.check_task)
        if self.dead.is_set():
            task.cancel()
        return task

    def step(self, name):
        """Mark a point at which the daemon may crash. It is called before and after each effect."""
        if self.steps_left is not None:
            self.steps_left -= 1
        # Steps on the hardware are few, and a count seldom runs out at one.
        unlucky = name.split()[-1] not in ("publish", "commit", "journal") and self.random.random() < 0.03
        if (unlucky or self.steps_left == 0) and self._world.stormy and not self.dead.is_set():
            self._world.seen[f"crash {name}"] += 1
            self.kill()
        if self.dead.is_set():
            raise asyncio.CancelledError

    async def pause(self):
        await asyncio.sleep(self.random.choice((0.001, 0.001, 0.01, 0.2)))

    def kill(self):
        self.dead.set()
        for task in list(self._tasks):
            task.cancel()
