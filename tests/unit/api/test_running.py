"""Prefect reads its settings when it is imported, so a command must choose its server before that."""

import subprocess
import sys

PROGRAM = """
import importlib, sys

for module in ("cli.main", "api.running", "api.serving", "report.tables", "comparison.evaluation.results"):
    importlib.import_module(f"filterloop.{module}")
    assert "prefect" not in sys.modules, module

from filterloop.api.running import check_request
from filterloop.store.home import Home
from filterloop.runtime.request import Request

for recipe in ("demo", "demo-align"):
    check_request(Request(recipe), Home.locate())
    assert "prefect" not in sys.modules, recipe
"""


def test_no_command_that_runs_flows_imports_prefect_before_it_has_a_server(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
