"""The export of a history, and its replay on the same and on a changed fleet. An offline engine makes the history."""

import json
import random

import pytest

from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.views import fleet_file
from gpuslice_placer.views.replay_events import EventExport
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.yaml_files import as_yaml
from gpuslice_shared.spec import files
from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.comparison import closeness, outcome_of, parse_events
from gpuslice_sim.replay.fleet_changes import Addition, changed, read_settings, retargeted
from gpuslice_sim.replay.inventory import inventory
from gpuslice_sim.replay.replay import Replay

T0 = 1_800_000_000
HOST = {"name": "n", "gpu": {"model": "X", "memory": "16GiB"}}


class History:
    """What happened on a fleet, exported from `since` on. The times that tests give count from T0."""

    def __init__(self, events, since=0, until=10_000, **fleet):
        self.fleet = Fleet.parse({"hosts": [HOST]} | fleet)
        self.since, self.until = T0 + since, T0 + until
        runs, ended = [], {}
        replay = Replay(self.fleet, runs)
        replay.engine.lifecycle.end_observers.append(lambda grant: ended.update({grant.id: grant}))
        for event in (*events, {"op": "tick", "at": until}):
            assert "error" not in replay.answer(json.dumps(event | {"at": T0 + event["at"]}).encode())
            replay.learn()
        self.export = EventExport(self.fleet, self.since, self.until)
        for run in runs + replay.engine.lifecycle.runs():
            if run.ended_at >= self.since:
                self.export.add_run(run)
        for grant in (*ended.values(), *replay.engine.state.grants.values()):
            if grant.live or grant.ended_at >= self.since:
                self.export.add_grant(grant)
        self.events = list(self.export.events())
        self.requests = {each["name"]: each for event in self.events for each in event.get("requests", ())}
        self.actual = {name: at - T0 for name, at in self.export.actual_starts.items()}

    def replayed(self, *additions, removals=(), **settings):
        fleet = changed(self.fleet, [Addition.from_flag(each) for each in additions], removals, settings)
        events = retargeted(parse_events(map(json.dumps, self.events)), self.fleet, fleet)
        return outcome_of(fleet, events, self.since, self.until)

    def starts(self, *additions):
        outcome = self.replayed(*additions)
        assert not outcome.errors
        return {name: at - T0 for name, at in outcome.starts.items()}


def acquire(at, name, duration=None, **request):
    return {"op": "acquire", "at": at, "requests": [{"name": name, "wait": True, "duration": duration} | request]}


@pytest.mark.parametrize("seed", range(3))
def test_the_unchanged_replay_repeats_a_history_with_queues_and_preemption(seed):
    chance = random.Random(seed)
    events = []
    for number in range(40):
        request = {
            "queue": chance.choice("ab"),
            "user": chance.choice(["ann", "bob"]),
            "gpus": chance.choice([1, 1, 2]),
        }
        if chance.random() < 0.6:
            request |= {"class": "batch", "isolation": "exclusive"}
        events.append(acquire(37 * number, f"j{number}", f"{chance.randrange(20, 300)}s", **request))
    history = History(events, hosts=[HOST | {"gpus": 4}], queues={"a": {"quota": 2}, "b": {"quota": 2}})
    outcome = history.replayed()
    hours = sum(run.gpu_seconds for run in history.export.actual_runs) / 3600
    close = closeness(history.export.actual_starts, {"gpu_hours": hours}, outcome)
    assert outcome.total["preemptions"] > 0
    assert (close["starts_replayed"], close["start_error_mean_seconds"]) == (40, 0)
    assert close["gpu_hours_error"] == pytest.approx(0, abs=1e-6)


def test_a_waiter_that_gave_up_runs_only_where_there_is_room_in_time():
    history = History([acquire(0, "a", "100s"), acquire(10, "b"), {"op": "release", "at": 50, "name": "b"}])
    assert (history.requests["b"]["duration"], history.export.estimated) == ("100.000s", 1)
    assert history.starts() == {"a": 0}
    assert history.replayed().total["not_started"] == 1
    assert history.starts("like=n") == {"a": 0, "b": 10}


def test_chains_and_sweeps_follow_their_changed_predecessors():
    jobs = [acquire(1, f"s{n}", "10s", tags={"sweep": "grid"}, max_running=2) for n in range(3)]
    history = History(
        [
            acquire(0, "first", "100s"),
            *jobs,
            acquire(2, "sum", "5s", after="grid"),
            acquire(3, "late", "1h", after="sum", time_limit="1s"),
            acquire(4, "never", "1s", after="late"),
        ]
    )
    assert history.starts() == history.actual == {"first": 0, "s0": 100, "s1": 110, "s2": 120, "sum": 130, "late": 135}
    assert history.starts("like=n,count=9") == {"first": 0, "s0": 1, "s1": 1, "s2": 11, "sum": 21, "late": 26}


def test_work_that_names_a_host_may_use_its_copies_and_outlives_its_removal():
    events = [acquire(0, "a", "100s", hosts="n"), acquire(1, "b", "10s", roles={"r": {"hosts": "n"}})]
    history = History(events, hosts=[HOST, HOST | {"name": "other"}])
    assert history.starts("like=other") == {"a": 0, "b": 100}
    assert history.starts("like=n") == {"a": 0, "b": 1}
    assert history.replayed(removals=["n"]).total["completions"] == 2


def test_attempts_and_namesakes_get_names_of_their_own():
    fails = {"op": "release", "at": 30, "name": "a", "exit_code": 1}
    history = History([acquire(0, "a", "50s", retries=1), fails, acquire(100, "a", "5s"), acquire(200, None, "5s")])
    assert history.actual == {"a": 0, "a~2": 32, "a~3": 100, "job-gs-0-3": 200}
    assert history.starts() == history.actual | {"a~2": 30}


def test_saved_work_is_counted_once():
    victim = acquire(0, "a", "100s", preemptible=True, requeue=True, priority=1)
    history = History([victim, {"op": "checkpointed", "at": 60, "name": "a"}, acquire(70, "b", "10s")])
    assert (history.requests["a"]["duration"], history.requests["a"]["checkpoint_every"]) == ("100.000s", "20.000s")
    assert history.replayed().total["lost_gpu_hours"] == pytest.approx(10 / 3600)
    assert history.replayed("like=n").total["lost_gpu_hours"] == 0


def test_work_from_before_the_period_still_holds_its_room():
    history = History([acquire(0, "old", "10s"), acquire(20, "a", "100s"), acquire(30, "b", "10s")], since=50)
    assert history.starts() == {"a": 20, "b": 120}
    assert history.replayed().total["wait_p50_seconds"] == 70
    assert [run.started_at - run.queued_at for run in history.export.actual_runs] == [0, 70]


def test_a_replica_ends_when_it_really_did():
    spec = {"name": "chat", "command": ["serve"], "scaling": {"min": 1, "max": 1}}
    events = [{"op": "service_apply", "at": 0, "spec": spec}, {"op": "service_delete", "at": 500, "service": "chat"}]
    history = History([*events, acquire(600, "a", "1s")])
    assert [event["op"] for event in history.events] == ["acquire", "release", "acquire", "tick"]
    assert history.starts() == history.actual


def test_other_queues_come_from_any_config_and_lost_queues_go_to_the_default(tmp_path):
    history = History([acquire(0, "a", "100s", queue="lab")], queues={"lab": {"quota": 1}})
    (path := tmp_path / "placer.yaml").write_text(
        "listen: ':7411'\nqueues:\n  default: {quota: 1, default_time_limit: 1m}\n"
    )
    outcome = history.replayed(**read_settings(path))
    assert (outcome.unknown_queues, outcome.queues["default"]["expirations"]) == (["lab"], 1)


def test_work_moves_to_the_queue_that_newly_names_its_user(tmp_path):
    were_in = {"ann": "default", "bob": "default", "cat": "gone", "dan": "default"}
    events = [acquire(200 * n, user, "100s", user=user, queue=queue) for n, (user, queue) in enumerate(were_in.items())]
    kept = {"default": {"quota": 1}, "own": {"quota": 1, "users": ["dan"]}}
    history = History(events, queues=kept | {"gone": {"quota": 1}})
    (path := tmp_path / "q.yaml").write_text(json.dumps({"queues": kept | {"lab": {"quota": 1, "users": "ann, cat"}}}))
    outcome = history.replayed(**read_settings(path))
    assert {queue: row["starts"] for queue, row in outcome.queues.items()} == {"default": 2, "lab": 2}


@pytest.mark.parametrize(
    ("text", "message"), [("lab: {quota: 1}", "has no `queues`"), ("queues:\n  lab: {qouta: 1}", ":2: .*mean quota")]
)
def test_a_bad_queues_file_is_explained(tmp_path, text, message):
    (path := tmp_path / "queues.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_settings(path)


@pytest.mark.parametrize(
    ("additions", "removals", "message"),
    [
        (["n"], [], "is not like=HOST,count=N"),
        (["like=n,count=0"], [], "--add: count"),
        (["like=m"], [], "--add: no host is named 'm'"),
        ([], ["m"], "--remove: no host is named 'm'"),
        ([], ["n"], "no host would be left"),
    ],
)
def test_a_bad_change_is_explained(additions, removals, message):
    with pytest.raises(BadInput, match=message):
        History([]).replayed(*additions, removals=removals)


def test_an_exported_fleet_file_gives_the_same_hosts_settings_and_bookings(tmp_path):
    hosts = [
        {"name": "dgx", "gpu": "H100-80GB", "topology": "nvswitch-18", "labels": {"rack": "007"}},
        {"name": "mixed", "cards": ["A30", "RTX-4090"], "cpus": 7.5},
        {"name": "spark", "gpu": "DGX-Spark"},
        {"name": "cpu", "gpus": 0},
    ]
    booking = {"name": "c", "queue": "lab", "gpus": 2, "from": "2027-03-02T14:00", "for": "2h", "every": "week"}
    settings = {"queues": {"lab": {"quota": 4, "max_grace": 0, "models": {"h100": 2}}}, "planning": True}
    settings["prices"] = {"h100": 2.0, "rtx 4090": 0.3}
    fleet = Fleet.parse({"hosts": hosts, "bookings": [booking | {"time_zone": "Europe/Paris"}]} | settings)
    engine = Replay(fleet).engine
    entries = [fleet_file.host_entry(name, host.inventory) for name, host in engine.state.hosts.items()]
    (path := tmp_path / "f.yaml").write_text(as_yaml({"hosts": entries} | fleet_file.settings_of(engine), compact=True))
    again = files.load(Fleet, path)

    assert [inventory(*each) for each in again.by_name().items()] == [
        inventory(*each) for each in fleet.by_name().items()
    ]
    keys = SchedulerConfig.model_fields.keys() - {"bookings"}
    assert again.model_dump(include=keys) == fleet.model_dump(include=keys)
    before, after = (each.state.bookings["c"].occurrences(T0, T0 + 10**7) for each in (engine, Replay(again).engine))
    assert list(before) == list(after)
