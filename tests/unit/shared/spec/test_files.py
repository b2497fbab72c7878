"""Reading files as people save them, and the errors for bad ones."""

import json
import re
from importlib import import_module

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from gpuslice import _config
from gpuslice._messages import request_message
from gpuslice_agent.config import AgentConfig
from gpuslice_cli.formats.json_schema import KINDS, schema_of
from gpuslice_placer.config import PlacerConfig
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.spec import files
from gpuslice_shared.spec.request import Request
from gpuslice_sim.fleet import Fleet
from testkit.paths import REPOSITORY

CLEAN = "hosts:\n  - name: n\n    gpu: H100-80GB\n    gpus: 2\n    labels: {os: 1.10, ib: true}\n"
EXAMPLES = REPOSITORY / "examples"
BROKER = "broker: {username: u, password: hunter2}\n"


def load(tmp_path, content, model=Fleet):
    (tmp_path / "f.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.load(model, tmp_path / "f.yaml")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN + "---\n",
        CLEAN.replace("\n", "\r\n"),
        "---\n# ours\n" + CLEAN.replace("H100-80GB", "h100-80gb  # new") + "    topology:\n\n",
        '{"hosts": [{"name": "n", "gpu": "H100-80GB", "gpus": 2, "labels": {"os": "1.10", "ib": "true"}}]}',
        "hosts:\n  - <<: {gpu: H100-80GB, gpus: 2}\n    name: n\n    labels: {os: 1.10, ib: true}",
        "x-usual: &usual {gpu: H100-80GB, gpus: 2}\nhosts: {<<: *usual, name: n, labels: {os: 1.10, ib: true}}",
    ],
)
def test_a_file_as_people_save_it_is_the_clean_one(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)
    assert load(tmp_path, saved).hosts[0].labels == {"os": "1.10", "ib": "true"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "    cpu: 4\n", "f.yaml:6: hosts[0].cpu: no such field; did you mean cpus?"),
        (CLEAN + "    gpus: 4\n", 'f.yaml:6: found duplicate key "gpus"; keep one of the two'),
        (CLEAN + "policy: bestfit\n", "did you mean best-fit?"),
        (CLEAN + "    GPUS: 4\n", "did you mean gpus?"),
        (
            CLEAN + "    memory: 512\n",
            "f.yaml:6: hosts[0].memory: '512' needs a unit; write 512GiB or 512MiB",
        ),
        (CLEAN.replace("H100-80GB", "H100"), "f.yaml:3: hosts[0].gpu: 'H100' is not one of A30,"),
        (CLEAN.replace("H100-80GB", "{model: T4}"), "f.yaml:3: hosts[0].gpu.memory: is required"),
        (CLEAN + "    topology: {links: [[X, NV2]]}\n", "f.yaml:6: hosts[0].topology.links: must be a square"),
        (CLEAN + CLEAN[7:], "two hosts are named n"),
        (CLEAN + "queues:\n  a: {quota: 1}\n  b: {parent: A}\n", "f.yaml:8: queues.b.parent: no queue is named 'A'"),
        (CLEAN.replace("  - ", "\t- "), "f.yaml:2: found character '\\t'"),
        (("# café\n" + CLEAN).encode("latin-1"), "not UTF-8"),
        ("", "it is empty"),
        (CLEAN + "---\n" + CLEAN, "several documents"),
        (CLEAN + "[a]: b", "no such field"),
    ],
)
def test_a_wrong_file_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(BadInput) as caught:
        load(tmp_path, content)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "line", ["listen: 0.0.0.0:7411", "listen: '[::]:7411'", "metrics: 192.0.2.1:9000", "listen: example:1"]
)
def test_nothing_listens_beyond_loopback(tmp_path, line):
    with pytest.raises(BadInput, match="not on loopback"):
        load(tmp_path, f"{BROKER}tokens: [{{sha256: {'a' * 64}, user: u}}]\n{line}", PlacerConfig)


def test_a_client_needs_a_placer_unless_it_has_via(tmp_path):
    (path := tmp_path / "client.yaml").write_text("via: ann@gpu1\n")
    assert _config.load(path).via == "ann@gpu1" and fits("client", path.read_text())
    path.write_text("token: x\n")
    assert not fits("client", path.read_text())
    with pytest.raises(BadInput, match="placer: is required"):
        _config.load(path)


def test_the_daemons_need_a_login_and_a_token(tmp_path):
    with pytest.raises(BadInput, match=r"broker\.password: is required"):
        load(tmp_path, "broker: {username: u}", AgentConfig)
    with pytest.raises(BadInput, match="tokens: is required"):
        load(tmp_path, BROKER, PlacerConfig)
    assert "hunter2" not in repr(load(tmp_path, BROKER, AgentConfig))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_load(path):
    kind = {"vllm": "service", "vllm-pipeline": "service", "teams": "fleet"}.get(
        path.stem, path.stem if path.stem in KINDS else "request"
    )
    module, _, name = KINDS[kind].partition(":")
    assert files.load(getattr(import_module(module), name), path) if module else _config.load(path)
    assert fits(kind, path.read_text())


def fits(kind, text):
    Draft202012Validator.check_schema(schema := schema_of(kind))
    return Draft202012Validator(schema).is_valid(json.loads(json.dumps(YAML(typ="safe").load(text))))


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("fraction: 25%", "fraction", 0.25),
        ("fraction: 1/4", "fraction", 0.25),
        ("fraction: 12.5 %", "fraction", 0.125),
        ("compute: 1/3", "compute", 33),
        ("compute: 30%", "compute", 30),
        ("memory: 10 gib", "memory", 10240),
        ("time_limit: 1 hour 30 MIN", "time_limit", 5400),
        ("isolation: MIG", "isolation", "mig"),
        ("models: H100", "models", ("H100",)),
        ("wait: Yes", "wait", True),
        ("labels: {os: 1.10}", "labels", {"os": "1.10"}),
    ],
)
def test_values_as_people_write_them_load_and_fit_the_schema(tmp_path, text, field, value):
    assert getattr(load(tmp_path, text, Request), field) == value
    assert fits("request", text)


@pytest.mark.parametrize(
    ("text", "message", "seen_by_editors"),
    [
        ("fraction: 25", "did you mean 25%?", False),
        ("compute: 0.25", "did you mean 25%?", False),
        ("fraction: 1/0", "is not a share", False),
        ("memory: 25%", "is a `fraction`", True),
        ("memory: 10", "write 10GiB or 10MiB", True),
        ("time_limit: 30", "write 30s, 30m or 30h", True),
        ("time-limit: 1h", "did you mean time_limit?", True),
        ("isolation: exlusive", "did you mean exclusive?", True),
    ],
)
def test_an_ambiguous_value_gets_its_line_and_the_likely_fix(tmp_path, text, message, seen_by_editors):
    with pytest.raises(BadInput, match=rf"f\.yaml:2: .*{re.escape(message)}"):
        load(tmp_path, f"name: a\n{text}", Request)
    assert not (seen_by_editors and fits("request", text))


def test_the_client_takes_shares_as_text_and_names_a_line_of_its_config(tmp_path):
    message = request_message({"fraction": "1/4", "compute": "30%"})
    assert (message.fraction, message.compute) == (0.25, 30)
    (path := tmp_path / "client.yaml").write_text("placer: a:1\ntokn: x\n")
    with pytest.raises(BadInput, match=r"client\.yaml:2: tokn: no such field; did you mean token"):
        _config.load(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x-b: &b {gpus: 2}\n<<: *b\nmemory: 1GiB\nmemory: 7GiB\n", ':4: found duplicate key "memory"; keep one'),
        ("gpus: 2\nmemory:\xa01GiB\nwait: true\n", ":2: it has a no-break space"),
        ("gpus: 1/4\n", ":1: gpus: must be a whole number; a share of one GPU is a `fraction`"),
    ],
)
def test_a_slip_in_a_request_is_told_with_its_line_and_fix(tmp_path, text, words):
    (path := tmp_path / "r.yaml").write_text(text)
    with pytest.raises(BadInput, match=words):
        files.load(Request, path)


def test_merged_keys_may_be_overridden_and_shares_may_have_a_sign(tmp_path):
    text = "x-a: &a {gpus: 2}\nx-b: &b {<<: *a, gpus: 3}\n<<: *b\ngpus: 4\nfraction: +0.5\n"
    (path := tmp_path / "r.yaml").write_text(text)
    assert files.load(Request, path) == Request(gpus=4, fraction=0.5)


def test_a_placers_config_refuses_months_and_doubts_a_misspelt_queue():
    base = {"broker": {"username": "u", "password": "p"}, "tokens": {"sha256": "a" * 64, "user": "u"}}
    with pytest.raises(BadInput, match="history: 6M may mean months or minutes; write 180d or 6min"):
        PlacerConfig.parse(base | {"history": "6M"})
    with pytest.raises(BadInput, match="put a space after the colon"):
        PlacerConfig.parse(base | {"queues": {"a": {"quota:8": None}}})
    queues = {"vision": {"quota": 8, "limit": 4, "release_idle_after": "off"}}
    bound, limit = PlacerConfig.parse(base | {"queues": queues, "local_users": {"queues": "visoin"}}).warnings()
    assert bound.endswith("did you mean vision?") and limit == "queue vision has a limit below its quota"


def test_the_clients_schema_has_every_key_that_its_loader_takes():
    assert set(schema_of("client")["properties"]) == set(_config._KEYS)
