import os
from contextlib import closing
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import settings

from filterloop.launch.local import LocalLauncher
from filterloop.launch.servers import Address, prefect_environment, start_prefect
from filterloop.privacy import turn_off_usage_reports
from shell import Shell
from support import USER_CODE

turn_off_usage_reports()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from filterloop.workers.tiny_model import build_tiny_model

    folder = tmp_path_factory.mktemp("tiny-model")
    build_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """Shared, so that the libraries are imported once for all workers."""
    with closing(LocalLauncher(tmp_path_factory.mktemp("links"))) as shared:
        yield shared


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """The variables that point at a real server."""
    folder, address = tmp_path_factory.mktemp("prefect"), Address.free()
    with start_prefect(folder, address, folder / "server.log", for_people=False) as server:
        server.wait_until_healthy(f"{address.url}/api")
        yield prefect_environment(folder, f"{address.url}/api")


@pytest.fixture(scope="session")
def warm_shell(tmp_path_factory, prefect_server):
    """One store for all the loops that need not start cold."""
    return Shell(tmp_path_factory.mktemp("warm"), prefect_server)


@pytest.fixture(scope="session")
def smoke(warm_shell):
    return warm_shell.run("smoke")


@pytest.fixture
def cold_shell(tmp_path, prefect_server):
    return Shell(tmp_path, prefect_server)


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """An interpreter in which real vLLM runs on a CPU, and a launcher for it."""
    python = os.environ.get("FILTERLOOP_TEST_VLLM_PYTHON")
    if not python:
        pytest.skip("needs vLLM's CPU build: run scripts/test --vllm")
    with pytest.MonkeyPatch.context() as patch, closing(LocalLauncher(tmp_path_factory.mktemp("links"))) as own:
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("PYTHONPATH", str(USER_CODE.parent / "vllm_cpu"))
        yield SimpleNamespace(python=python, launcher=own)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """A family's name gives its folder."""
    from vision_models import build_vision_model

    return cache(lambda family: build_vision_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def mixed_media(tmp_path_factory, vision_model):
    """A family's name gives its intake of prompts with every mix of media."""
    from media_files import Intake, mixed_rows

    @cache
    def take_in(family):
        folder = tmp_path_factory.mktemp("mixed")
        return Intake(folder, vision_model(family), mixed_rows(folder))

    return take_in
