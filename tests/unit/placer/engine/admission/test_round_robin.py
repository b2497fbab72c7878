"""The round robin among a queue's users, as it passes from one engine to another."""

from gpuslice_placer.engine.admission.round_robin import UserRoundRobin


def test_a_turn_after_a_restore_comes_after_the_restored_turns_of_the_same_instant():
    live, shadow = UserRoundRobin(), UserRoundRobin()
    for user in ("ann", "bob", "cy"):
        live.take("q", user, 60.0)
    shadow.restore(live.copy())
    assert shadow.take("q", "ann", 60.0) == live.take("q", "ann", 60.0) > shadow.last("q", "cy")
