"""`gpuslice dashboard`, from the command to the signed-in page."""

import json
import os
import shutil
import socket
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from gpuslice import Client, Denied
from gpuslice_shared.base.users import user_name
from gpuslice_shared.base.yaml_files import read_mapping
from testkit.browser import new_page
from testkit.cluster import Cluster
from testkit.waiting import until
from tests.support.dashboard import assert_accessible

pytestmark = pytest.mark.browser
ME = user_name(os.geteuid())
FLEET = {"hosts": [{"name": "lab", "gpu": "H100-80GB", "gpus": 1}], "local_users": {}}
NGINX = """daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log access.log;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{ listen 127.0.0.1:{port}; location /gpus/ {{ proxy_pass http://{placer}/; }} }}
}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("up"), FLEET) as cluster:
        yield cluster


def client_with(cluster, token):
    return Client(address=read_mapping(cluster.config)["placer"], token=token)


def test_a_local_user_signs_in_once_without_a_token_and_out_of_every_tab(cluster, browser):
    config = cluster.folder / "local.yaml"
    config.write_text(json.dumps({key: value for key, value in read_mapping(cluster.config).items() if key != "token"}))
    done = cluster.cli("dashboard", env=cluster.env | {"GPUSLICE_CONFIG": str(config)})
    (link,) = done.stdout.splitlines()
    assert "works once, within 5 minutes" in done.stderr
    with browser.new_context() as context, new_page(browser) as stranger:
        first, second = context.new_page(), context.new_page()
        first.goto(link)
        expect(first.locator(".caller")).to_contain_text(f"{ME} user")
        expect(first.locator("main")).to_contain_text("lab")
        assert "code" not in first.url and context.cookies() == []
        for address in (first.url, link):
            second.goto("about:blank")
            second.goto(address)
            expect(second.locator(".caller")).to_contain_text(f"{ME} user")

        stranger.goto(link)
        expect(stranger.locator("#problem")).to_contain_text("has been used or has expired")
        assert_accessible(stranger)

        (session,) = first.evaluate("Object.values(localStorage)")
        with client_with(cluster, session) as client:
            assert client.whoami().host == "lab"
            with first.expect_response("**/ui/sign-out"):
                first.get_by_role("button", name="Sign out").click()
            with pytest.raises(Denied, match="session has ended"):
                client.whoami()
        expect(second.locator("#login")).to_be_visible()
        assert first.evaluate("localStorage.length + sessionStorage.length") == 0


def test_a_link_replaces_the_tabs_token_and_its_session_ends_with_its_own_token(cluster, page):
    new = cluster.client.create_token("ann")
    with client_with(cluster, new.secret) as client:
        link = client.sign_in_link().url
    page.goto(f"{link.partition('#')[0]}#token={cluster.client.create_token('wall', role='viewer').secret}")
    expect(page.locator(".caller")).to_contain_text("wall viewer")
    page.goto(link)
    expect(page.locator(".caller")).to_contain_text("ann user")
    page.reload()
    expect(page.locator(".caller")).to_contain_text("ann user")
    cluster.client.revoke_token(new.token.id)
    expect(page.locator("#problem")).to_contain_text("no longer valid")
    assert page.evaluate("localStorage.length") == 0


def test_the_link_has_the_name_by_which_the_client_reaches_the_placer(cluster):
    config = read_mapping(cluster.config)
    with Client(address=config["placer"].replace("127.0.0.1", "localhost"), token=config["token"]) as client:
        port = urlsplit((cluster.folder / "run/dashboard.url").read_text().strip()).port
        assert client.sign_in_link().url.startswith(f"http://localhost:{port}/#code=")


@pytest.mark.nginx
def test_the_link_works_under_a_proxys_path_and_leaves_no_secret_in_its_log(cluster, page, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    placer = read_mapping(cluster.folder / "placer.yaml")["dashboard"]
    (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, placer=placer))
    nginx = shutil.which("nginx") or "/usr/sbin/nginx"
    cluster.spawn(nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")
    cluster.configure(dashboard_url=f"http://127.0.0.1:{port}/gpus", http_api=False)
    until((tmp_path / "nginx.pid").exists)
    base, _, code = cluster.json("dashboard")["url"].partition("#code=")
    assert base == f"http://127.0.0.1:{port}/gpus/"
    page.goto(f"{base}#code={code}")
    expect(page.locator("main")).to_contain_text("lab")
    log = (tmp_path / "access.log").read_text()
    assert "/gpus/ui/sign-in" in log and code not in log
