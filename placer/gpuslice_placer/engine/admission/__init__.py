"""Admission control: whether a pending grant may start now, and if not, why not.

A grant that fits may still be blocked by a *limit* (a queue's quota, limit or per-user limit), or by a *reservation*
for a grant that comes before it in *fair order*. Work that does not delay the reservation may start: that is
*backfill*, as in Slurm. A grant is *starving* once it has waited for `reserve_after`. A *mask* is a boolean array with
one element for each row of the `PendingIndex`, and a method that "marks" grants returns one.

A suspended grant that is in line to resume counts as pending here, with a demand for only its own GPU (`own_gpu.py`).

Read `admission.py` first, then `backfill.py` and `reserved_quota.py`.
"""
