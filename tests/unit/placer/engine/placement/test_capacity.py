"""Counts of the slots that hosts have room for."""

from gpuslice_placer.engine.model.demand import SlotDemand
from gpuslice_placer.engine.placement.capacity import room_for_each
from tests.support.offline import Bench


def test_needs_that_are_counted_together_each_get_their_own_count():
    bench = Bench({"name": "n", "gpu": "H100-80GB", "gpus": 4})
    bench.acquire(gpus=1)
    bench.acquire(memory="50GiB")
    expected = {
        SlotDemand(gpus=1, modes=("exclusive",)): 2,
        SlotDemand(gpus=2, modes=("exclusive",)): 1,
        SlotDemand(gpus=3, modes=("exclusive",)): 0,
        SlotDemand(gpus=1, modes=("timeslice",), memory_mib=25_000): 7,
        SlotDemand(gpus=1, modes=("mps",), memory_mib=25_000): 6,
        SlotDemand(gpus=1, modes=("mps",), memory_mib=35_000): 4,
        SlotDemand(gpus=0, modes=("exclusive",), millicores=10**9): 0,
    }
    counts = room_for_each(bench.engine.state.host_index, list(expected))
    assert [int(by_host.sum()) for by_host in counts] == list(expected.values())
