"""Queues with `groups` and `users` on a running cluster, for local users and for tokens."""

import grp
import json
import os
import pwd
import sys

import pytest

from gpuslice import Client, Denied
from gpuslice._bulk import Bulk
from gpuslice_shared.base.agent_socket import ask_agent
from gpuslice_shared.base.tokens import voucher_in
from gpuslice_shared.base.yaml_files import read_mapping
from testkit.cluster import GPUSLICE, Cluster
from testkit.waiting import until

ME = pwd.getpwuid(os.geteuid())
MY_GROUP = grp.getgrgid(ME.pw_gid).gr_name
FLEET = {
    "hosts": [{"name": "n", "gpu": {"model": "T4", "memory": "10GiB"}, "gpus": 4}],
    "local_users": {},
    "queues": {
        "mine": {"quota": 1, "groups": [MY_GROUP]},
        "vision": {"quota": 2, "groups": ["vision"], "max_time_limit": "90m"},
        "speech": {"quota": 1, "users": ["sue"]},
    },
}
SERVICE = {"name": "chat", "command": [sys.executable, "-c", "pass"], "replica": {"memory": "1GiB"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        yield cluster


def config_for(cluster, name, **keys):
    """Write a client.yaml that has no token unless one is given."""
    common = {key: value for key, value in read_mapping(cluster.config).items() if key != "token"}
    path = cluster.folder / f"client-{name}.yaml"
    path.write_text(json.dumps(common | keys))
    return path


def token_config(cluster, user, queue=None, **terms):
    keys = {"queue": queue} if queue else {}
    return config_for(cluster, user, token=cluster.client.create_token(user, **terms).secret, **keys)


def test_a_local_user_is_billed_to_their_groups_queue_and_kept_out_of_others_on_every_path(cluster):
    config = config_for(cluster, "local")
    with Client(config) as local:
        me = local.whoami()
        assert (me.user, me.host, me.queues, me.default_queue) == (ME.pw_name, "n", ("mine", "default"), "mine")
        assert local.dry_run().queue == "mine"
        theirs = {"queue": "vision"}
        for call in (
            lambda: local.submit(**theirs),
            lambda: local.submit(**theirs, class_="batch"),
            lambda: local.dry_run(**theirs),
            lambda: local.submit_batch([{}, theirs]),
            lambda: list(Bulk(local).acquire([theirs | {"name": "job"}], "key")),
            lambda: local.capacity(**theirs),
            lambda: local.apply_service(SERVICE | {"replica": theirs}),
        ):
            with pytest.raises(Denied, match="only for group vision; `--queue` can name mine, default"):
                call()
        assert local.grants() == []
    env = cluster.env | {"GPUSLICE_CONFIG": str(config)}
    cluster.cli("run", "--name", "first", "--", "true", env=env)
    assert cluster.client.get("first").queue == "mine"
    shown = cluster.cli("whoami", env=env).stdout
    assert "vouched for by the agent of n" in shown and "Default queue: mine\n" in shown


def test_a_voucher_without_groups_opens_no_queue_and_one_with_many_works(cluster):
    config = config_for(cluster, "local")
    voucher = voucher_in(ask_agent(cluster.folder / read_mapping(config)["agents"]["n"], op="vouch")["voucher"])
    (journal,) = (cluster.folder / "hosts" / "n").rglob("boot-*.json")
    key = json.loads(journal.read_text())["voucher_key"]
    with Client(config, token=voucher._replace(groups=None).signed(key)) as old:
        assert not old.whoami().groups_known and old.dry_run().queue == "default"
        with pytest.raises(Denied, match="may need an upgrade"):
            old.submit(queue="mine")
    many = (*(f"directory-group-{number}" for number in range(2000)), "vision")
    with Client(config, token=voucher._replace(groups=many).signed(key)) as popular:
        assert popular.whoami().default_queue == "vision"


def test_the_flag_wins_over_the_variable_and_that_over_client_yaml(cluster, monkeypatch):
    secret = cluster.cli("token", "create", "sue", "--group", "vision").stdout.strip()
    assert cluster.client.tokens()[-1].groups == ("vision",)

    def queue(config, **request):
        with Client(config) as client:
            return client.dry_run(**request).queue

    with pytest.raises(Denied, match="several queues: vision, speech"):
        queue(config_for(cluster, "sue", token=secret))
    config = config_for(cluster, "sue", token=secret, queue="speech")
    assert queue(config) == "speech"
    monkeypatch.setenv("GPUSLICE_QUEUE", "vision")
    assert (queue(config), queue(config, queue="default")) == ("vision", "default")
    monkeypatch.setenv("GPUSLICE_QUEUE", "visoin")
    with Client(config) as client:
        assert "did you mean vision" in client.whoami().queue_problem


def test_a_service_stays_in_its_owners_queue_and_only_members_scale_it_up(cluster):
    with Client(token_config(cluster, "vic", groups="vision")) as member:
        member.apply_service(SERVICE)
    assert cluster.client.apply_service(SERVICE).spec["replica"]["queue"] == "vision"
    with Client(token_config(cluster, "vic")) as former:
        with pytest.raises(Denied, match="only for group vision"):
            former.scale_service("chat", replicas=2)
        former.delete_service("chat")
    until(lambda: not cluster.client.grants())


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"queue": "default"}, "`--queue vision` or `--preemptible` would work"),
        ({"gpus": 3}, "`--preemptible` would work"),
        ({"time_limit": "2h"}, "`--time-limit 90m` would work"),
        ({"gpus": 3, "time_limit": "2h"}, "`--time-limit 90m --preemptible` would work"),
        ({"gpus": 3, "earliest": "1h"}, "`--preemptible` would work"),
        ({"gpus": 2, "earliest": "1h"}, None),
    ],
)
def test_a_waiter_that_its_queue_could_never_admit_is_told_what_would_work(cluster, fields, advice):
    with Client(token_config(cluster, "ann", groups="vision")) as ann:
        grant = ann.get(ann.submit(wait=True, **fields).id)
        ann.release(grant.id)
    assert grant.state == "pending"
    assert grant.never_admitted.endswith(f"request; {advice}.") if advice else grant.never_admitted is None


def test_a_waiter_that_its_booking_could_take_is_not_warned(cluster):
    cluster.cli("booking", "create", "paper", "--user", "bea", "--gpus", "3", "--from", "2d", "--for", "2h")
    with Client(token_config(cluster, "bea")) as bea:
        for gpus, time_limit, is_warned in ((3, "1h", False), (4, "1h", True), (3, "3h", True)):
            grant = bea.get(bea.submit(wait=True, gpus=gpus, time_limit=time_limit).id)
            bea.release(grant.id)
            assert bool(grant.never_admitted) == is_warned
    cluster.cli("booking", "delete", "paper")


def test_run_says_so_at_once_and_still_waits(cluster):
    env = {"GPUSLICE_CONFIG": str(config_for(cluster, "local"))}
    run = cluster.spawn(*GPUSLICE, "run", "--name", "stuck", "--queue", "default", "--", "true", env=env)
    assert "waits (quota)" in run.stderr.readline()
    assert "could never admit this request; `--queue mine` or `--preemptible` would work" in run.stderr.readline()
    assert run.poll() is None and cluster.client.release("stuck").attempts == 0
