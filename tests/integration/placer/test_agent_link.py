"""What the placer sends to an agent."""

from gpuslice_placer.agent_link import AgentLink
from gpuslice_shared.protocol.messages import SlotStatus
from gpuslice_shared.runtime.mqtt import BrokerConfig
from gpuslice_sim.replay.inventory import idle_report
from tests.support.writer import HOST, StoreLocation, acquire, opened

FIRST, SECOND = (gpu.uuid for gpu in HOST.gpus)


def linked(writer):
    return AgentLink(writer, BrokerConfig.parse({"username": "u", "password": "p"}))


def peers(link):
    return [([device.gpu for device in spec.devices], spec.peer_gpus) for spec in link._desired["n"].slots]


async def test_members_on_one_host_are_told_of_each_others_gpus_until_one_ends(tmp_path):
    async with opened(StoreLocation(tmp_path / "db")) as writer:
        link = linked(writer)
        gang = await acquire(writer, "gang", members=2, memory="50G")
        await acquire(writer, "other", memory="1G")
        assert [each for _, each in peers(link)] == [(SECOND,), (FIRST,), ()]
        await writer.apply_durably(lambda engine: engine.lifecycle.end_slot(gang.slots[1]))
        assert [each for _, each in peers(link)] == [(), ()]


async def test_a_members_own_gpu_is_not_among_its_peers(tmp_path):
    async with opened(StoreLocation(tmp_path / "db")) as writer:
        link = linked(writer)
        await acquire(writer, "gang", members=3, memory="30G")
        assert len(peers(link)) == 3
        assert all(sorted([*own, *others]) == sorted([FIRST, SECOND]) for own, others in peers(link))


async def test_a_report_from_before_the_agent_lost_its_journal_ends_no_slot(tmp_path):
    async with opened(StoreLocation(tmp_path / "db")) as writer:
        link = linked(writer)
        grant = await acquire(writer, "job")
        await writer.apply_durably(lambda engine: engine.lifecycle.release(engine.state.grants[grant.id]))
        host = writer.engine.state.hosts["n"]
        ended = (SlotStatus(id=grant.slots[0].id, state="ended"),)

        async def state_after(later_by, **fields):
            report = idle_report(HOST)
            report = report.model_copy(update={"sequence": report.sequence + later_by, **fields})
            await link._on_report("n", host, report)
            return "draining" if grant.id in writer.engine.state.grants else "ended"

        assert await state_after(2, take_up_id="lost") == "draining"
        assert await state_after(1, slots=ended) == "draining"
        await state_after(9, boot_id="another", past_boots=())  # The placer does not believe this boot.
        assert await state_after(1, slots=ended) == "draining"
        assert await state_after(3, slots=ended) == "ended"
