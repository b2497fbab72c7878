"""The fleet's totals follow every change, although each host's part is kept between calls."""

from unittest.mock import patch

from gpuslice_placer.engine.handlers import hosts
from gpuslice_placer.views import totals
from gpuslice_placer.writer.pacer import at_once
from tests.support.mixed_fleet import change_record, mixed_fleet
from tests.support.offline import Bench, node


def test_the_totals_follow_each_kind_of_change():
    bench = mixed_fleet()
    small = bench.state.hosts["small"]
    changes = [
        lambda: bench.acquire("more", memory="1GiB", hosts="big"),
        lambda: bench.release("more"),
        lambda: bench.report("big", gpus={0: {"used_mib": 5}}),
        lambda: bench.report("big", gpus={0: {"used_mib": 6}}),
        lambda: change_record(bench, "old", cordoned=False, drain_by=None),
        lambda: small.backed_off.update({small.gpus[0].uuid: "it failed"}),
        lambda: small.duplicate_gpus.update({small.gpus[1].uuid: "another host has it"}),
        lambda: hosts.mark_overdue(bench.engine, cut_off=True),
        lambda: setattr(small, "up", False),
    ]
    for number, change in enumerate(changes):
        before = at_once(totals.totals(bench.state))
        change()
        after = at_once(totals.totals(bench.state))
        totals._cache.clear()
        assert before != after == at_once(totals.totals(bench.state)), number


def test_only_a_host_that_has_changed_is_counted_again():
    bench = mixed_fleet()
    at_once(totals.totals(bench.state))
    bench.report("small")
    with patch.object(totals, "_compute", wraps=totals._compute) as compute:
        at_once(totals.totals(bench.state))
    assert [call.args[0].name for call in compute.call_args_list] == ["small"]


def test_a_suspended_grant_counts_as_waiting_while_it_waits_for_its_gpu():
    bench = Bench(node(1))
    bench.acquire("job", suspendable=True)
    bench.acquire("urgent", priority=90, wait=True)
    assert at_once(totals.totals(bench.state))["waiting"] == 1
    bench.release("urgent")
    assert at_once(totals.totals(bench.state))["waiting"] == 0
