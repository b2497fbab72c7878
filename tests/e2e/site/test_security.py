"""Each refusal, on a site with real TLS and Mosquitto."""

import asyncio
import json
import signal
import sqlite3
import ssl
import time
import urllib.error
import urllib.request
from contextlib import closing

import aiomqtt
import grpc
import pytest

from gpuslice import BadInput, Blocked, Client, Denied, Unavailable
from gpuslice_agent.config import AgentConfig
from gpuslice_shared.base import tokens
from gpuslice_shared.base.agent_socket import ask_agent
from gpuslice_shared.base.yaml_files import read_mapping
from gpuslice_shared.protocol import topics
from gpuslice_shared.protocol.messages import Desired, Report, Stamp
from gpuslice_shared.spec import files
from gpuslice_shared.v1 import placer_pb2, placer_pb2_grpc
from testkit.postgres import free_port
from testkit.site import ME, Site, amend, cli
from testkit.waiting import until

pytestmark = pytest.mark.mosquitto
QUEUES = {"default": {"quota": 4}, "research": {"quota": 2}, "prod": {"quota": 2}}
SMALL = {"memory": "1GiB"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = {"queues": QUEUES, "metrics": f"127.0.0.1:{free_port()}", "host_timeout": "4s"}
    with Site(tmp_path_factory.mktemp("site"), **settings, local_users={"queues": ["default"]}) as site:
        site.start_broker()
        site.start_placer()
        site.add_agent(
            "a", "--name", "127.0.0.1", metrics=f"127.0.0.1:{free_port()}", metrics_tokens=tokens.digest("m")
        )
        site.add_agent("b")
        site.await_hosts(a="up", b="up")
        yield site


@pytest.fixture
def admin(site):
    with site.client() as client:
        yield client
        for grant in client.grants():
            client.release(grant.id)


def test_no_token_and_no_tls_are_refused(site):
    trusted = grpc.ssl_channel_credentials((site.etc("control") / "ca.crt").read_bytes())
    with (
        grpc.secure_channel(f"127.0.0.1:{site.port}", trusted, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"),
    ):
        placer_pb2_grpc.PlacerStub(channel).Status(placer_pb2.StatusRequest())
    token = read_mapping(site.etc("control") / "admin.yaml")["token"]
    with (
        Client(address=f"127.0.0.1:{site.port}", token=token, patience=0) as plain,
        pytest.raises(Unavailable, match="give its `ca`"),
    ):
        plain.status()


def test_a_placer_from_another_ca_is_not_trusted(site, tmp_path):
    other = Site(tmp_path).etc("control") / "ca.crt"
    with site.client(ca=other, patience=0) as client, pytest.raises(Unavailable, match="not from this CA"):
        client.status()


@pytest.mark.parametrize(("host", "part"), [("control", "placer"), ("a", "agent")])
def test_metrics_need_tls_and_a_token(site, admin, host, part):
    secret = admin.create_token("prometheus", role="viewer").secret if part == "placer" else "m"
    context = ssl.create_default_context(cafile=site.etc(host) / "ca.crt")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))

    def get(scheme, token):
        url = f"{scheme}://{read_mapping(site.etc(host) / f'{part}.yaml')['metrics']}/metrics"
        with opener.open(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})) as page:
            return page.read()

    assert b"gpuslice_broker_connected 1.0" in get("https", secret)
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        get("https", "wrong")
    refusal.value.close()
    with pytest.raises(OSError):
        get("http", secret)


def test_a_revoked_token_is_refused_at_once_in_its_streams_and_after_a_restart(site, admin):
    secret = site.admin("token", "create", "bob").stdout.strip()
    with site.client(secret) as bob:
        grant, changes = bob.acquire(**SMALL), bob.watch()
        next(changes)
        site.admin("token", "revoke", tokens.digest(secret)[:12])
        assert admin.release(grant.id).state == "released"
        with pytest.raises(Denied, match="revoked"):
            next(changes)
        site.start_placer()
        site.await_hosts(a="up", b="up")
        with pytest.raises(Denied, match="revoked"):
            bob.status()
    assert not [path for path in site.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_a_printed_client_config_needs_no_other_file(site, tmp_path):
    printed = site.admin("token", "create", "cat", "--role", "viewer", "--client-config").stdout
    assert str(site.folder) not in printed
    assert "PRIVATE KEY" not in printed
    path = tmp_path / "client.yaml"
    for saved in (printed, printed.replace("\n", "\r\n")):
        path.write_text(saved)
        with Client(path) as cat:
            assert cat.status().hosts
            with pytest.raises(Denied, match="cat's viewer token"):
                cat.tokens()
    for damaged in (printed[:-40], printed.replace("ca: |", "ca: >")):
        path.write_text(damaged)
        with pytest.raises(BadInput, match="ca: the certificate is cut short or has lost its line breaks"):
            Client(path)


def test_tokens_expire_and_leave_with_a_reload_but_the_last_admin_stays(site, admin):
    with site.client(admin.create_token("bob", lifetime="0.01s").secret) as late:
        time.sleep(0.02)
        with pytest.raises(Denied, match="expired"):
            late.status()
    with pytest.raises(Blocked, match="last admin"):
        admin.revoke_token(next(token.id for token in admin.tokens() if token.role == "admin"))
    path = site.etc("control") / "placer.yaml"
    before = read_mapping(path)["tokens"]
    for listed in ([*before, {"sha256": tokens.digest("eve's"), "user": "eve"}], before):
        amend(path, tokens=listed)
        site.processes["control-placer"].send_signal(signal.SIGHUP)
        until(lambda listed=listed: sum(not (t.created_at or t.revoked_at) for t in admin.tokens()) == len(listed))
    until(lambda: [token for token in admin.tokens() if token.user == "eve" and token.revoked_at])
    with site.client("eve's") as eve, pytest.raises(Denied):
        eve.status()


def test_a_user_keeps_to_their_own_grants_queues_and_priority(site, admin):
    theirs = admin.acquire(user="ann", **SMALL)
    with site.client(admin.create_token("bob", queues=["research"], max_priority=40).secret) as bob:
        own = bob.acquire(queue="research", **SMALL)
        assert (own.user, own.priority) == ("bob", 40)
        for call, words in (
            (lambda: bob.release(theirs.id), "is ann's"),
            (lambda: bob.renew(theirs.id), "is ann's"),
            (lambda: bob.update(theirs.id, priority=1), "is ann's"),
            (lambda: bob.submit(queue="research", user="ann"), "another user"),
            (lambda: bob.submit(queue="prod"), "only research, not prod"),
            (lambda: bob.submit_batch([{}, {"queue": "default"}]), "only research, not default"),
            (lambda: bob.submit(queue="research", priority=41), "at most 40"),
            (lambda: bob.update(own.id, priority=41), "at most 40"),
            (lambda: bob.create_token("bob", role="admin"), "only an admin"),
            (lambda: bob.manage_host("a", "cordon"), "only an admin"),
            (lambda: bob.lay_out("a", {0: None}), "only an admin"),
            (lambda: bob.revoke_token("x"), "only an admin"),
            (bob.tokens, "only an admin"),
            (bob.audit, "only an admin"),
        ):
            with pytest.raises(Denied, match=words):
                call()
    assert [grant.id for grant in admin.grants()] == [theirs.id, own.id]


def test_a_scheduler_acts_for_others_and_a_viewer_only_looks(site, admin):
    with (
        site.client(admin.create_token("slurm", role="scheduler").secret) as scheduler,
        site.client(admin.create_token("wall", role="viewer").secret) as viewer,
    ):
        grant = scheduler.acquire(user="ann", **SMALL)
        assert viewer.get(grant.id).user == "ann" and viewer.dry_run(**SMALL).state == "active"
        for call in (viewer.submit, lambda: viewer.release(grant.id), lambda: scheduler.defrag(apply=True)):
            with pytest.raises(Denied):
                call()
        assert scheduler.release(grant.id).state == "released"


def test_the_agent_vouches_for_a_local_user_on_its_host_only(site, admin):
    env = {"GPUSLICE_CONFIG": str(site.etc("a") / "client.yaml")}
    assert cli("run", "--memory", "1GiB", "--", "printenv", "GPUSLICE_SLOT", env=env).stdout
    elsewhere = admin.acquire(hosts=["b"], **SMALL)
    with Client(site.etc("a") / "client.yaml") as local:
        assert local.capacity().hosts == {"a": 4, "b": 3}
        grant = local.acquire(**SMALL)
        assert (grant.user, grant.slots[0].host, local.info().role) == (ME, "a", "user")
        for call in (
            lambda: local.submit(hosts=["b"]),
            lambda: local.submit(user="ann"),
            lambda: local.submit(queue="prod"),
            lambda: local.release(elsewhere.id),
            lambda: local.manage_host("a", "cordon"),
        ):
            with pytest.raises(Denied):
                call()
    voucher = ask_agent(site.folder / "a" / "agent.sock", op="vouch")["voucher"]
    key = json.loads(next((site.folder / "a" / "state").glob("boot-*.json")).read_text())["voucher_key"]
    for forged in (tokens.voucher_in(voucher)._replace(host="b").signed(key), tokens.Voucher("a", ME, 0).signed(key)):
        with site.client(forged) as forger, pytest.raises(Denied, match="voucher"):
            forger.status()


async def test_a_host_can_neither_speak_for_another_nor_hear_it(site, admin):
    grant = admin.acquire(hosts=["b"], **SMALL)
    site.stop("a")
    with closing(sqlite3.connect(site.folder / "control/state/gpuslice.db")) as db:
        inventory_id = json.loads(db.execute("SELECT record FROM hosts WHERE name = 'a'").fetchone()[0])["inventory"][
            "id"
        ]
    term = admin.info().term
    try:
        broker = files.load(AgentConfig, site.etc("a") / "agent.yaml").broker
        async with broker.client(broker.address[0], "gpuslice-agent-b") as client:
            await client.subscribe("#")
            boot, stamp = site.sim("b").read().boot_id, Stamp(cluster_id=admin.info().cluster_id, term=99, generation=1)
            order = Desired(stamp=stamp, boot_id=boot, inventory_id="", ending=(grant.slots[0].id,))
            await client.publish(topics.desired("b"), order.model_dump_json(), qos=1)
            await client.publish(topics.from_host("b", "report"), '{"version": 2}', qos=1)
            # Under its own topic, it says that the other's slot has failed.
            lie = Report(
                boot_id="x",
                sequence=1,
                connection="",
                inventory_id="",
                slots=[{"id": order.ending[0], "state": "failed"}],
            )
            await client.publish(topics.from_host("a", "report"), lie.model_dump_json(), qos=1)
            for absurd in ({"term": 2**31 - 1}, {"generation": 10**30}):
                own = {"boot_id": site.sim("a").read().boot_id, "sequence": time.monotonic_ns(), "slots": ()}
                own |= {"inventory_id": inventory_id, "obeyed": stamp.model_copy(update={"term": term} | absurd)}
                await client.publish(
                    topics.from_host("a", "report"), lie.model_copy(update=own).model_dump_json(), qos=1
                )
            await asyncio.to_thread(admin.acquire, hosts=["b"], **SMALL)
            await client.publish(topics.probe("a"))
            heard = []
            while heard[-1:] != [topics.probe("a")]:
                heard.append((await anext(client.messages)).topic.value)
        assert set(heard) <= {topics.desired("a"), topics.probe("a")}
        assert (admin.get(grant.id).state, admin.info().term) == ("active", term)
        assert "host b speaks" not in site.log("control-placer")
    finally:
        site.start_agent("a")
    site.await_hosts(a="up")


async def test_the_broker_takes_no_client_without_a_certificate(site):
    context = ssl.create_default_context(cafile=site.etc("control") / "ca.crt")
    with pytest.raises(aiomqtt.MqttError):
        async with aiomqtt.Client("127.0.0.1", site.broker_port, tls_context=context, username="a", timeout=1):
            pass


def test_an_expired_certificate_is_refused_until_it_is_renewed(site, admin):
    site.add_agent("old", "--valid", "0.01s")
    until(lambda: "certificate" in site.log("control-broker"))
    assert "old" not in [host.name for host in admin.status().hosts]
    findings = json.loads(cli("doctor", "--dir", site.etc("old"), "--json", code=1).stdout)
    (expired,) = (finding for finding in findings if finding["check"] == "certificates")
    assert "expired" in expired["message"] and "gpuslice cert renew old" in expired["fix"]
    site.install("agent", "old", "cert", "renew", "old")
    site.await_hosts(old="up")


def test_the_placers_certificate_can_expire_and_be_renewed_under_it(site):
    site.control("cert", "renew", "--valid", "0.01s")
    time.sleep(1)
    with site.client(patience=0) as client, pytest.raises(Unavailable, match="expired"):
        client.status()
    site.control("cert", "renew")
    with site.client() as client:
        assert client.status().hosts


def test_a_revoked_host_is_shut_out_and_vouches_for_nobody_while_its_work_runs_on(site, admin):
    site.add_agent("gone")
    site.await_hosts(gone="up")
    grant = admin.acquire(hosts=["gone"])
    site.control("cert", "revoke", "gone")
    site.control("enroll", "gone", "-o", site.folder / "anew.bundle")  # which revives no old key
    site.start_broker()
    site.await_hosts(a="up", b="up", gone="down")
    with Client(site.etc("gone") / "client.yaml", patience=0) as local, pytest.raises(Unavailable, match="vouch"):
        local.status()
    assert admin.get(grant.id).state == "active"
    admin.manage_host("gone", "remove")


def test_every_change_is_audited_with_its_caller(site, admin):
    since, new = time.time() - 0.001, admin.create_token("bob")
    with site.client(new.secret) as bob:
        for _ in range(2):
            bob.acquire(name="x", hosts=["a"], **SMALL)
        bob.update("x", priority=7)
        for _ in range(2):
            bob.release("x")
        bob.acquire(name="y", time_limit="0.1s", **SMALL)
        until(lambda: bob.get("y").state == "expired")
    admin.partition("a", 0, "mps")
    admin.partition("a", 0, "auto")
    admin.manage_host("b", "resume")
    admin.revoke_token(new.token.id)
    entries = admin.audit(since=since)
    assert [(entry.user, entry.action) for entry in entries] == [
        (ME, "token create"),
        *(("bob", action) for action in ("acquire", "update", "release", "acquire")),
        ("gpuslice", "expired"),
        *((ME, action) for action in ("partition", "partition", "host resume", "token revoke")),
    ]
    assert entries[1].via == f"token {new.token.id} from 127.0.0.1"
    assert "x: priority 7" in site.admin("audit", "--user", "bob").stdout


def test_secrets_are_private_and_in_no_log(site):
    secrets = [read_mapping(site.etc("control") / "admin.yaml")["token"], "PRIVATE KEY", "voucher_key"]
    holders = [p for p in site.folder.rglob("*") if p.is_file() and any(s.encode() in p.read_bytes() for s in secrets)]
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
    assert not [path for path in holders if path.suffix == ".log"]
