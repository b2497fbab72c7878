"""The placer's decisions: which request starts where and when, and which work makes room for it.

The engine is pure. Events and a time go in, and changes to records come out; it has no clock, socket, disk or asyncio.
The live placer and `gpuslice replay` therefore drive the same code, and get the same answers.

The folders, from the top layer down. Each imports only those that are listed below it.

    handlers/      One function for each event from outside, such as an agent's report or an admin's command.
    shadow/        Runs long searches on a copy of the engine, and checks their results against the live one.
    engine.py      Builds the parts, moves their time on, and runs them until nothing more can start.
    reservations/  Capacity that is set aside for a later time, for planned jobs and for services' load curves.
    serving/       Keeps each service at its replica count.
    jobs/          The rules for jobs that depend on others, are retried, or belong to a sweep.
    dayplan/       The solver that plans a day's jobs. It, jobs/ and serving/ do not import each other.
    scheduler/     The scheduling loop, and the way in for new requests.
    preemption/    Frees capacity for a pending grant, by moving or evicting running ones.
    admission/     Decides whether a pending grant may start now.
    queues/        Quota accounting and fair share.
    lifecycle/     The states of grants and slots, and the timers that change them.
    explain/       Says why a request does not fit. It and lifecycle/ do not import each other.
    placement/     Chooses hosts and devices for a demand. It knows nothing of queues.
    cluster/       The fleet as it is, and the filters that say what fits on it.
    model/         Immutable values: stored records, demands and the config.

Read engine.py first. Then read model/records.py for the data, lifecycle/lifecycle.py for the states that a grant goes
through, and scheduler/submission.py to follow a new request.
"""
