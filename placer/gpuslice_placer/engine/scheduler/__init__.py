"""The scheduling loop, and the way in which new requests enter it.

A *cycle* is one pass over the pending grants in fair order. Each is started on free capacity, or has running work
preempted for it, or goes on waiting. A *candidate* is a pending grant that is still worth trying in this cycle. A grant
that has preempted others is *nominated*: its place is held for it until the victims have exited (`nominated.py`).

Read `cycle.py` first. `candidates.py` chooses the next grant to try, and `scheduler.py` decides when a cycle is due.
New requests come in through `submission.py`, and `batch_start.py` places those that arrive together.
A suspended grant that is in line goes through a cycle like a pending one; `idle_resumes.py` brings back those that were
idle.
"""
