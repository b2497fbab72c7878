"""Preemption: freeing capacity for a pending grant by stopping, suspending or moving running ones.

The *incoming* grant is the pending one that needs room. A *candidate* is a running grant that is preemptible or
suspendable, and a *victim* is a candidate that is chosen. Victims are chosen in five steps:

1. `preemptor.py` tries these actions, and takes the cheapest plan of any:

   - *Consolidate*: move candidates that requeue, of any queue and priority, to other capacity.
   - *Reclaim*: evict candidates of other queues that are above their fair share, or over their quota.
   - *Preempt*: evict candidates of the incoming grant's own queue that have a lower priority.
   - Reclaim and preempt together, and either of them with moves.

   `eligibility.py` marks the candidates that each action may take. It leaves out those that are within their queue's
   `min_runtime`, those that have just preempted others, and those that a suspended grant spares (`wide_work.py`).
   Nothing is tried for a grant that needs more whole GPUs than stopping every candidate would free on one host
   (`clearable.py`).
2. `victim_search.py` looks for the cheapest set of eligible candidates that makes enough room. `plan_search.py` runs
   it with the suspendable ones suspended, and if need be again with them stopped (`suspending.py`).
3. `costs.py` defines cheapest: the least work lost (GPUs times the time since the start or the last checkpoint, or
   times the time to copy out and in), then the fewest grants, the smallest, the lowest priority and the latest request.
4. `policies.py` judges each set that the search proposes. The incoming grant must fit afterwards, within its limits and
   beside the reservations. A reclaim must respect both sides' fair shares, and every moved grant must find a new place
   (`consolidation.py`).
5. `worth.py` puts the stop off until the incoming grant has waited long enough, unless a quota or a priority demands
   it. `turnover.py` puts a suspension off briefly where other work is likely to end sooner. `deferrals.py` remembers
   what was put off.

A search is costly, so `prospects.py` first rules out the pending grants that none can help. For a suspended grant, the
work on its own GPU decides that (`resume_prospects.py`).

A replica that requests wait for is no candidate; see `serving/awaited.py`.
Nor are idle grants. The search takes them all as gone, and those in the way are then added to the plan.

Nothing here changes a record. The result is a `PreemptionPlan`, which the scheduler applies. Read `preemptor.py` first.
"""
