import pytest

from gpuslice_placer import auth
from gpuslice_placer.config import Token
from gpuslice_shared.errors import Denied
from tests.support.offline import TEN, Bench

BOB, ADMIN = (Token(sha256="a" * 64, user="bob", role=role) for role in ("user", "admin"))


def test_only_an_admin_acts_for_others():
    anns = Bench({"name": "n", "gpu": TEN}).acquire()
    assert (auth.acting_as(BOB, None), auth.acting_as(BOB, "bob"), auth.acting_as(ADMIN, "ann")) == (
        "bob",
        "bob",
        "ann",
    )
    auth.require_owner(ADMIN, anns)
    for check in (
        lambda: auth.acting_as(BOB, "ann"),
        lambda: auth.require_owner(BOB, anns),
        lambda: auth.require_admin(BOB),
    ):
        with pytest.raises(Denied):
            check()
