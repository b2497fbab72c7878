"""An offline fleet with GPUs of two sizes, a grant that has been idle for hours, tags, cordons and a booking."""

from gpuslice_placer.engine.model.records import replace
from gpuslice_placer.views.overview import Query, overview
from gpuslice_placer.writer.pacer import at_once
from gpuslice_shared.protocol.messages import DeviceUse, SlotStatus, Use
from tests.support.bookings import book
from tests.support.offline import Bench

GIB = 1024


def mixed_fleet():
    """On `big`, GPU 0 has 28 GiB free, GPU 1 is held whole and idle, GPU 2 is cordoned and GPU 3 is booked."""
    bench = Bench(
        {"name": "big", "gpu": {"model": "H100", "memory": "80GiB"}, "gpus": 4},
        {"name": "old", "gpu": {"model": "H100", "memory": "80GiB"}, "gpus": 1},
        {"name": "small", "gpu": {"model": "T4", "memory": "15GiB"}, "gpus": 2},
    )
    uuids = [gpu.uuid for gpu in bench.state.hosts["big"].gpus]
    change_record(bench, "old", cordoned=True, note="new fans", drain_by=86_400.0)
    change_record(bench, "big", cordoned_gpus=dict.fromkeys(uuids[1:], ""))
    bench.acquire("train", memory="52GiB", hosts="big", tags={"project": "<b>Apollo</b>"})
    change_record(bench, "big", cordoned_gpus=dict.fromkeys(uuids[2:], ""))
    bench.acquire("forgotten", hosts="big")
    change_record(bench, "big", cordoned_gpus={uuids[2]: "Xid 79"})
    bench.acquire("notebook", memory="4GiB", hosts="small")
    book(bench, "demo", user="bob", gpus=1, models=["H100"])
    report_idle(bench, "big", forgotten=3 * 3600)
    report_idle(bench, "small", notebook=599)
    return bench


def change_record(bench, host, **fields):
    bench.state.put_host(host, replace(bench.state.hosts[host].record, **fields))
    bench.reconcile()


def report_idle(bench, host, **seconds):
    """Have a host report for how long each named grant has been idle. The others are at work."""
    slots = []
    for slot in bench.state.hosts[host].slots.values():
        idle = seconds.get(bench.state.grant_of(slot.id).name, 0)
        use = Use(seconds=20_000, idle_seconds=idle, devices=[DeviceUse(peak_mib=1, mean_mib=1)] * len(slot.devices))
        slots.append(SlotStatus(id=slot.id, state="ready", uuids=slot.uuids, use=use))
    bench.report(host, slots=slots)


def page_of(bench, user="ann", **query):
    return at_once(overview(bench.engine, list(bench.state.grants.values()), Query.parse(query), user))
