"""Who may use a queue, and which queue takes a request that names none."""

import pytest

from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.permissions import Caller, Permits
from gpuslice_shared.base.errors import BadInput, Denied
from gpuslice_shared.spec.request import Request

QUEUES = {
    "lab": {"groups": "lab"},
    "vision": {"parent": "lab", "groups": ["vision"], "users": ["guest", "vic"]},
    "scratch": {"parent": "vision"},
    "speech": {"groups": "speech, audio", "users": "sue"},
    "open": {},
    "closed": {"users": []},
}


def queue_for(user="ann", groups=(), *, role="user", bound=(), queues=QUEUES, owner=None, **fields):
    caller = Caller(user, role, Permits(queues=bound), "", groups=None if groups is None else frozenset(groups))
    try:
        return caller.permitted(Request.parse(fields), SchedulerConfig.parse({"queues": queues}), owner).queue
    except Denied as error:
        return str(error)


@pytest.mark.parametrize(
    ("user", "groups", "usable"),
    [
        ("ann", [], ""),
        ("ann", None, ""),
        ("ann", ["lab"], "lab"),
        ("ann", ["lab", "vision"], "lab vision scratch"),
        ("ann", ["vision"], ""),
        ("guest", [], ""),
        ("vic", ["lab"], "lab vision scratch"),
        ("sue", None, "speech"),
        ("speech", ["sue", "Audio"], ""),
    ],
)
def test_a_caller_must_be_named_by_each_queue_on_the_path_that_has_members(user, groups, usable):
    allowed = {queue for queue in (*QUEUES, "default") if queue_for(user, groups, queue=queue) == queue}
    assert allowed == {*usable.split(), "open", "default"}


def test_a_refusal_says_whom_the_queue_is_for_and_what_would_work():
    assert queue_for(groups=["lab"], queue="scratch") == (
        "queue: ann may not use scratch, since vision, above it, is only for group vision and users guest, vic; "
        "`--queue` can name lab, open, default"
    )
    assert "may need an upgrade" in queue_for(groups=None, queue="speech")
    assert queue_for(queues={"default": {"users": []}}).endswith("only for admins; ask an admin for a queue")


def test_the_bounds_of_a_token_admit_nobody_and_an_admin_is_exempt():
    assert "only for group lab" in queue_for(bound=["lab"])
    assert "may use only open" in queue_for(groups=["lab"], bound=["open"], queue="lab")
    assert queue_for(role="admin", queue="closed") == "closed"


def test_a_request_without_a_queue_goes_to_the_one_of_its_caller():
    assert queue_for() == queue_for(role="admin") == queue_for(bound=["open", "default"]) == "default"
    assert queue_for(groups=["audio"]) == queue_for(groups=["audio"], **{"class": "batch"}) == "speech"
    assert queue_for(groups=["audio"], queue="default") == "default"
    assert queue_for(groups=["lab", "vision"]) == "vision"
    assert queue_for(bound=["open"]) == "open"
    assert queue_for(groups=["lab", "audio"], bound=["speech", "open"]) == "speech"
    assert queue_for(groups=["lab"], queues=QUEUES | {"default": {"groups": "lab"}}) == "lab"
    assert "several queues: lab, speech; name one with `--queue`" in queue_for(groups=["lab", "audio"])
    assert "several queues: a, b" in queue_for(bound=["a", "b"], queues={"a": {}, "b": {}})


def test_a_scheduler_has_its_users_names_and_its_own_groups():
    assert queue_for("slurm", role="scheduler", owner="sue") == queue_for(role="admin", owner="sue") == "speech"
    assert "ann may not use speech" in queue_for("sue", role="scheduler", owner="ann", queue="speech")
    assert queue_for("slurm", ["lab"], role="scheduler", owner="ann") == "lab"


@pytest.mark.parametrize(("default", "warns"), [({}, True), ({"limit": 1}, False), ({"users": []}, False)])
def test_the_placer_warns_if_any_local_user_can_borrow_the_whole_fleet(default, warns):
    tokens = [{"sha256": "0" * 64, "user": "root"}]
    broker = {"address": "127.0.0.1:1883", "username": "placer", "password": "secret"}
    settings = {"broker": broker, "tokens": tokens, "local_users": {}}
    config = PlacerConfig.parse(settings | {"queues": QUEUES | {"default": default}})
    assert any("may borrow every free GPU" in warning for warning in config.warnings()) == warns


@pytest.mark.parametrize("key", ["users", "groups"])
def test_a_list_of_members_with_no_value_does_not_open_the_queue(key):
    with pytest.raises(BadInput, match=rf"queues.lab.{key}: has no value; write \[\] for nobody"):
        SchedulerConfig.parse({"queues": {"lab": {key: None}}})
    config = SchedulerConfig.parse({"queues": {"lab": {"users": "ann", "groups": "lab", key: None}}})
    assert config.queues["lab"].has_members
