"""Figures are live, old or unknown, and each way in which the placer cannot hear its hosts has a warning."""

from types import SimpleNamespace

import pytest

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.views import freshness
from gpuslice_placer.views.grants import host_view
from gpuslice_placer.views.holdings import holdings
from gpuslice_placer.views.totals import totals
from gpuslice_placer.views.warnings import fleet_warnings, grant_warnings
from gpuslice_placer.writer.pacer import at_once
from gpuslice_shared.protocol.messages import Process
from tests.support.offline import Bench, node
from tests.support.writer import StoreLocation, opened


@pytest.fixture
def bench():
    """Two hosts that have reported at the time 100. On `n`, the grant `job` uses 3 GiB."""
    bench = Bench(node(2), node(1, "other"))
    bench.acquire("job", memory="4GiB", hosts=["n"])
    bench.at(100)
    report(bench)
    bench.report("other", {0: {"used_mib": 0}}, heartbeat=60)
    return bench


def report(bench, memory_mib=3072, listed=True, heartbeat=2, **status):
    (slot,) = bench["job"].slots
    process = Process(pid=1, user="ann", kind="compute", memory_mib=memory_mib, slot=slot.id)
    busy = {"used_mib": 3072, "utilization": 90, "processes": (process,) if listed else ()}
    bench.report("n", {0: busy | status, 1: {"used_mib": 0}}, heartbeat=heartbeat, uptime=500)


def seen(bench):
    """Return the freshness of the host, its first GPU and the holding there, and that GPU's measured memory."""
    host = bench.state.hosts["n"]
    view = host_view(host)
    (holding,) = holdings(bench.state, host)
    return view["freshness"], view["gpus"][0]["freshness"], holding["freshness"], view["gpus"][0]["used_mib"]


def writer_of(bench):
    clock = SimpleNamespace(now=lambda: bench.engine.now, cut_off=False)
    return SimpleNamespace(engine=bench.engine, clock=clock, store_problem=None, started_at=90)


def warnings(bench):
    return {each["code"]: each["message"] for each in at_once(fleet_warnings(writer_of(bench)))}


@pytest.mark.parametrize(("heartbeat", "last_live"), [(2, 105), (30, 133), (None, 108)])
def test_figures_are_old_once_a_report_is_late_by_the_agents_own_heartbeat(bench, heartbeat, last_live):
    report(bench, heartbeat=heartbeat)
    for now, expected in ((last_live, "live"), (last_live + 1, "old")):
        bench.at(now)
        hosts.mark_overdue(bench.engine, cut_off=False)
        assert seen(bench) == (expected, expected, expected, 3072)
    assert host_view(bench.state.hosts["n"])["last_heard_at"] == 100
    assert warnings(bench)["hosts_overdue"].endswith(f"n (last heard {last_live - 99}s ago).")
    assert "n" in bench.engine.take_changes().hosts_to_publish
    report(bench)
    assert (seen(bench), warnings(bench)) == (("live", "live", "live", 3072), {})
    assert "n" in bench.engine.take_changes().hosts_to_publish


def test_without_a_broker_every_figure_is_old_and_nothing_is_given_up(bench):
    hosts.mark_overdue(bench.engine, cut_off=True)
    hosts.cordon(bench.engine, "n", True)  # This builds a new `Host`.
    assert at_once(totals(bench.state))["freshness"] == {"old": 3}
    assert all(host.up for host in bench.state.hosts.values()) and bench["job"].state == "active"


def test_the_use_on_a_host_that_is_down_is_unknown(bench):
    hosts.mark_down(bench.engine, bench.state.hosts["n"])
    bench.at(160)
    assert seen(bench) == ("unknown", "unknown", "unknown", None)
    assert freshness.of_grant(bench.state, bench["job"]) == "unknown"
    sums = at_once(totals(bench.state))
    assert (sums["used_mib"], sums["measured_mib"]) == (0, bench.state.hosts["other"].gpus[0].usable_mib)
    assert "n (last heard 1m ago)" in warnings(bench)["hosts_down"]
    hosts.cordon(bench.engine, "n", True)
    assert warnings(bench) == {}
    assert [each["code"] for each in grant_warnings(writer_of(bench), bench["job"])] == ["hosts_down"]


@pytest.mark.parametrize(
    ("status", "ending"),
    [({"stale": True, "last_read_at": 480}, "n GPU 0 (last read 20s ago)."), ({"problem": "it hung"}, "n GPU 0.")],
    ids=["today's agent", "an agent of 0.3.0"],
)
def test_the_use_of_a_gpu_that_cannot_be_read_is_unknown(bench, status, ending):
    report(bench, used_mib=None, utilization=None, **status)
    assert seen(bench) == ("live", "unknown", "unknown", None)
    assert warnings(bench)["gpus_unread"].endswith(ending)


def test_a_gpu_that_is_unhealthy_but_read_has_live_figures(bench):
    report(bench, problem="it raised XID 48")
    assert (seen(bench), warnings(bench)) == (("live", "live", "live", 3072), {})


@pytest.mark.parametrize("hidden", [{"memory_mib": None}, {"listed": False}])
def test_a_holdings_use_is_unknown_where_the_driver_does_not_tell_it(bench, hidden):
    report(bench, **hidden)
    assert seen(bench) == ("live", "live", "unknown", 3072)


async def test_a_refused_write_is_found_without_a_commit_and_is_forgotten_soon_after(tmp_path):
    location = StoreLocation(tmp_path / "gpuslice.db")
    async with opened(location) as writer:
        location.sql("CREATE TRIGGER full_ BEFORE UPDATE ON cluster BEGIN SELECT RAISE(ABORT, 'disk is full'); END")
        await writer.check_store()
        assert writer.store_problem.endswith("disk is full")
        location.sql("DROP TRIGGER full_")
        writer.clock._epoch += 11
        for _ in range(2):  # The second would be fenced off if the first had changed the term.
            await writer.check_store()
        assert writer.store_problem is None
