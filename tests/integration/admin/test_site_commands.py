"""init, enroll, cert and install, on folders."""

import json
import subprocess

import pytest
from cryptography import x509

from gpuslice_agent.config import AgentConfig
from gpuslice_placer.config import PlacerConfig
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.spec import files
from testkit.site import cli


def tree(folder):
    return {path: (path.read_bytes(), path.stat().st_mode) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def control(tmp_path):
    cli("init", "--dir", folder := tmp_path / "control/etc/gpuslice", "--name", "ctl.example,fd00::1")
    return folder


def test_init_never_replaces_a_ca(control):
    before = tree(control)
    assert "set up already" in cli("init", "--dir", control, code=3).stderr
    assert tree(control) == before


def test_init_keeps_an_earlier_configs_queues_tokens_and_comments(tmp_path):
    old = "broker: {username: u, password: p}\n# ours\nqueues: {a: {quota: 2}}\ntokens:\n  - {sha256: %s, user: bob}\n"
    (tmp_path / "placer.yaml").write_text(old % ("a" * 64))
    cli("init", "--dir", tmp_path, "--name", "ctl")
    config = files.load(PlacerConfig, tmp_path / "placer.yaml")
    assert ([token.role for token in config.tokens], list(config.queues)) == (["user", "admin"], ["a"])
    assert (config.broker.address, config.tls.cert) == (("ctl:8883",), tmp_path / "placer.pem")
    assert config.http_api
    assert "# ours" in (tmp_path / "placer.yaml").read_text()
    assert (tmp_path / "placer.yaml.before-init").read_text() == old % ("a" * 64)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["enroll", "gpuslice:placer"], 2, "not a host name"),
        (["enroll", "+"], 2, "not a host name"),
        (["enroll", "n" * 60], 2, "too long"),
        (["enroll", "n", "--name", "a b"], 2, "not a host name or an IP address"),
        (["enroll", "n", "--placer"], 3, "needs PostgreSQL"),
        (["enroll", "n", "-o", "/"], 2, "must be a file"),
        (["cert", "renew", "n"], 2, "not enrolled"),
        (["cert", "revoke", "n"], 2, "no other host"),
    ],
)
def test_a_wrong_command_changes_nothing(control, arguments, code, words):
    before = tree(control)
    assert words in cli(*arguments, "--dir", control, code=code).stderr
    assert tree(control) == before


def test_an_agent_is_installed_into_an_image_and_again_without_losing_its_settings(control, tmp_path):
    root, bundle = tmp_path / "image", tmp_path / "n.bundle"
    config, install = root / "etc/gpuslice/agent.yaml", ("install", "agent", "--root", root, "--no-start")
    cli("enroll", "007", "--dir", control, "-o", bundle)
    assert "gpuslice enroll" in cli(*install, code=2).stderr
    assert "install agent" in cli("install", "placer", "--root", root, "--bundle", bundle, code=2).stderr
    assert f"would write {config}" in cli(*install, "--bundle", bundle, "--dry-run").stdout
    assert not root.exists()
    cli(*install, "--bundle", bundle)
    config.write_text(config.read_text() + "labels: {rack: 1.10}  # as typed\n")
    before = tree(root)
    assert (cli(*install, "--bundle", bundle).stdout, tree(root)) == ("All is in place.\n", before)
    cli("cert", "renew", "--dir", control, "--name", "other.example")
    cli("cert", "renew", "007", "--dir", control, "-o", bundle)
    cli(*install, "--bundle", bundle)
    loaded = files.load(AgentConfig, config)
    assert (loaded.host, loaded.labels, loaded.broker.address) == ("007", {"rack": "1.10"}, ("other.example:8883",))
    certificate = x509.load_pem_x509_certificate((control / "broker.pem").read_bytes())
    assert (
        x509.DNSName("ctl.example") in certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    )
    assert (bundle.stat().st_mode & 0o777, config.stat().st_mode & 0o777) == (0o600, 0o600)
    cli("cert", "revoke", "007", "--dir", control)
    assert [
        bool(each["revoked_at"]) for each in json.loads(cli("cert", "list", "--dir", control, "--json").stdout)
    ] == [False, True]
    log = [json.loads(line)["action"] for line in (control / "pki/audit.jsonl").read_text().splitlines()]
    assert log == ["init", "enroll", "cert renew", "cert renew", "cert revoke"]


@pytest.mark.root
@pytest.mark.systemd
def test_a_placer_is_installed_into_an_image_with_users_that_own_only_their_secrets(control):
    root = control.parents[1]
    cli("install", "placer", "--root", root)
    cli("cert", "renew", "--dir", control)
    users = {line.split(":")[0]: int(line.split(":")[2]) for line in (root / "etc/passwd").read_text().splitlines()}
    owners = {path.name: path.stat().st_uid for path in control.iterdir() if path.stat().st_uid}
    assert owners == {
        "placer.yaml": users["gpuslice"],
        "placer.pem": users["gpuslice"],
        "broker.pem": users["gpuslice-broker"],
        "mosquitto.acl": users["gpuslice-broker"],
    }
    subprocess.run(["systemctl", f"--root={root}", "-q", "is-enabled", "gpuslice-placer"], check=True)


@pytest.mark.parametrize(
    ("model", "line", "words"),
    [
        (AgentConfig, "metrics: 0.0.0.0:9412", "not on loopback"),
        (AgentConfig, f"metrics_tokens: {'a' * 64}", "need the certificate"),
        (PlacerConfig, "database: mysql://ann:hunter2@db/x", "must be a URL that begins with postgresql://"),
    ],
)
def test_an_unsafe_config_is_refused_without_showing_its_secrets(tmp_path, model, line, words):
    tokens = f"tokens: [{{sha256: {'a' * 64}, user: u}}]" * (model is PlacerConfig)
    (path := tmp_path / "config").write_text(f"broker: {{username: u, password: hunter2}}\n{line}\n{tokens}")
    with pytest.raises(BadInput, match=words) as refusal:
        files.load(model, path)
    assert "hunter2" not in str(refusal.value)


def test_a_bundle_of_another_host_or_cluster_needs_force(control, tmp_path):
    cli("init", "--dir", other := tmp_path / "other")
    install = "install", "agent", "--root", tmp_path / "image", "--no-start", "--bundle", tmp_path / "bundle"
    for host, folder, words in (("a", control, ""), ("b", control, "this host is a"), ("b", other, "another CA")):
        cli("enroll", host, "--dir", folder, "-o", tmp_path / "bundle")
        assert words in cli(*install, code=3 * bool(words)).stderr
        cli(*install, "--force")


def test_a_damaged_ca_is_named(control):
    (control / "pki/ca.key").write_text("junk")
    assert "ca.key is damaged" in cli("cert", "list", "--dir", control, code=1).stderr


def test_several_hosts_are_enrolled_at_once(control, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("enroll", "a", "b", "--dir", control)
    assert [json.loads(path.read_text())["host"] for path in sorted(tmp_path.glob("*.bundle"))] == ["a", "b"]
