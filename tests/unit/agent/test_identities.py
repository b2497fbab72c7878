"""The look-up of a user's groups, and their way into a voucher."""

import asyncio
import pwd
import subprocess
import threading

import pytest

from gpuslice_agent.system import identities
from gpuslice_agent.system.identities import Identities, Identity
from gpuslice_shared.base.errors import Denied
from gpuslice_shared.base.tokens import MAX_VOUCHER_GROUPS_BYTES, Voucher, voucher_in


def test_the_groups_are_those_that_id_shows():
    for account in pwd.getpwall()[:30]:
        found = identities.look_up(account.pw_uid)
        shown = subprocess.run(["id", "-Gnz", found.user], capture_output=True, text=True, check=False).stdout
        assert set(found.groups) == set(shown.rstrip("\0").split("\0"))
    assert identities.look_up(3_999_999_999) == Identity("3999999999", ())


async def test_a_hung_directory_costs_one_thread_and_delays_no_other_user(monkeypatch):
    asked, answered = [], threading.Event()

    def look_up(uid):
        asked.append(uid)
        if uid == 1:
            answered.wait(10)
        return Identity(str(uid), ("lab",))

    monkeypatch.setattr(identities, "look_up", look_up)
    cache = Identities()
    with monkeypatch.context() as patch:
        patch.setattr(identities, "_TIMEOUT_S", 0.01)
        errors = await asyncio.gather(*(cache.of(1) for _ in range(5)), return_exceptions=True)
    assert all(isinstance(error, Denied) and "name service" in str(error) for error in errors)
    assert (await cache.of(2)).user == "2"
    answered.set()
    assert (await cache.of(1)).groups == ("lab",)
    assert sorted(asked) == [1, 2]
    await cache.of(1)
    assert sorted(asked) == [1, 1, 2]


@pytest.mark.parametrize("groups", [None, (), ("lab",), ("domain users", "a,b:c", "zoë")])
def test_a_voucher_carries_its_groups_under_the_signature(groups):
    voucher = Voucher("n", "ann", 5, groups)
    secret = voucher.signed("key")
    assert secret.isascii() and voucher_in(secret) == voucher and voucher.is_signed(secret, "key")
    assert not voucher._replace(groups=("other",)).is_signed(secret, "key")
    assert (secret.count(":") == 4) == (groups is None)  # Release 0.3.0 reads only five parts.


def test_a_voucher_leaves_out_whole_groups_beyond_its_size():
    groups = tuple(f"group-{number}-of-many" for number in range(10_000))
    secret = Voucher("n", "ann", 5, groups).signed("key")
    kept = voucher_in(secret)
    assert len(secret) < MAX_VOUCHER_GROUPS_BYTES + 100 and kept.is_signed(secret, "key")
    assert len(kept.groups) > 2000 and kept.groups == groups[: len(kept.groups)]
