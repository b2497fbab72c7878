from types import SimpleNamespace

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_placer.engine.model.sweep import Sweep
from gpuslice_shared.spec.request import Request
from gpuslice_sim.replay.history import History


def test_of_an_ended_grant_and_sweep_a_name_means_the_newer_as_in_the_placer():
    history = History()
    sweep = Sweep("sw-0-2", "prep", "ann", created_at=2, ended_at=3)
    history.add(sweep)
    history.add(SimpleNamespace(id="gs-0-1", name="prep", user="ann", created_at=1, ended_at=4))
    submission = Submission(Request.parse({"after": ["prep"]}), "ann")
    assert history.with_predecessors(Engine("0").state, submission).predecessors == {"prep": sweep}
