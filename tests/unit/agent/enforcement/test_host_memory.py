"""The agent's reading of the kernel's OOM counters."""

import pytest

from gpuslice_agent.enforcement import host_memory
from gpuslice_agent.journal import SlotRecord
from gpuslice_agent.system import scopes
from gpuslice_placer.engine.lifecycle.results import is_memory_kill
from gpuslice_shared.base.procs import Proc
from gpuslice_shared.protocol.messages import SlotSpec

COUNTERS = {
    "gpuslice.slice/gpuslice-s1.scope/memory.events": "low 0\nhigh 0\nmax 9\noom 2\noom_kill {}\noom_group_kill 0\n",
    "memory/gpuslice.slice/gpuslice-s1.scope/memory.oom_control": "oom_kill_disable 0\nunder_oom 1\noom_kill {}\n",
}


class Told(list):
    def tell(self, slot_ids, code, message):
        self.append((code, message))


@pytest.mark.parametrize("file", COUNTERS)
def test_the_first_kill_in_a_slots_scope_is_told_once(tmp_path, monkeypatch, file):
    monkeypatch.setattr(scopes, "CGROUPS", tmp_path)
    spec = SlotSpec(id="s1", user="ann", devices=(), host_memory_mib=2048)
    slot, told, counters = SlotRecord(spec=spec, attached=[(Proc(1, 1), True)]), Told(), tmp_path / file
    assert not host_memory.report_kill(slot, told)
    counters.parent.mkdir(parents=True)
    for kills, is_news in ((0, False), (1, True), (2, False)):
        counters.write_text(COUNTERS[file].format(kills))
        assert host_memory.report_kill(slot, told) == is_news
    ((code, message),) = told
    assert is_memory_kill(code, message) and "--host-memory" in message
