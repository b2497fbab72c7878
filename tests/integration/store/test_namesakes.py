"""The history's lookup of a name for a user, on each kind of database."""

from gpuslice_placer.engine.lifecycle.idempotency import Submission
from gpuslice_shared.spec.request import Request
from tests.support.writer import opened


async def test_a_name_gives_the_users_own_grant_or_else_one_of_each_other_user(location):
    refused = Request.parse({"name": "train", "gpus": 99})
    submissions = [Submission(refused, "ann"), Submission(refused, "bob", submitted_by="flow")]
    async with opened(location) as writer:
        anns, bobs = await writer.apply_durably(lambda engine: engine.acquire(submissions))
        for user, own in (("ann", anns), ("bob", bobs), ("flow", bobs)):
            (found,) = await writer.reader.namesakes(user, ["train"], 10)
            assert (found.own.id, found.others) == (own.id, [])
        by_name, by_id, unknown = await writer.reader.namesakes("eve", ["train", anns.id, "a\0"], 10)
        assert by_name.own is None and {grant.id for grant in by_name.others} == {anns.id, bobs.id}
        assert (by_id.own.id, unknown) == (anns.id, (None, []))
