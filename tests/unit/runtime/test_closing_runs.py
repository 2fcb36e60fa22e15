"""Closing the runs that have ended, against a real Prefect server."""

import os

import pytest
from prefect import get_client
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Cancelling, Running

from filterloop.runtime.ui.controls import close_dead_runs
from filterloop.store.home import Home
from stored_runs import record_run

pytestmark = pytest.mark.loop


def test_up_leaves_a_cancelled_runs_last_state_to_its_worker(prefect_server, tmp_path):
    url = {PREFECT_API_URL: prefect_server["PREFECT_API_URL"]}
    with temporary_settings(url), get_client(sync_client=True) as client:
        deployment = client.create_deployment(client.create_flow_from_name("cancelled"), "cancelled")
        loop = client.create_flow_run_from_deployment(deployment).id
        for state in (Running(), Cancelling()):
            client.set_flow_run_state(loop, state, force=True)
        run = record_run(home := Home(tmp_path), "1", state="stopped", interruption="cancelled", flow_run=str(loop))
        os.utime(run.files.summary_file, (0, 0))
        close_dead_runs(home, only_killed=True)
        assert (client.read_flow_run(loop).state_name, run.files.closed_mark.exists()) == ("Cancelling", False)
        client.set_flow_run_state(loop, Cancelled(), force=True)
        close_dead_runs(home, only_killed=True)
        assert run.files.closed_mark.exists()
