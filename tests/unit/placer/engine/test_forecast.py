"""The start forecast says what then happens if jobs run to their limits, and changes no decision."""

import random

import pytest

from gpuslice_placer.engine.shadow import forecast
from gpuslice_placer.views.forecast import with_forecast
from tests.support.offline import SOFT, Bench, node
from tests.support.seeds import seed_count

HOUR = 3600
JOB = {"gpus": 1, "wait": True, "time_limit": "1h"}


def told(bench):
    """Return each waiter's place and expected start, by name."""
    found = bench.fleet.forecast()
    return {grant.name: (found.places[grant.id], found.starts.get(grant.id)) for grant in bench.pending()}


def test_every_waiter_has_a_place_and_a_start():
    bench = Bench(node(2))
    bench.many("j", 7, **JOB)
    assert told(bench) == {f"j{n}": (n - 1, n // 2 * HOUR) for n in range(2, 7)}


def test_the_line_follows_priority_and_the_users_turns_and_ends_with_those_that_may_not_start_yet():
    bench = Bench(node(1))
    bench.acquire("later", **JOB, earliest="9h")
    bench.many("ann", 3, **JOB)
    bench.many("bob", 2, **JOB, user="bob")
    bench.acquire("urgent", **JOB, user="cy", priority=90)
    order = ["urgent", "bob0", "ann1", "bob1", "ann2"]
    assert told(bench) == {name: (n, n * HOUR) for n, name in enumerate(order, 1)} | {"later": (6, 9 * HOUR)}


@pytest.mark.parametrize("submitted_at", [0, 60])
@pytest.mark.parametrize(
    ("sweeps", "order"),
    [("a", ["single", "a1", "a2"]), ("ab", ["b0", "single", "a1", "b1", "a2", "b2"])],
)
def test_the_line_follows_the_sweeps_turns(sweeps, order, submitted_at):
    bench = Bench(node(1))
    for name in sweeps:
        bench.many(name, 3, **JOB, tags={"sweep": name})
    bench.at(submitted_at)
    bench.acquire("single", **JOB)
    assert told(bench) == {name: (n, n * HOUR) for n, name in enumerate(order, 1)}


def test_behind_work_without_a_time_limit_there_is_only_a_place():
    bench = Bench(node(1))
    bench.acquire("first", **JOB)
    bench.acquire("endless", gpus=1, wait=True)
    bench.acquire("last", **JOB)
    assert told(bench) == {"endless": (1, HOUR), "last": (2, None)}


def test_grace_counts_and_ttls_do_not():
    bench = Bench(node(1))
    bench.many("j", 3, **JOB, grace="2m", ttl="10s")
    assert told(bench) == {"j1": (1, HOUR + 120), "j2": (2, 2 * HOUR + 240)}


def test_a_waiter_that_will_miss_its_deadline_has_no_start_and_delays_nobody():
    bench = Bench(node(1))
    bench.many("j", 2, **JOB)
    bench.acquire("hurried", **JOB, deadline="150m")
    bench.acquire("last", **JOB)
    assert told(bench) == {"j1": (1, HOUR), "hurried": (2, None), "last": (3, 2 * HOUR)}


def test_work_on_a_host_that_is_down_is_not_expected_to_end():
    bench = Bench(node(1))
    bench.many("j", 2, **JOB)
    bench.state.hosts["n"].up = False
    assert told(bench) == {"j1": (1, None)}


def test_waiters_beyond_the_step_limit_keep_their_places(monkeypatch):
    monkeypatch.setattr(forecast, "_MAX_STEPS", 400)
    bench = Bench(node(1))
    bench.many("j", 60, **JOB)
    found = told(bench)
    assert (found["j1"], found["j59"]) == ((1, HOUR), (59, None))


def test_a_chain_and_a_capped_sweep_are_followed_as_if_each_job_succeeded():
    bench = Bench(node(8))
    bench.acquire("prepare", **JOB)
    bench.many("grid", 3, **JOB, tags={"sweep": "grid"}, max_running=2, after="prepare")
    bench.acquire("report", **JOB, after="grid")
    starts = {"grid0": HOUR, "grid1": HOUR, "grid2": 2 * HOUR, "report": 3 * HOUR}
    assert told(bench) == {name: (None, start) for name, start in starts.items()}


def test_a_grant_joins_the_line_only_once_its_dependencies_have_ended():
    bench = Bench(node(1))
    prepare = bench.acquire("prepare", **JOB)
    bench.acquire("train", **JOB, after="prepare")
    bench.many("other", 2, **JOB)
    assert {name: place for name, (place, _) in told(bench).items()} == {"train": None, "other0": 1, "other1": 2}
    view = with_forecast(bench.view("train"), bench.fleet.forecast())
    assert view["place_in_line"] is None and view["expected_start"] is not None
    bench.engine.lifecycle.release(bench[prepare.name], exit_code=0)
    bench.acquire("urgent", **JOB, priority=90)
    bench.reconcile()
    assert all(place for place, _ in told(bench).values())


def test_a_retry_starts_after_its_pause_and_goes_before_its_dependants():
    bench = Bench(node(2))
    flaky = bench.acquire("flaky", **JOB, retries=1, ttl="1m")
    bench.acquire("next", **JOB, after="flaky")
    bench.engine.lifecycle.release(flaky, exit_code=1)
    bench.reconcile()
    pause_ends = bench["flaky"].holds[0].until
    assert told(bench) == {"flaky": (1, pause_ends), "next": (None, pause_ends + HOUR)}


def test_a_reason_does_not_contradict_the_forecast():
    bench = Bench(node(1))
    bench.many("j", 2, **JOB)
    view = bench.view("j1")
    assert "expected to start in 1h." in view["reason"]["message"]
    later = with_forecast(view, forecast.Forecast({view["id"]: 1}, {view["id"]: 2 * HOUR}))
    assert later["expected_start"] == 2 * HOUR and "expected" not in later["reason"]["message"]


def random_backlog(seed, after_each=lambda bench: None):
    rng = random.Random(seed)
    queues = {"a": {"quota": 2}, "b": {"quota": 3, "limit": 5}, "c": {"quota": 1, "per_user_limit": 3}}
    bench = Bench(node(4), node(2, "m"), queues=queues)
    for number in range(20):
        bench.until(bench.engine.now + rng.randint(1, 200))
        shape = rng.choice(({"gpus": 1}, {"gpus": 2}, {"gpus": 1, "members": 3}, {"memory": "4GiB"}))
        terms = {"time_limit": f"{rng.randint(600, 9000)}s", "priority": rng.choice((10, 50)), "wait": True}
        terms |= rng.choice(({}, {}, SOFT, {"earliest": "2h"}, {"retries": 2, "retry_on": "timed_out"}))
        if rng.random() < 0.3:
            terms |= {"tags": {"sweep": "grid"}, "max_running": 1}
        elif bench.state.grants and rng.random() < 0.3:
            terms["after_any"] = rng.choice(list(bench.state.grants))
        bench.acquire(f"j{number}", queue=rng.choice("abc"), user=rng.choice(("ann", "bob")), **shape, **terms)
        after_each(bench)
    return bench


def first_starts(bench):
    """Let all jobs run to their limits, and return when each waiter first started."""
    waiters, starts = [grant.name for grant in bench.pending()], {}
    for now in bench.fleet.due_times(10**7):
        bench.at(now)
        starts = dict.fromkeys(bench.active(), now) | starts
    return {name: starts.get(name) for name in waiters}


@pytest.mark.parametrize("seed", range(seed_count(8)))
def test_the_forecast_is_what_then_happens(seed):
    bench = random_backlog(seed)
    found = told(bench)
    places = sorted(place for place, _ in found.values() if place)
    assert places == list(range(1, len(places) + 1))
    assert len(found) > 3
    assert {name: start for name, (_, start) in found.items()} == pytest.approx(first_starts(bench))


def test_forecasts_change_no_decision():
    watched, unwatched = random_backlog(0, told), random_backlog(0)
    assert watched.state.grants == unwatched.state.grants
    assert first_starts(watched) == first_starts(unwatched)
