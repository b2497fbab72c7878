"""A job that is run again takes the place of its earlier run in its sweep's counts."""

import pytest

from tests.support.offline import Bench, node


def results(bench):
    return bench.state.sweep_names["ann", "grid"].results


def test_a_failed_job_that_runs_again_in_a_live_sweep_no_longer_counts_as_failed():
    bench = Bench(node(8))
    bench.many("j", 2, gpus=1, tags={"sweep": "grid"})
    bench.engine.lifecycle.release(bench["j0"], exit_code=1)
    bench.reconcile()
    assert results(bench) == {"failed": 1}
    bench.acquire("j0", gpus=1, tags={"sweep": "grid", "sweep_earlier": "failed=1", "sweep_replaces": "failed"})
    assert results(bench) == {}


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [("failed=2,succeeded=9", {"failed": 1, "succeeded": 9}), ("failed=-1,lost=x,other=3,,lost=0", {})],
)
def test_an_ended_sweep_goes_on_from_its_earlier_counts(earlier, expected):
    bench = Bench(node(8))
    bench.acquire("j0", gpus=1, tags={"sweep": "grid", "sweep_earlier": earlier, "sweep_replaces": "failed"})
    assert results(bench) == expected
