import httpx
import pytest
from prefect.client import base

from filterloop.runtime.prefect_executor import shorten_first_pauses


def test_a_busy_prefect_server_is_asked_again_soon_and_then_ever_more_seldom(monkeypatch):
    pauses, statuses = [], [503] * 5 + [200]
    monkeypatch.setattr(base.time, "sleep", pauses.append)
    shorten_first_pauses()
    server = httpx.MockTransport(lambda request: httpx.Response(statuses.pop(0)))
    with base.PrefectHttpxSyncClient(transport=server) as client:
        assert client.get("http://127.0.0.1/api/health").is_success
    assert pauses == pytest.approx([0.1, 0.5, 8, 16, 32], rel=0.3)
