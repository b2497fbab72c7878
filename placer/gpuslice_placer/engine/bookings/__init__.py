"""Which GPUs each booking holds. Those GPUs are the booking's *room*.

A room is stored in its booking's record, so it is the same after a restart. This folder only chooses rooms and moves
them. How a room bears on other work is the scheduler's business. Read `reconciler.py` first.
"""
