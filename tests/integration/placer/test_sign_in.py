"""Sign-in links and the dashboard's sessions: whose rights they have, and what ends them."""

import socket

import pytest

from gpuslice_placer.api.expiring_secrets import MAX_PER_CALLER
from gpuslice_placer.api.sign_in import DashboardAddress, SignInApi
from gpuslice_placer.api.tokens import Unauthenticated
from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.engine.handlers import agent_reports, hosts
from gpuslice_placer.permissions import Permits
from gpuslice_shared.base.errors import BadInput, Blocked, Denied, Unavailable
from gpuslice_shared.base.tokens import SESSION_S, SIGN_IN_CODE_S, Voucher
from gpuslice_sim.replay.inventory import idle_report
from tests.integration.placer.test_use_cases import ROOT, WAITS, placer, raw
from tests.support.history import whole
from tests.support.writer import HOST

VOUCHER = Voucher("n", "bob", 100, ("vision",)).signed("key")
TLS = {"tls": {"cert": "placer.pem"}}


@pytest.fixture
async def api(tmp_path):
    async with placer(tmp_path) as api:
        yield api


def config(**settings):
    required = {"broker": {"username": "u", "password": "p"}, "tokens": [{"sha256": "a" * 64, "user": "ann"}]}
    return PlacerConfig.parse(required | settings)


async def token(api, **fields):
    return await api.tokens.create(ROOT, {"user": "bob", **fields})


async def code_for(api, secret):
    link = await api.sign_in.create_link(api.tokens.authenticate(secret))
    return link["url"].partition("/#code=")[2]


async def session_for(api, secret):
    return api.sign_in.sign_in(await code_for(api, secret))


def let_pass(api, seconds):
    api.tokens._writer.clock._epoch += seconds


def report(api, uptime, voucher_key="key"):
    changed = idle_report(HOST).model_copy(update={"sequence": uptime, "uptime": uptime, "voucher_key": voucher_key})
    api.tokens._writer.apply(lambda engine: agent_reports.apply_report(engine, "n", HOST, changed))


def assert_ended(api, session):
    with pytest.raises(Unauthenticated) as refusal:
        api.tokens.authenticate(session)
    assert refusal.type is Unauthenticated  # A `LapsedToken` could still withdraw grants.


@pytest.mark.parametrize(
    "fields",
    [None, {"role": "viewer"}, {"role": "admin"}, {"queues": ["default"], "max_priority": 7, "groups": ["speech"]}],
)
async def test_a_session_is_the_caller_who_asked_for_the_link(api, fields):
    secret = (await token(api, **fields))["secret"] if fields else VOUCHER
    caller = api.tokens.authenticate(secret, "10.0.0.2")
    signed_in = api.tokens.authenticate(await session_for(api, secret), "10.0.0.2")
    assert signed_in == caller._replace(in_session=True, via=f"session of {caller.via}")


async def test_a_local_users_session_acts_on_their_host_only_and_is_named_in_the_audit_log(api):
    caller = api.tokens.authenticate(await session_for(api, VOUCHER), "10.0.0.2")
    with pytest.raises(Denied, match="not asked for on n alone"):
        await api.grants.release(caller, "bob")
    grant = await api.grants.acquire(caller, raw(**WAITS))
    assert grant.request.hosts == ("n",)
    assert "session of host n from 10.0.0.2" in str(await whole(api.reports.audit(ROOT, 0, None, None)))


async def test_a_code_works_once_for_minutes_and_for_nothing_else(api):
    code, late = await code_for(api, VOUCHER), await code_for(api, VOUCHER)
    assert_ended(api, code)
    let_pass(api, SIGN_IN_CODE_S - 10)
    session = api.sign_in.sign_in(code)
    for wrong in (code, session, VOUCHER, ""):
        with pytest.raises(Unauthenticated, match="has been used or has expired"):
            api.sign_in.sign_in(wrong)
    let_pass(api, 10)
    with pytest.raises(Unauthenticated, match="has been used or has expired"):
        api.sign_in.sign_in(late)


async def test_a_session_cannot_outlast_its_hours(api):
    session = await session_for(api, (await token(api, role="admin"))["secret"])
    let_pass(api, SESSION_S - 10)
    caller = api.tokens.authenticate(session)
    with pytest.raises(Denied, match="may not create a token"):
        await api.tokens.create(caller, {"user": "bob"})
    with pytest.raises(Denied, match="may not make a sign-in link"):
        await api.sign_in.create_link(caller)
    assert not api.tokens.is_valid_token(session)
    let_pass(api, 10)
    assert_ended(api, session)


async def test_signing_out_ends_only_that_session(api):
    one, other = await session_for(api, VOUCHER), await session_for(api, VOUCHER)
    api.sign_in.sign_out(one)
    assert_ended(api, one)
    assert api.tokens.authenticate(other).user == "bob"


async def test_sessions_and_links_end_with_their_token(api):
    revoked, expiring = await token(api), await token(api, lifetime="1h")
    first, second = await session_for(api, revoked["secret"]), await session_for(api, expiring["secret"])
    code = await code_for(api, revoked["secret"])
    await api.tokens.revoke(ROOT, revoked["token"]["id"])
    assert_ended(api, first)
    with pytest.raises(Unauthenticated, match="no longer valid"):
        api.sign_in.sign_in(code)
    assert api.tokens.authenticate(second).user == "bob"
    let_pass(api, 3601)
    assert_ended(api, second)


async def test_a_removed_users_sessions_and_links_stay_ended_when_they_are_allowed_again(api):
    session, code = await session_for(api, VOUCHER), await code_for(api, VOUCHER)
    anns = await session_for(api, Voucher("n", "ann", 100).signed("key"))
    await api.users.remove(ROOT, "bob")
    await api.users.allow(ROOT, "bob")
    assert_ended(api, session)
    with pytest.raises(Unauthenticated):
        api.sign_in.sign_in(code)
    assert api.tokens.authenticate(anns).user == "ann"


async def test_a_local_users_session_outlasts_the_voucher_but_needs_its_host(api):
    session = await session_for(api, VOUCHER)
    report(api, uptime=1000)
    assert_ended(api, VOUCHER)
    assert api.tokens.authenticate(session).host == "n"
    api.tokens._writer.apply(lambda engine: hosts.mark_silent(engine, -1, None))
    with pytest.raises(Unavailable, match="not heard from n's agent"):
        api.tokens.authenticate(session)
    report(api, uptime=1001)
    assert api.tokens.authenticate(session).host == "n"
    report(api, uptime=1002, voucher_key="another")
    assert_ended(api, session)


async def test_a_local_users_session_follows_a_reload(api):
    session = await session_for(api, VOUCHER)
    await api.tokens.reconfigure(config(local_users={"max_priority": 3}))
    assert api.tokens.authenticate(session).permits == Permits(max_priority=3)
    await api.tokens.reconfigure(config())
    assert_ended(api, session)


async def test_too_many_sessions_displace_only_the_callers_own_oldest(api):
    anns = await session_for(api, Voucher("n", "ann", 100).signed("key"))
    oldest, *others = [await session_for(api, VOUCHER) for _ in range(MAX_PER_CALLER + 1)]
    assert_ended(api, oldest)
    assert {api.tokens.authenticate(session).user for session in (anns, *others)} == {"ann", "bob"}


async def test_a_link_is_refused_while_the_dashboard_is_off(api):
    with pytest.raises(Blocked, match=r"the dashboard is off.*`dashboard: HOST:PORT`"):
        await SignInApi(api.tokens, DashboardAddress.of(config())).create_link(ROOT)


@pytest.mark.parametrize(
    ("settings", "url", "at_placers_host"),
    [
        ({"dashboard": "127.0.0.1:7412"}, "http://127.0.0.1:7412/", True),
        ({"dashboard": "[::1]:7412"}, "http://[::1]:7412/", False),
        ({"dashboard": "0.0.0.0:7412", **TLS}, "https://HOST:7412/", True),
        ({"dashboard": "[::]:7412", **TLS}, "https://HOST:7412/", True),
        ({"dashboard": "10.0.0.1:7412", "listen": "0.0.0.0:7411", **TLS}, "https://10.0.0.1:7412/", False),
        ({"dashboard": "127.0.0.1:7412", "dashboard_url": "https://a.example/gpus"}, "https://a.example/gpus/", False),
        ({"dashboard": "0.0.0.0:7412", "dashboard_url": "https://a.example/", **TLS}, "https://a.example/", False),
    ],
)
def test_the_dashboards_address_follows_from_the_config(settings, url, at_placers_host):
    assert DashboardAddress.of(config(**settings)) == (url.replace("HOST", socket.gethostname()), at_placers_host)


@pytest.mark.parametrize("url", ["a.example", "https://", "https://a.example/#view=gpus", "https://u:p@a.example", ""])
def test_a_dashboard_url_must_be_a_plain_url(url):
    with pytest.raises(BadInput, match="dashboard_url: must be a URL such as"):
        config(dashboard="127.0.0.1:7412", dashboard_url=url)
