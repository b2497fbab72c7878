"""The overrides of aiomqtt's client."""

import pytest

from gpuslice_shared.runtime.mqtt_client import Client


@pytest.mark.parametrize("callback", ["on_subscribe", "on_unsubscribe"])
async def test_an_answer_that_nobody_awaits_any_more_logs_nothing(callback, caplog):
    paho = Client("127.0.0.1")._client
    getattr(paho, callback)(paho, None, 12, [], None)
    assert caplog.records == []
