from types import SimpleNamespace

import pytest

from gpuslice_shared.base.errors import Conflict
from gpuslice_shared.base.namesakes import meant_by


def made(user, at=0, ended_at=None, key="other"):
    return SimpleNamespace(id=key, user=user, created_at=at, ended_at=ended_at)


@pytest.mark.parametrize(
    ("found", "index"),
    [
        ([made("ann"), made("bob", key="x")], 1),
        ([made("bob", 5), made("ann", 0, 1)], 1),
        ([Conflict("several"), made("ann", 0, 1)], 1),
        ([made("ann"), made("ann", 5)], 0),
        ([made("ann", 5, 6), made("ann")], 1),
        ([made("bob", 0, 9), made("bob", 1, 2)], 1),
    ],
)
def test_an_id_wins_then_ones_own_then_a_live_one_then_the_newer(found, index):
    assert meant_by("ann", "x", found) is found[index]


@pytest.mark.parametrize("other", [made("cy"), Conflict("several")])
def test_a_name_that_several_others_have_is_ambiguous(other):
    with pytest.raises(Conflict, match="several"):
        meant_by("ann", "x", [made("bob"), other])
