"""`suspend_idle_after` on real daemons."""

from testkit.cluster import BURN, GPUSLICE, Cluster
from testkit.waiting import until

FLEET = {
    "hosts": [{"name": "node", "gpu": {"model": "T4", "memory": "10GiB"}, "gpus": 1, "suspension_tested": True}],
    "queues": {"default": {"quota": 1, "suspend_idle_after": "1s"}},
}


def test_an_idle_notebook_gives_way_and_comes_back_as_the_same_process(tmp_path):
    with Cluster(tmp_path, FLEET) as cluster:
        client = cluster.client
        run = cluster.spawn(*GPUSLICE, "run", "--name", "book", "--suspendable", "--", *BURN, "6GiB", "--load", "0")
        assert "holding" in run.stdout.readline()
        before = cluster.sim("node").read().processes
        job = client.wait(client.acquire(priority=1, wait=True, timeout=30).id, timeout=30)
        assert (job.state, client.get("book").suspension) == ("active", "suspended")
        client.release(job.id)
        until(lambda: client.get("book").state == "active")
        assert [each.proc for each in cluster.sim("node").read().processes] == [each.proc for each in before]
        client.release("book")
        assert run.wait(30) == 143
