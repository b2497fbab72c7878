"""Restarts and rollbacks on a real store: repeated calls, the caller's rights, and what a new placer still knows."""

import pytest

from gpuslice_placer.engine.serving.heartbeats import FailedReplica
from gpuslice_placer.permissions import Caller, Permits
from gpuslice_placer.store.kinds import SERVICE, STORED_KINDS
from gpuslice_shared.base.errors import BadInput, Blocked, Denied
from tests.support.history import whole
from tests.support.use_cases import ROOT, placer, placer_parts, service

BOB = Caller("bob", "user", Permits(), "test")


async def test_a_repeated_call_changes_nothing_even_after_other_calls(tmp_path):
    async with placer_parts(tmp_path) as (api, writer, _):
        await api.services.apply(BOB, service("bobs") | {"env": {"V": "2"}})
        for _ in range(2):
            await api.services.roll_back(BOB, "bobs", "first")
            after = await api.services.restart(BOB, "bobs", "second")
            assert (after["revision"], after["spec"].get("env")) == (4, None)
        entries = (await whole(api.reports.audit(ROOT, 0, None, None)))["entries"]
        actions = [entry["action"] for entry in entries]
        assert actions.count("service rollback") == actions.count("service restart") == 1

        record = writer.engine.state.services["bobs"]
        stored = SERVICE.validate_json(STORED_KINDS["services"][1]("bobs", record)["record"])
        assert stored == record and stored.attempts == ("first", "second") and stored.superseded[0].env == {"V": "2"}
        with pytest.raises(BadInput, match="attempt"):
            await api.services.restart(BOB, "bobs", "a b")


async def test_a_rollback_gives_no_right_that_the_caller_has_lost(tmp_path):
    async with placer(tmp_path) as api:
        for priority in (95, 40):
            await api.services.apply(BOB, service("bobs") | {"replica": {"priority": priority}})
        with pytest.raises(Denied, match="at most 50"):
            await api.services.roll_back(BOB._replace(permits=Permits(max_priority=50)), "bobs")
        rolled_back = await api.services.roll_back(ROOT, "bobs")
        assert (rolled_back["user"], rolled_back["spec"]["replica"]["priority"]) == ("bob", 95)
        with pytest.raises(Blocked, match="no earlier revision"):
            await api.services.roll_back(ROOT, "anns")


async def test_only_the_owner_and_admins_get_a_failed_replicas_lines(tmp_path):
    async with placer_parts(tmp_path) as (api, writer, _):
        writer.engine.controller.runtime("bobs").back_off("It failed.", 0)
        writer.engine.controller.runners.last_failed["bobs"] = FailedReplica("bobs.1", "g", "n", ("secret",))
        for caller in (ROOT, BOB, BOB._replace(host="n")):
            assert (await api.services.get(caller, "bobs"))["failed_replica"]["last_lines"] == ("secret",)
        others = [Caller("ann", role, Permits(), "test") for role in ("user", "scheduler", "viewer")]
        for caller in (*others, BOB._replace(role="viewer"), BOB._replace(host="other")):
            assert "secret" not in str(await api.services.get(caller, "bobs"))
            assert "secret" not in str(await whole(api.services.list_all(caller)))
            assert "secret" not in str(await api.fleet.overview(caller, {"part": "services"}))
