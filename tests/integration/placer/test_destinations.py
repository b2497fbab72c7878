"""Destinations, with the real Apprise: what the config accepts, and what arrives at an SMTP server and a webhook."""

import io
import logging
import subprocess
import sys
from urllib.parse import unquote

import pytest

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.destinations import Destination
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.spec import files
from tests.support.destinations import smtp_server, unused_port, webhook

BASE = f"broker: {{username: u, password: p}}\ntokens: [{{sha256: {'a' * 64}, user: ann}}]\n"
MARKUP = "<b>x</b> <!channel> @here [a](http://b) *c*"


@pytest.fixture
def log(caplog):
    """All that reaches the root logger, as the placer's log does. `caplog` also listens to loggers that are cut off."""
    caplog.set_level(logging.DEBUG)
    handler = logging.StreamHandler(io.StringIO())
    logging.root.addHandler(handler)
    yield handler.stream
    logging.root.removeHandler(handler)


def to(url):
    return Destination.parse({"on": "requested", "to": url})


def load(folder, text):
    (folder / "placer.yaml").write_text(BASE + text)
    return files.load(PlacerConfig, folder / "placer.yaml")


@pytest.mark.parametrize("on", ["on: [unhealthy, outside]", "'on': Unhealthy, outside", "true: [unhealthy, outside]"])
def test_the_key_on_is_read_however_it_is_written(tmp_path, on):
    config = load(tmp_path, f"notify:\n  - {on}\n    to: json://127.0.0.1/s3cret\n")
    assert config.notify[0].on == ("unhealthy", "outside")
    assert "s3cret" not in repr(config)


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("{on: hostdown, to: 'json://127.0.0.1/s3cret'}", "did you mean host_down"),
        ("{on: [], to: 'json://127.0.0.1/s3cret'}", "at least 1"),
        ("{on: outside, to: s3cret@example.org}", "must be an Apprise URL"),
        ("{on: outside, to: 'nosuch://s3cret'}", "not a URL that Apprise accepts"),
        ("{on: outside, to: json://127.0.0.1/a,s3cret}", "put it in quotes"),
        ("{on: outside, to: 'json://127.0.0.1/s3cret/{user}'}", "only `requested` fills in"),
        ("{on: requested, to: 'json://a:s3cret@{user}.localhost'}", "in its host"),
        ("{on: requested, to: 'json://127.0.0.1/s3cret/{name}'}", "no placeholder but"),
        ("'json://127.0.0.1/s3cret'", "must be a mapping"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line_and_without_its_url(tmp_path, log, entry, problem):
    with pytest.raises(BadInput, match=rf"placer.yaml:4: notify\[0\].*{problem}") as error:
        load(tmp_path, f"notify:\n  - {entry}\n")
    assert "s3cret" not in str(error.value) + log.getvalue()


def test_a_placer_without_notify_does_not_import_apprise(tmp_path):
    load(tmp_path, "")
    script = (
        "import pathlib, sys; from gpuslice_placer import daemon;"
        "daemon.main(pathlib.Path(sys.argv[1]), check=True); assert 'apprise' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "placer.yaml"], check=True)


def test_a_name_is_the_whole_local_part_of_one_address_or_is_refused():
    plain = ["ann", "Ann.Lee-2", "_svc", "1000", "a_", "a-"]
    with smtp_server() as mailbox:
        for user in plain:
            assert to(mailbox.url).send(user, "s", "b") is None
        for user in ["a,b", "a@b.org", "a/b", "..", "a b", "a&cc=b", "a%2Cb", "a+b", '"a"', "a\n", "josé", "a#", ""]:
            assert "cannot stand for {user}" in to(mailbox.url).send(user, "s", "b")
    assert [recipients for recipients, _ in mailbox.mails] == [[f"{user}@example.org"] for user in plain]


def test_text_stays_text_in_a_mail():
    with smtp_server() as mailbox:
        assert to(mailbox.url).send("ann", "é\r\nBcc: b@example.org =?utf-8?q?x?=", f"é {MARKUP}\n.\nmore") is None
        assert to(f"{mailbox.url}&format=html").send("ann", "s", MARKUP) is None
    (recipients, plain), (_, html) = mailbox.mails
    assert (recipients, plain["Bcc"]) == (["ann@example.org"], None)
    assert plain["Subject"] == "é Bcc: b@example.org = ?utf-8?q?x?="
    assert plain.get_content_type() == "text/plain"
    assert plain.get_content().splitlines() == [f"é {MARKUP}", ".", "more"]
    assert "&lt;b&gt;x" in html.get_body(["html"]).get_content()


def test_text_stays_text_in_a_webhook_and_in_a_chat():
    with webhook() as hook:
        for url in (hook.url, f"{hook.url}?format=markdown", f"mmost://{hook.address}/token"):
            assert to(url).send("ann", "s", MARKUP) is None
    plain, markdown, chat = hook.posts
    assert plain["message"] == MARKUP
    assert r"\[a\]\(http" in markdown["message"]
    assert [syntax for syntax in ("<!channel>", "@here", "](", "://") if syntax in chat["text"]] == []
    assert MARKUP in chat["text"].replace("\u200b", "")


def test_a_failure_is_named_without_the_url(log):
    with webhook() as hook:
        hook.status = 403
        assert to(hook.url).send("ann", "s", "b") == "the server answered with HTTP status 403"
    port = unused_port()
    for url in (f"json://127.0.0.1:{port}/s3cret", f"mailto://a:s3cret@127.0.0.1:{port}?from=a@example.org"):
        assert to(url).send("ann", "s", "b") == "the connection was refused"
    assert "s3cret" not in log.getvalue()


def test_a_name_with_a_domain_gets_mail_only_at_that_domain_and_is_whole_in_a_webhook():
    with smtp_server() as mailbox, webhook() as hook:
        assert to(mailbox.url).send("ann@EXAMPLE.org", "s", "b") is None
        for user in ["ann@example", "ann@corp.example", "ann@example.org,b", "ann@", "@example.org", "a@b@example.org"]:
            assert "cannot stand for {user}" in to(mailbox.url).send(user, "s", "b")
        assert to(mailbox.url.removesuffix("@example.org")).refusal("ann@example.org")
        assert to(hook.url + "/{user}").send("ann@corp.example", "s", "b") is None
    assert [recipients for recipients, _ in mailbox.mails] == [["ann@example.org"]]
    assert [unquote(post["path"]) for post in hook.posts] == ["/s3cret/ann@corp.example"]
