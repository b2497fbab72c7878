"""The dry run of applying and deleting a service."""

import pytest

from gpuslice_shared.base.errors import BadInput, Conflict
from tests.support.history import whole
from tests.support.use_cases import ROOT, placer, service


async def test_a_check_foretells_the_call_and_changes_nothing(tmp_path):
    async with placer(tmp_path) as api:

        async def stored():
            return await whole(api.services.list_all(ROOT)), await whole(api.reports.audit(ROOT, 0, None, None))

        spec = service("new")
        for fields, expected in [
            (spec, ("create", 1, False)),
            (spec, ("leave", 1, False)),
            (spec | {"drain": "1s"}, ("change", 1, False)),
            (spec | {"env": {"A": "b"}}, ("change", 2, True)),
        ]:
            before = await stored()
            change = await api.services.check_apply(ROOT, fields)
            assert (change["action"], change["revision"], change.get("replaces_replicas", False)) == expected
            assert (await api.services.check_delete(ROOT, "anns"))["action"] == "delete"
            assert await stored() == before
            assert (await api.services.apply(ROOT, fields))["revision"] == change["revision"]
        with pytest.raises(Conflict, match="ann's service"):
            await api.services.check_apply(ROOT, service("anns", "bob"))
        with pytest.raises(BadInput, match="prometheus"):
            await api.services.check_apply(ROOT, spec | {"scaling": {"max": 2, "safe_rate": 1, "query": "up"}})
