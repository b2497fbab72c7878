"""The engine after restarts, silent hosts and unexpected reports."""

import pytest

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.handlers import grants as operations
from gpuslice_placer.engine.handlers import hosts, recovery
from gpuslice_shared.protocol.messages import DeviceSpec, Extension, Instance, Notice, Process, SlotSpec, SlotStatus
from gpuslice_shared.spec.request import Update
from tests.support.offline import Bench, device, node, outcome, places

DAY = 86_400


def ready(grant, **fields):
    return tuple(
        SlotStatus(id=slot.id, state="ready", uuids=tuple(d.gpu for d in slot.devices), **fields)
        for slot in grant.slots
    )


def started(bench, name, uptime, **fields):
    bench.report("n", slots=ready(bench.submit(name, **fields)), uptime=uptime)
    return bench[name]


def restart(bench, now, grants=None):
    records = {name: host.record for name, host in bench.state.hosts.items()}
    grants = list(bench.state.grants.values()) if grants is None else grants
    bench.engine = Engine("1", now)
    bench.state = bench.engine.state
    recovery.load(bench.engine, records, grants)


@pytest.mark.parametrize("jump", [0, DAY, -DAY])
def test_a_clock_that_was_set_between_two_runs_moves_no_time_limit(jump):
    bench = Bench(node(1))
    bench.engine.advance(10 * DAY)
    grant = started(bench, "a", uptime=50, time_limit="1h")
    bench.engine.advance(10 * DAY + 100)
    bench.submit("first", wait=True)
    now = 10 * DAY + 600 + jump
    restart(bench, now)
    bench.engine.advance(now + 1)
    bench.submit("second", wait=True)
    assert bench["first"].created_at < bench["second"].created_at
    for seconds, state in ((1, "active"), (2, "active"), (2999, "active"), (3001, "draining")):
        bench.engine.advance(now + seconds)
        bench.report("n", slots=ready(grant), uptime=650 + seconds)
        assert bench["a"].state == state


def test_a_time_limit_that_was_raised_after_the_backup_still_holds():
    bench = Bench(node(1))
    backup = started(bench, "a", uptime=0, time_limit="1h")
    raised = operations.update(bench.engine, backup, Update.parse({"time_limit": "1d"}), may_delay=True)
    restart(bench, 7200, [backup])
    for now, state in ((7200, "active"), (7205, "active"), (DAY - 1, "active"), (DAY, "draining")):
        bench.engine.advance(now)
        bench.report("n", slots=ready(backup, extension=Extension(revision=raised.revision, time_limit=DAY)))
        assert bench["a"].state == state


def test_what_a_backup_shows_as_preparing_is_not_ended_for_its_hosts_silence():
    bench = Bench(node(1))
    grant = bench.submit("a")
    restart(bench, 0)
    bench.engine.advance(60)
    hosts.mark_silent(bench.engine, 20)
    bench.report("n", slots=ready(grant))
    assert (bench["a"].state, bench["a"].slots[0].id) == ("active", grant.slots[0].id)


@pytest.mark.parametrize("is_from_backup", [False, True])
def test_a_start_that_could_not_be_stored_leaves_a_backups_grant_unverified(is_from_backup):
    bench = Bench(node(1))
    grant = bench.submit("a")
    if is_from_backup:
        restart(bench, 0)
    bench.engine.take_changes()
    bench.report("n", slots=ready(grant))
    bench.engine.undo(bench.engine.take_changes())
    hosts.mark_down(bench.engine, bench.state.hosts["n"])
    assert bench["a"].slots == (grant.slots if is_from_backup else ())


def test_a_loss_that_could_not_be_stored_leaves_a_backups_time_limit_unenforced():
    bench = Bench(node(1))
    backup = started(bench, "a", uptime=0, time_limit="1h")
    restart(bench, 7200)
    hosts.remove(bench.engine, "n")
    bench.engine.undo(bench.engine.take_changes())
    bench.engine.advance(7201)
    bench.report("n", slots=ready(backup, extension=Extension(revision=1, time_limit=DAY)))
    assert (bench["a"].state, bench["a"].request.time_limit) == ("active", DAY)


def test_an_extension_that_could_not_be_stored_leaves_the_old_time_limit_in_force():
    bench = Bench(node(1))
    grant = started(bench, "a", uptime=0, time_limit="1h")
    bench.engine.take_changes()
    operations.update(bench.engine, grant, Update.parse({"time_limit": "1d"}), may_delay=True)
    bench.engine.undo(bench.engine.take_changes())
    bench.engine.advance(3600)
    assert bench["a"].outcome == "expired"


def test_a_host_gets_no_work_until_all_that_it_runs_is_booked():
    bench = Bench(node(1))
    uuid = bench.state.hosts["n"].gpus[0].uuid
    restart(bench, 0)
    bench.submit("waiter", wait=True)
    unknown = SlotStatus(id="old-1", state="ready", uuids=(uuid,))
    bench.report("n", slots=(unknown,))
    assert not bench.state.hosts["n"].up
    spec = SlotSpec(id="old-1", user="bob", devices=(DeviceSpec(gpu=uuid, isolation="exclusive", memory_mib=1),))
    bench.report("n", slots=(unknown.model_copy(update={"spec": spec}),))
    assert (bench.state.hosts["n"].up, outcome(bench["waiter"])) == (True, "pending/capacity")


@pytest.mark.parametrize(("lost_after", "state"), [(None, "active"), (600, "lost")])
def test_a_silent_hosts_grants_are_lost_only_by_the_optional_time_out(lost_after, state):
    bench = Bench(node(1))
    bench.acquire("a")
    bench.engine.timers.add_outage(DAY)
    for now, expected in ((DAY + 599, "active"), (DAY + 601, state)):
        bench.engine.advance(now)
        hosts.mark_silent(bench.engine, 20, lost_after)
        bench.reconcile()
        assert bench["a"].state == expected


def test_a_grant_whose_run_is_gone_ends_at_once():
    bench = Bench(node(1))
    bench.report("n", slots=ready(bench.acquire("a", ttl="1h"), deserted=True))
    bench.reconcile()
    assert outcome(bench["a"]) == "expired/expired"


@pytest.mark.parametrize("code", [0, 7])
def test_a_grant_whose_run_left_an_exit_code_with_the_agent_is_released_with_it(code):
    bench = Bench(node(1))
    grant = bench.acquire("a", ttl="1h")
    bench.report("n", slots=ready(grant, attended=True, exit_code=code))
    assert bench["a"].state == "active"
    bench.report("n", slots=ready(grant, deserted=True, exit_code=code))
    bench.reconcile()
    assert (outcome(bench["a"]), bench["a"].exit_code) == ("released", code)


@pytest.mark.parametrize(
    ("codes", "state", "code"), [((0, 0), "released", 0), ((None, 3), "released", 3), ((0, None), "expired", None)]
)
def test_a_gang_that_is_not_renewed_ends_as_its_members_commands_did(codes, state, code):
    bench = Bench(node(2))
    statuses = ready(bench.acquire("a", members=2, ttl="30s"))
    exits = zip(statuses, codes, strict=True)
    bench.report("n", slots=tuple(status.model_copy(update={"exit_code": each}) for status, each in exits))
    bench.at(31)
    assert (bench["a"].state, bench["a"].exit_code) == (state, code)


def test_a_notice_reaches_a_gang_once_however_often_it_is_repeated():
    bench = Bench(node(2))
    gang, _ = bench.acquire("gang", members=2, memory="1GiB"), bench.acquire("other", memory="1GiB")
    ids = (*(slot.id for slot in gang.slots), "unknown")
    notices = tuple(Notice(number=n, slots=ids, code="unhealthy", message=f"m{n}") for n in range(1, 21))
    for count in (2, 2, 3):
        bench.report("n", notices=notices[:count])
        assert [notice["message"] for notice in bench.view("gang")["notices"]] == ["m1", "m2", "m3"][:count]
    bench.report("n", notices=notices)
    assert (len(bench["gang"].notices), bench["other"].notices) == (16, ())


def test_a_device_shows_what_its_agent_last_said_enforces_it():
    bench = Bench(node(1))
    grant = bench.submit("a", memory="1GiB")
    for said, shown in (((), None), (("watch",), "watch"), (("driver",), "driver")):
        bench.report("n", slots=ready(grant, enforced_by=said))
        assert bench.view("a")["slots"][0]["devices"][0]["enforced_by"] == shown


def test_a_whole_gpu_shows_the_watch_where_its_agent_says_so():
    bench = Bench(node(1))
    grant = bench.submit("a", gpus=1)
    for said, shown in (((), "hardware"), (("watch",), "watch")):
        bench.report("n", slots=ready(grant, enforced_by=said))
        assert bench.view("a")["slots"][0]["devices"][0]["enforced_by"] == shown


def instance(start, size, profile, profile_id, **fields):
    where = {"profile": profile, "profile_id": profile_id, "start": start, "size": size}
    return Instance(uuid=f"MIG-{start}", **where, memory_mib=40_000, sms=60, origin="found", **fields)


EVE = (Process(pid=42, user="eve", kind="compute", memory_mib=8192, slot=None),)


@pytest.mark.parametrize(
    ("fields", "words"), [({"problem": "it raised XID 94"}, "XID 94"), ({"busy": True}, "pid 42 of eve")]
)
def test_an_instance_that_is_sick_or_taken_alone_is_passed_over_and_named(fields, words):
    bench = Bench({"name": "n", "gpu": "H100-80GB"})
    instances = instance(0, 4, "3g.40gb", 9, **fields), instance(4, 4, "3g.40gb", 9)
    outsiders = {"outside_compute": True, "outside_mib": 8192, "processes": EVE} if "busy" in fields else {}
    bench.report("n", {0: {"mig_enabled": True, "instances": instances, **outsiders}})
    assert device(bench.submit(mig_profile="3g.40gb")).fixed.start == 4
    assert words in bench.submit(mig_profile="3g.40gb").reason.message


@pytest.mark.parametrize(
    "asked", [{"memory": "6GiB"}, {}, {"memory": "6GiB", "isolation": "mps"}, {"gpus": 2, "memory": "4GiB"}]
)
def test_a_refusal_names_the_outsiders_though_another_gpu_is_the_nearer_miss(asked):
    bench = Bench(node(2))
    ((_, taken),) = places(bench.acquire(memory="5GiB"))
    bench.report("n", {1 - taken: {"outside_mib": 8192, "outside_compute": True, "processes": EVE}})
    assert f"GPU {1 - taken} of n would do but for processes outside any slot: pid 42 of eve holds 8 GiB" in (
        bench.acquire(**asked).reason.message
    )


def test_a_host_may_join_while_others_wait():
    bench = Bench(node(1))
    bench.acquire("a")
    bench.acquire("waiter", wait=True)
    bench.report("new", inventory=Bench(node(1, "new")).state.hosts["new"].inventory)
    assert places(bench["waiter"]) == [("new", 0)]


def test_a_late_report_from_a_boot_that_was_never_heard_of_loses_nothing():
    bench = Bench(node(1))
    bench.acquire("a")
    bench.report("n", boot_id="earlier", past_boots=())
    assert bench["a"].state == "active"
    bench.report("n", boot_id="later", past_boots=("earlier", "boot"))
    bench.reconcile()
    assert bench["a"].state == "lost"


def test_a_lost_slot_that_is_found_again_stays_booked_when_its_gang_ends():
    bench = Bench(node(1), node(1, "m"))
    (slot,) = (slot for slot in bench.acquire("gang", members=2).slots if slot.host == "n")
    inventory = bench.state.hosts["n"].inventory
    hosts.mark_down(bench.engine, bench.state.hosts["n"])
    hosts.remove(bench.engine, "n")
    spec = SlotSpec(id=slot.id, user="ann", devices=())
    bench.report("n", inventory=inventory, slots=(SlotStatus(id=slot.id, state="ready", spec=spec),))
    bench.reconcile()
    assert bench["gang"].state == "lost"
    assert bench.state.grants[bench.state.owners[slot.id]].name.startswith("recovered")


@pytest.mark.parametrize("members", [1, 2])
def test_a_slot_that_has_been_active_is_not_ended_because_its_agent_refuses_it(members):
    bench = Bench(node(2))
    *others, last = ready(bench.acquire("a", members=members))
    for _ in range(2):
        bench.report("n", slots=(*others, SlotStatus(id=last.id, state="failed", error="it is in use")))
    assert (bench["a"].state, {slot.state for slot in bench["a"].slots}) == ("active", {"ready"})
    (notice,) = bench["a"].notices
    assert "it is in use" in notice.message


@pytest.mark.parametrize("said", [{"state": "ending"}, {"state": "ended"}])
def test_a_member_that_finished_after_the_backup_takes_no_other_along(said):
    bench = Bench(node(2))
    first, second = ready(bench.acquire("gang", members=2))
    restart(bench, 0)
    bench.report("n", slots=(first, SlotStatus(id=second.id, **said)))
    assert (bench["gang"].state, [slot.state for slot in bench["gang"].slots]) == ("active", ["ready", "ending"])


def test_a_gang_that_a_backup_shows_as_preparing_keeps_the_member_that_still_runs():
    bench = Bench(node(2))
    first, second = ready(bench.submit("gang", members=2))
    bench.report("n", slots=(second,))
    restart(bench, 0)
    bench.report("n", slots=(first,))
    assert bench["gang"].state == "preparing"
    bench.report("n", slots=(first, SlotStatus(id=second.id, state="ended")))
    assert (bench["gang"].state, [slot.state for slot in bench["gang"].slots]) == ("active", ["ready", "ending"])


def test_a_host_cannot_claim_the_id_of_a_slot_that_is_still_to_come():
    bench = Bench(node(1))
    bench.report("n", slots=(SlotStatus(id="0-s1", state="ready", spec=SlotSpec(id="0-s1", user="eve", devices=())),))
    assert (dict(bench.state.grants), bench.acquire().slots[0].id) == ({}, "0-s1")
