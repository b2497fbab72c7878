"""What the recorder makes of agents' reports and of waiting grants, as callers see it."""

from gpuslice_placer.engine.cluster.state import Changes
from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.views import history
from gpuslice_placer.writer.pacer import at_once
from gpuslice_placer.writer.recorder import GRANT_BUCKETS, Recorder
from gpuslice_shared.protocol.messages import DeviceUse, Process, SlotStatus, Use
from tests.support.offline import Bench, node


class Recorded(Bench):
    def __init__(self, *specs, **settings):
        super().__init__(*specs, **settings)
        self.recorder = Recorder(self.engine)

    def uses(self, name, mib, utilization=50, peak=0, member=0, measured=True):
        """Have a member's host report that the member, which is alone there, uses so much of its one GPU."""
        slot = self[name].slots[member]
        process = Process(pid=1, user="ann", kind="compute", memory_mib=mib, slot=slot.id)
        use = Use(seconds=1, idle_seconds=0, devices=[DeviceUse(peak_mib=peak, mean_mib=0, utilization=utilization)])
        status = SlotStatus(id=slot.id, state="ready", uuids=slot.uuids, attended=True, use=use if measured else None)
        gpu = {"used_mib": mib, "utilization": utilization, "processes": [process] if mib != 0 else []}
        self.report(slot.host, {slot.devices[0].index: gpu}, slots=(status,))

    def sample(self, at):
        at_once(self.recorder.sample(at))

    def announce(self, before, after):
        self.recorder.on_changes(Changes(grants={after.id: (before, after)}))()

    def points(self, name):
        return history.grant_history("", self.recorder.grants[self[name].id].series)["points"]

    def fleet_history(self, now, span="day", queue=""):
        return at_once(history.fleet_history(self.recorder, span, queue, now))


def test_a_grant_has_gaps_and_not_zeros_where_its_host_or_the_placer_was_silent():
    bench = Recorded(node(1))
    bench.acquire("job", memory="4GiB")
    bench.uses("job", 1000)
    bench.sample(0)
    hosts.mark_overdue(bench.engine, cut_off=True)
    bench.sample(10)
    bench.uses("job", 0, utilization=0)
    bench.sample(30)
    idle = {"used_mib": 0, "peak_used_mib": 0, "utilization": 0, "peak_utilization": 0}
    busy = {"used_mib": 1000, "peak_used_mib": 1000, "utilization": 50, "peak_utilization": 50}
    assert bench.points("job") == [
        {"at": 0, "granted_mib": 4096, **busy},
        {"at": 10, "granted_mib": 4096},
        {"at": 20},
        {"at": 30, "granted_mib": 4096, **idle},
    ]


def test_what_the_driver_does_not_tell_is_unknown():
    bench = Recorded(node(1))
    bench.acquire("job", memory="4GiB")
    for at, (mib, measured) in enumerate([(1000, True), (None, True), (0, False)]):
        bench.uses("job", mib, utilization=None, measured=measured)
        bench.sample(10 * at)
    assert [point.get("used_mib") for point in bench.points("job")] == [1000, None, None]
    assert not any("utilization" in point for point in bench.points("job"))


def test_a_gang_adds_up_its_members_and_is_unknown_if_one_is_silent():
    bench = Recorded(node(1, "a"), node(1, "b"))
    bench.acquire("gang", members=2, gpus=1)
    bench.uses("gang", 1000, 20, member=0)
    bench.uses("gang", 3000, 80, member=1)
    bench.sample(0)
    hosts.mark_down(bench.engine, bench.state.hosts["b"])
    bench.sample(300)
    first, *_, last = bench.points("gang")
    assert (first["used_mib"], first["utilization"]) == (4000, 50)
    assert last.keys() == {"at", "granted_mib"}
    both, one = bench.fleet_history(300)["use"][-2:]
    assert (both["gpus"], both["granted_gpus"], both["used_mib"], both["hosts_down"]) == (2, 2, 4000, 0)
    assert (one["gpus"], one["granted_gpus"], one["hosts_down"]) == (1, 1, 1)


def test_a_peak_between_two_samples_survives_a_year_of_downsampling():
    bench = Recorded(node(1))
    bench.acquire("job", memory="4GiB")
    bench.uses("job", 1000, peak=3900)
    for at in range(0, 365 * 86400, 86400):
        bench.sample(at)
    points = bench.points("job")
    assert GRANT_BUCKETS / 2 < len(points) <= GRANT_BUCKETS
    assert [point["peak_used_mib"] for point in points] == [3900] + [1000] * (len(points) - 1)
    assert {point["used_mib"] for point in points} == {1000}


def test_the_peak_with_which_a_grant_ends_is_counted():
    bench = Recorded(node(1))
    grant = bench.acquire("job", memory="4GiB")
    bench.uses("job", 1000)
    bench.sample(0)
    use = Use(seconds=9, idle_seconds=0, devices=[DeviceUse(peak_mib=5000, mean_mib=1)])
    bench.announce(grant, replace(grant, state="failed", slots=(replace(grant.slots[0], state="ended", use=use),)))
    assert [(point["used_mib"], point["peak_used_mib"]) for point in bench.points("job")] == [(1000, 5000)]


def test_waits_count_in_their_queue_and_its_ancestors_and_holds_do_not_count():
    bench = Recorded(node(1), queues={"lab": {"quota": 1}, "vision": {"parent": "lab", "quota": 1}, "speech": {}})
    bench.acquire("first", gpus=1, queue="vision", ttl="1h")
    waiter = bench.acquire("waiter", gpus=1, queue="vision", wait=True, ttl="1h")
    bench.acquire("held", gpus=1, queue="vision", after=["waiter"], wait=True, ttl="1h")
    began = waiter.created_at
    bench.sample(began + 100)
    bench.at(began + 130)
    bench.release("first")
    bench.announce(waiter, bench["waiter"])
    bench.sample(began + 140)
    waited = {"waiting": 0.5, "peak_waiting": 1, "mean_wait_seconds": 130, "longest_wait_seconds": 130}
    nobody = {"waiting": 0, "peak_waiting": 0, "longest_wait_seconds": 0}
    for span, count in (("day", 288), ("week", 168), ("month", 180)):
        for queue, expected in {"vision": waited, "lab": waited, "": waited, "speech": nobody}.items():
            view = bench.fleet_history(began + 140, span, queue)
            *earlier, last = view["waits"]
            assert len(view["waits"]) == len(view["use"]) == count
            assert last == {"at": last["at"], **expected}
            assert all(point.keys() == {"at"} for point in earlier)
    assert view["queues"] == ["default", "lab", "speech", "vision"]
