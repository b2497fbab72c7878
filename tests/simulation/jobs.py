"""The part of a scenario in which a user submits chains, capped sweeps and jobs with retries.

The invariants go by what the user asked for, and by the stored states and results. They trust none of the placer's own
notes, such as holds and counts. A restored backup has forgotten what ran, so there only the end of all jobs is checked.
"""

import asyncio
from collections import Counter
from contextlib import suppress

from gpuslice_placer.api.inputs import RawRequest
from gpuslice_shared.base.errors import Blocked, NotFound

SWEEP_SIZE = 3


def pipeline(prefix, random):
    """Return the requests of a job, a sweep that may come after it, and two jobs that come after both."""
    first, sweep = f"{prefix}-first", f"{prefix}-sweep"
    in_sweep = {"tags": {"sweep": sweep}, "max_running": random.randint(1, 2)}
    in_sweep |= random.choice(({}, {"after": [first]}, {"after_any": [first]}))
    requests = [
        {"name": first},
        *({"name": f"{sweep}-{number}"} | in_sweep for number in range(SWEEP_SIZE)),
        {"name": f"{prefix}-report", "after": [first, sweep]},
        {"name": f"{prefix}-clean", "after_any": [f"{prefix}-report", sweep]},
    ]
    terms = {"memory": "1GiB", "wait": True, "time_limit": "1h"}
    return [request | terms | {"retries": random.choice((0, 1, 2))} for request in requests]


class Pipelines:
    """Submits pipelines during the storm, plays their jobs' holders, and checks every commit."""

    def __init__(self, world, caller):
        self._world, self._caller = world, caller
        self._requests = {}  # By name.
        self._starts = Counter()  # By grant id.
        self._cancelled = set()  # The ids of the grants whose cancellation the placer has acknowledged.

    async def run(self):
        """Return once every job has ended."""
        random, number = self._world.random_for("pipelines"), 0
        while self._world.stormy:
            await asyncio.sleep(random.uniform(0, 5))
            number += 1
            grants = await self._submit(pipeline(f"p{number}", random))
            async with asyncio.TaskGroup() as tasks:
                for grant in grants:
                    tasks.create_task(self._hold(grant))

    async def _submit(self, requests):
        self._requests |= {request["name"]: request for request in requests}
        raw = [RawRequest(request.copy, 0) for request in requests]
        while True:
            with suppress(Blocked):  # The answer to an earlier try was lost, and one of its grants is draining.
                return await self._call(lambda service: service.acquire_batch(self._caller, raw, count=len(raw)))
            await asyncio.sleep(1)

    async def _call(self, call):
        return await self._world.placer.call_api(call)

    async def _hold(self, grant):
        """Let each attempt succeed or fail until the grant has ended, unless its user cancels it first."""
        caller, key, random = self._caller, grant.id, self._world.random_for(f"job {grant.name}")
        with suppress(NotFound):  # A restored backup may not know the grant.
            while grant.live:
                await asyncio.sleep(random.uniform(0, 2))
                # A restored backup may bring back a job whose holder has finished, and the others would wait for it.
                gives_up = self._world.restores and not self._world.stormy and grant.state == "pending"
                if random.random() < 0.02 or gives_up:
                    await self._call(lambda service: service.release(caller, key, result="cancelled", timeout=0))
                    self._cancelled.add(key)
                    self._world.seen["cancelled with retries left"] += self._starts[key] <= grant.request.retries
                elif grant.state == "active":
                    end = {"exit_code": random.choice((0, 0, 7)), "attempt_number": grant.attempts, "timeout": 1}
                    await self._call(lambda service, end=end: service.release(caller, key, **end))
                grant = await self._call(lambda service: service.wait(caller, key, timeout=2))

    def check(self, changes):
        """Check a commit, which the store has already applied."""
        if self._world.restores:
            return
        for before, grant in changes.grants.values():
            if request := self._requests.get(grant.name):
                self._check_dependencies(request, before, grant)
                self._check_cap(request)
                self._check_attempts(request, before, grant)

    def _jobs(self, name):
        """Return the stored grant of that name, or the stored jobs of the sweep. A repeated call may have made more."""
        latest = {grant.name: grant for grant in self._world.placer.store.grants.values()}
        return [grant for grant in latest.values() if name in (grant.name, grant.request.tags.get("sweep"))]

    def _check_dependencies(self, request, before, grant):
        after = [job for name in request.get("after", ()) for job in self._jobs(name)]
        after_any = [job for name in request.get("after_any", ()) for job in self._jobs(name)]
        if grant.slots and not (before and before.slots):
            assert all(job.result == "succeeded" for job in after), "a job started before its dependency succeeded"
            assert not any(job.live for job in after_any), "a job started before its dependency ended"
            self._world.seen["start after a dependency"] += bool(after)
        if grant.state == "refused" and grant.reason.code == "after":
            assert any(job.result not in (None, "succeeded") for job in after), "a job was refused without a cause"
            self._world.seen["refusal after a failure"] += 1

    def _check_cap(self, request):
        if cap := request.get("max_running"):
            jobs = self._jobs(request["tags"]["sweep"])
            running = sum(any(slot.holds_resources for slot in job.slots) for job in jobs)
            assert running <= cap, "a sweep passed its cap"
            self._world.seen["sweep at its cap"] += running == cap and any(job.state == "pending" for job in jobs)

    def _check_attempts(self, request, before, grant):
        assert grant.id not in self._cancelled or grant.ending or not grant.live, "a cancelled job was retried"
        if grant.started_at is not None and (before is None or before.started_at is None):
            self._starts[grant.id] += 1
            self._world.seen["retry"] += self._starts[grant.id] > 1
        attempts = request["retries"] + 1
        assert self._starts[grant.id] <= attempts, "a job had too many attempts"
        if grant.result == "failed" and grant.exit_code:
            assert self._starts[grant.id] == attempts, "a job failed with retries left"
