"""The rules for jobs that depend on others, are retried, or belong to a sweep.

They keep a job from starting in one way: by a `Hold` on its pending grant. A held grant has no account, so it is not in
the pending index, is not its queue's demand, is not planned, and does not age. Its ttl and its deadline still apply.
Holds are part of the record, so an undo, a restart and a shadow engine need nothing more to agree on them.

    Submitter.gates         Hold or refuse a new grant, before it is stored.
    Lifecycle.hold          Holds a pending grant. A hold with an `until` is lifted by a timer.
    Lifecycle.lift_hold     Lifts one hold. The grant is scheduled once it has none.
    State.grant_observers   Keep an index in step with the live records.
    Lifecycle.end_observers Hear how a grant has ended. What follows from that is done in `Engine.reconcile`.
"""
