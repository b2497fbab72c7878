"""Schemathesis makes requests from the OpenAPI document, and checks each answer of a real placer against it."""

import os

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from gpuslice_shared.base.yaml_files import read_mapping

EXAMPLES = int(os.environ.get("SEEDS", "4"))  # For each call.
# Requests that break the schema take long to make, so only a longer run has them.
MODES = list(schemathesis.GenerationMode) if "SEEDS" in os.environ else [schemathesis.GenerationMode.POSITIVE]
CHECKS = [status_code_conformance, content_type_conformance, response_schema_conformance]
# Random text names nothing, so half of the requests get these values, which take them past the first check.
KNOWN = {"name": "known", "names": ["known"], "host": "small", "gpu": "0", "queue": "default"}


def test_no_request_makes_the_placer_fail_or_break_its_schema(running):
    url = (running.folder / "run" / "dashboard.url").read_text().strip()
    headers = {"Authorization": f"Bearer {read_mapping(running.config)['token']}"}
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    schema.validate()
    running.client.acquire(name="known", memory="1GiB", tags={"sweep": "known"})
    running.client.create_booking("known", gpus=1, from_="30d", for_="1h")
    statuses = set()

    # The calls that end something come last.
    paths = sorted(schema, key=lambda path: any(word in path for word in ("Release", "Delete", "ManageHost")))
    for path in paths:
        if path.endswith("/Watch"):  # Its answer never ends.
            continue
        cases = st.one_of(schema[path]["POST"].as_strategy(generation_mode=mode) for mode in MODES)

        @seed(0)
        @settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=HealthCheck,
        )
        @given(cases, st.booleans())
        def check(case, use_known):
            if use_known and isinstance(case.body, dict):
                case.body |= {key: value for key, value in KNOWN.items() if key in case.body}
            response = case.call_and_validate(headers=headers, checks=CHECKS, timeout=60)
            assert response.status_code < 500, (case.body, response.text)
            statuses.add(response.status_code)

        check()
    assert statuses >= {200, 400, 404}
