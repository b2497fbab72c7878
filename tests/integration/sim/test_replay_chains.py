"""Chains in `gpuslice replay`, which has no store in which to find what has ended."""

import json

from gpuslice_sim.fleet import Fleet
from gpuslice_sim.replay.replay import Replay
from tests.support.offline import node


def test_requests_come_after_live_and_ended_grants_and_sweeps():
    replay = Replay(Fleet.parse({"hosts": [node(8)]}))

    def send(op, **fields):
        answer = replay.answer(json.dumps({"op": op, **fields}).encode())
        return answer.get("error") or {grant["name"]: grant["state"] for grant in answer["grants"]}

    def after(name, at=None, **fields):
        return send("acquire", requests=[{"name": name, **fields}], **({"at": at} if at else {}))

    send("acquire", requests=[{"name": "a", "tags": {"sweep": "grid"}}, {"name": "slow", "time_limit": "1m"}])
    assert after("b", after="a") == {"b": "pending"}
    assert send("release", name="a", exit_code=0) == {"a": "released", "b": "active"}
    assert after("c", after=["a", "grid"], user="bob") == {"c": "active"}
    assert after("d", at=100, after="slow") == {"d": "refused", "slow": "expired"}
    assert after("e", at=200, after="typo") == "after: no grant or sweep is named 'typo'"
    assert replay.engine.now == 100
