"""The HTTP server: its errors, limits, streams, files and TLS."""

import asyncio
import json
import socket
import ssl
from contextlib import closing, suppress
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.json_format import MessageToDict

from gpuslice_admin.site.pki import Authority
from gpuslice_placer.transport import dashboard, http_api, http_json, http_server
from gpuslice_shared.base.errors import Error
from gpuslice_shared.spec.tls import Tls
from gpuslice_shared.v1 import placer_pb2 as pb
from tests.support.history import whole
from tests.support.http_api import PREFIX, bearer, served
from tests.support.use_cases import ROOT, WAITS, raw

METHODS = pb.DESCRIPTOR.services_by_name["Placer"].methods
DRY_RUN = '{"dryRun": true, "request": {"tags": {"who": "Zoë"}}}'


@pytest.fixture
async def placer(tmp_path):
    async with served(tmp_path) as placer:
        yield placer


@pytest.fixture
async def secret(placer):
    return (await placer.token())[0]


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(http_server, "CLIENT_TIMEOUT_S", 0.3)


def head(method, secret, *lines):
    start = [f"POST {PREFIX}{method} HTTP/1.1", "Host: x", f"Authorization: Bearer {secret}"]
    return "\r\n".join([*start, *lines, "", ""]).encode()


async def test_every_error_has_a_fitting_status_a_code_and_a_message(placer, secret):
    for method, body, status, code, words in [
        ("Nothing", "", 404, "NOT_FOUND", "no such"),
        ("Get", '{"name": "gone"}', 404, "NOT_FOUND", "gone"),
        ("Get", '{"name": ', 400, "INVALID_ARGUMENT", "line 1"),
        ("Get", '{"nam": "a"}', 400, "INVALID_ARGUMENT", "nam"),
        ("Get", '{"name": "a", "name": "b"}', 400, "INVALID_ARGUMENT", "duplicate"),
        ("Get", '{"name": 1}', 400, "INVALID_ARGUMENT", "name"),
        ("Get", r'{"name": "\ud800"}', 400, "INVALID_ARGUMENT", "surrogate"),
        ("Get", b'{"name": "\xff"}', 400, "INVALID_ARGUMENT", "utf-8"),
        ("Get", '{"name": ' + "[" * 50_000, 400, "INVALID_ARGUMENT", "recursion"),
        ("Status", "[]", 400, "INVALID_ARGUMENT", "object"),
        ("Acquire", '{"request": []}', 400, "INVALID_ARGUMENT", "request: must be a JSON object"),
        ("Acquire", '{"request": {"roles": {"a": ""}}}', 400, "INVALID_ARGUMENT", "roles: must be a JSON object"),
        ("AcquireBatch", '{"requests": [[]]}', 400, "INVALID_ARGUMENT", "requests: must be a JSON object"),
        ("Acquire", '{"request": {"fraction": true}}', 400, "INVALID_ARGUMENT", "fraction: cannot be true"),
        ("Acquire", '{"dryRun": true, "dry_run": false}', 400, "INVALID_ARGUMENT", "also given"),
        ("AcquireMany", json.dumps({"requests": [{}] * 10_001}), 400, "INVALID_ARGUMENT", "at most 10,000 items"),
        ("Acquire", '{"request": {"memory": "much"}}', 400, "INVALID_ARGUMENT", "memory"),
        ("Acquire", '{"request": {"name": "bob"}}', 409, "ALREADY_EXISTS", "bob"),
        ("TestNotify", "", 409, "FAILED_PRECONDITION", "notify"),
    ]:
        got, error = await placer.post(method, secret, body)
        assert (got, error["code"], set(error)) == (status, code, {"code", "message"}), error
        assert words in error["message"]
    async with placer.session.get(PREFIX + "Status", headers=bearer(secret)) as answer:
        assert (answer.status, answer.headers["Allow"], (await answer.json())["code"]) == (405, "POST", "UNIMPLEMENTED")


async def test_an_unexpected_error_is_logged_and_not_shown(placer, secret, monkeypatch, caplog):
    monkeypatch.setattr(placer.api.hosts, "info", lambda _: {}["private"])
    status, error = await placer.post("GetInfo", secret)
    assert (status, error["code"]) == (500, "INTERNAL") and "private" not in error["message"]
    assert "KeyError: 'private'" in caplog.text


async def test_a_body_is_read_as_editors_and_shells_save_it(placer, secret):
    for body in (DRY_RUN.encode("utf-8-sig"), DRY_RUN.encode("utf-16"), f"\r\n{DRY_RUN}\r\n", DRY_RUN + " " * 10**4):
        status, grant = await placer.post("Acquire", secret, body)
        assert (status, grant["tags"]) == (200, {"who": "Zoë"})


async def test_only_the_authorization_header_authenticates(placer, secret):
    cookies = {"Cookie": f"token={secret}; authorization=Bearer {secret}"}
    for route in (f"{PREFIX}Status", "/ui/Status"):
        async with placer.session.post(f"{route}?token={secret}&access_token={secret}", headers=cookies) as answer:
            assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    async with placer.session.post(f"{PREFIX}Status", headers=bearer(secret) | {"Origin": "http://other"}) as answer:
        assert answer.status == 200
        assert not {"Set-Cookie", "Access-Control-Allow-Origin"} & set(answer.headers)


async def test_the_audit_log_has_the_clients_address(placer, secret):
    await placer.post("ManageHost", secret, '{"host": "n", "action": "cordon"}')
    assert "from 127.0.0.1" in str(await whole(placer.api.reports.audit(ROOT, 0, "bob", None)))


async def test_without_http_api_the_page_may_only_read(tmp_path):
    async with served(tmp_path, http_api=False) as placer:
        secret, _ = await placer.token()
        audited = await whole(placer.api.reports.audit(ROOT, 0, None, None))
        assert (await placer.session.get("/openapi.json")).status == 404
        for method in METHODS:
            status, error = await placer.post(method.name, secret)
            assert status == 404 and "http_api" in error["message"]
            only_reads = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
            async with placer.session.post(f"/ui/{method.name}", headers=bearer(secret)) as answer:
                assert (answer.status != 403) == only_reads, method.name
        assert (await placer.post("Release", secret, '{"name": "bob"}', "/ui/"))[0] == 403
        assert (await placer.post("Get", secret, '{"name": "bob"}', "/ui/"))[1]["state"] == "pending"
        assert await whole(placer.api.reports.audit(ROOT, 0, None, None)) == audited


async def test_every_file_of_the_page_is_served_and_nothing_else(placer):
    folder = Path(dashboard.__file__).parent
    for path in (*folder.rglob("*.js"), *folder.rglob("*.css"), folder / "index.html"):
        async with placer.session.get(f"/{path.relative_to(folder)}") as answer:
            assert await answer.read() == path.read_bytes()
            assert answer.content_type.startswith("text/") and answer.content_type != "text/plain"
            assert "default-src 'self'" in answer.headers["Content-Security-Policy"]
    assert (await placer.session.get("/__init__.py")).status == 404
    async with placer.session.get("/overview") as answer:
        assert answer.status == 401 and "token" in (await answer.json())["error"]


async def test_a_body_over_the_limit_is_refused_before_it_has_all_come(placer, secret):
    size = http_api.MAX_BODY_BYTES + 1
    declared = head("Status", secret, f"Content-Length: {size}")
    chunked = head("Status", secret, "Transfer-Encoding: chunked") + b"%x\r\n" % (2 * size) + b" " * size
    stranger = head("Status", "guess", "Content-Length: 10")
    for sent, status, code in ((declared, 413, "RESOURCE_E"), (chunked, 413, "RESOURCE_E"), (stranger, 401, "UNAUTH")):
        async with placer.connection() as (reader, writer):
            writer.write(sent)
            said = (await reader.readuntil(b"}")).decode()
            assert said.startswith(f"HTTP/1.1 {status}") and code in said
    assert (await placer.post("WhoAmI", secret, "{}".ljust(http_api.MAX_BODY_BYTES)))[0] == 200


async def test_malformed_http_is_refused_and_not_logged(placer, secret, caplog):
    for sent in (b"hello\r\n\r\n", head("Status", secret, "Content-Length: many")):
        async with placer.connection() as (reader, writer):
            writer.write(sent)
            assert b" 400 " in await reader.readline()
    assert not caplog.records


async def test_a_client_that_sends_its_headers_slowly_is_cut_off(short_timeout, placer):
    async with placer.connection() as (silent, _), placer.connection() as (reader, writer), asyncio.timeout(20):
        writer.write(b"GET / HTTP/1.1\r\nX: ")
        while not (reader.at_eof() or reader.exception()):
            writer.write(b"x")
            await asyncio.sleep(0.05)
        assert await silent.read() == b""


async def test_a_client_that_sends_its_body_slowly_is_told_so(short_timeout, placer, secret):
    async with placer.connection() as (reader, writer):
        writer.write(head("Status", secret, "Content-Length: 2") + b"{")
        said = await reader.readuntil(b"}")
        assert said.startswith(b"HTTP/1.1 408") and b"DEADLINE_EXCEEDED" in said


@pytest.mark.parametrize("method", ["Status", "Watch"])
async def test_a_client_that_does_not_read_is_cut_off(short_timeout, placer, secret, monkeypatch, caplog, method):
    ended = asyncio.Event()

    def endless(*_):
        try:
            while True:
                yield "x" * 2**16
        finally:
            loop.call_soon_threadsafe(ended.set)

    loop = asyncio.get_running_loop()
    monkeypatch.setattr(http_json, "pieces", endless)
    with closing(socket.create_connection(("127.0.0.1", placer.port))) as client:
        client.sendall(head(method, secret))
        await asyncio.wait_for(ended.wait(), 20)
        client.settimeout(20)
        with suppress(ConnectionResetError):
            while await asyncio.to_thread(client.recv, 2**20):
                pass
    assert not caplog.records


async def test_watch_streams_lines_and_ends_when_its_token_is_revoked(short_timeout, placer):
    secret, token_id = await placer.token("viewer")
    async with placer.session.post(PREFIX + "Watch", headers=bearer(secret)) as answer:
        assert answer.content_type == "application/jsonl"
        first = json.loads(await answer.content.readline())
        assert [host["name"] for host in first["snapshot"]["hosts"]] == ["n"]
        await asyncio.sleep(0.5)  # A quiet stream outlasts the time limit for clients.
        await placer.api.grants.acquire(ROOT, raw(name="new", **WAITS))
        assert json.loads(await answer.content.readline())["grant"]["name"] == "new"
        async with placer.session.post(
            PREFIX + "Watch", json={"cursor": first["cursor"]}, headers=bearer(secret)
        ) as on:
            assert json.loads(await on.content.readline())["grant"]["name"] == "new"
        await placer.api.tokens.revoke(ROOT, token_id)
        last = json.loads((await answer.read()).splitlines()[-1])
        assert last["code"] == "UNAUTHENTICATED" and "revoked" in last["message"]


@pytest.mark.parametrize(("method", "body"), [("Wait", b'{"name": "bob"}'), ("Watch", b"{}")])
async def test_a_call_leaves_no_task_behind_when_its_client_hangs_up(placer, secret, method, body):
    before = asyncio.all_tasks()
    async with placer.connection() as (_, writer):
        writer.write(head(method, secret, f"Content-Length: {len(body)}") + body)
        await asyncio.sleep(0.1)
        started = asyncio.all_tasks() - before
    assert started and not (await asyncio.wait(started, timeout=20))[1]


async def test_an_answer_is_the_json_of_what_grpc_sends(placer, secret):
    for rpc, kind in (("ListServices", pb.ServiceList), ("ListBookings", pb.BookingList), ("WhoAmI", pb.Identity)):
        sent = await placer.channel.unary_unary(PREFIX + rpc)(b"", metadata=tuple(bearer(secret).items()))
        expected = MessageToDict(kind.FromString(sent), always_print_fields_with_no_presence=True)
        assert await placer.post(rpc, secret) == (200, expected)


async def test_a_renewed_certificate_is_used_at_once_and_a_broken_one_is_not(tmp_path):
    authority, path = Authority.create(), tmp_path / "placer.pem"
    (tmp_path / "ca.pem").write_text(authority.pem)
    trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    first, second = (authority.issue("placer", 3600, ["127.0.0.1"]) for _ in range(2))
    path.write_text(first.pem)
    async with served(tmp_path, tls=Tls(cert=path)) as placer:
        for text, expected in ((first.pem, first), (second.pem, second), ("half written", second)):
            path.write_text(text)
            reader, writer = await asyncio.open_connection("127.0.0.1", placer.port, ssl=trust)
            with closing(writer):
                assert int(writer.get_extra_info("peercert")["serialNumber"], 16) == expected.serial
                writer.write(head("Status", "guess"))
                assert b" 401 " in await reader.readline()


def test_an_address_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Error, match="dashboard: cannot listen on 127"):
        http_server.bind(f"127.0.0.1:{taken.getsockname()[1]}")
