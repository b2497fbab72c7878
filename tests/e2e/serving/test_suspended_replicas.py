"""A real gateway, placer, agent and runner: two models that take turns on one GPU without loading again."""

import os
import shlex
import signal

from gpuslice_sim.state import running
from testkit.chat_load import chat, paced_service
from testkit.cluster import BURN, GPUSLICE, Cluster
from testkit.waiting import until
from tests.support.offline import node


def suspending_service(name):
    """Return a service whose replica has a second process, which holds 6 GiB of the GPU."""
    spec = paced_service(name, name, scaling={"min": 0, "idle_after": "0.5s", "suspend": True})
    script = f'{shlex.join([*BURN, "6GiB"])} & exec "$@"'
    return spec | {"command": ["sh", "-c", script, "sh", *spec["command"]]}


def test_a_request_resumes_the_same_processes_and_suspends_the_other_model(tmp_path):
    with Cluster(tmp_path, {"hosts": [node(1, "a", suspension_tested=True)]}, gateway=True) as cluster:
        client = cluster.client
        cluster.spawn(*GPUSLICE, "service", "run", "--all", stdout=None, stderr=None)

        def states(name):
            return [(each.name, each.state) for each in client.service(name).replicas]

        def pids_on_gpu():
            return [process.proc[0] for process in running(cluster.sim("a").read())]

        for name in ("first", "second"):
            client.apply_service(suspending_service(name))
        first_answer = chat(cluster, "first")
        first_pids = until(pids_on_gpu)

        second_answer = chat(cluster, "second")
        assert states("first") == [("first.1", "suspended")]
        assert until(pids_on_gpu) != first_pids
        shown = cluster.cli("service", "show", "first").stdout
        assert "0 of 0 ready, and 1 suspended" in shown and "No replica is loaded" not in shown

        assert chat(cluster, "first") == first_answer
        assert pids_on_gpu() == first_pids
        assert (states("first"), states("second")) == ([("first.1", "ready")], [("second.1", "suspended")])

        # Its runner must not start the command again, since the GPU is the other model's.
        os.kill(second_answer["pid"], signal.SIGKILL)
        until(lambda: states("second") == [])
        assert pids_on_gpu() == first_pids

        for name in ("first", "second"):
            client.delete_service(name)
        until(lambda: not pids_on_gpu())
