import os
from contextlib import ExitStack, closing
from functools import cache, partial
from types import SimpleNamespace

import pytest
from hypothesis import settings

from common import USER_CODE
from file_server import server  # noqa: F401
from filterloop.imports import quick_imports
from filterloop.launch.local.launcher import LocalLauncher
from filterloop.launch.servers.services import Address, prefect_environment, start_prefect
from filterloop.privacy import turn_off_usage_reports
from shell import Shell

turn_off_usage_reports()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that spin while they wait for a busy core slow everything down.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

COSTLY_FIXTURES = {
    *("launcher", "trapped", "vllm", "clemcore", "shell", "strangers", "vision_model"),
    *("prefect_server", "cluster", "one_gpu", "slurm", "s3", "page"),
}
TAKES_LONG = {"slow", "loop", "vllm", "lengthy"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with quick_imports():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, tests that share a costly fixture stay in one process, and in their order."""
    for item in items:
        shared = (name for name in ("warm_shell", "vllm") if name in item.fixturenames)
        item.add_marker(pytest.mark.xdist_group(next(shared, item.path.stem)))
        marks = {mark.name for mark in item.iter_markers()}
        if not (marks & TAKES_LONG or COSTLY_FIXTURES & {*item.fixturenames}):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def device_locks_of_our_own(tmp_path_factory):
    """Parallel tests can then share a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FILTERLOOP_DEVICE_LOCKS", str(tmp_path_factory.mktemp("device-locks")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from filterloop.models.tiny import build_tiny_model

    folder = tmp_path_factory.mktemp("tiny-model")
    build_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Gives a small random model with one of the real chat templates that TRL ships, by its name there."""
    import scripted_episodes

    return partial(scripted_episodes.chat_model, tmp_path_factory.mktemp("chat-models"))


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """Shared, so that the libraries are imported once for all workers."""
    with closing(LocalLauncher(tmp_path_factory.mktemp("links"))) as shared:
        yield shared


@pytest.fixture
def stand_in():
    """Starts a StandIn, and ends it after the test. One that is left would keep later tests waiting for its GPUs."""
    from clusters.jobs import StandIn

    def start(*arguments):
        worker = StandIn(*arguments)
        started.callback(worker.cancel)
        return worker

    with ExitStack() as started:
        yield start


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """The variables that point at a real server."""
    folder, address = tmp_path_factory.mktemp("prefect"), Address.free()
    with start_prefect(folder, address, folder / "server.log", with_ui=False) as service:
        service.wait_until_healthy(f"{address.url}/api")
        yield prefect_environment(folder, f"{address.url}/api")


@pytest.fixture(scope="session")
def warm_shell(first_in_the_warm_store):
    """One store for all the loops that need not start cold."""
    return first_in_the_warm_store[0]


@pytest.fixture(scope="session")
def smoke(warm_shell, first_in_the_warm_store):
    return first_in_the_warm_store[1]


@pytest.fixture(scope="session")
def first_in_the_warm_store(tmp_path_factory, prefect_server):
    """`smoke` computes all its stages, whichever test comes first."""
    shell = Shell(tmp_path_factory.mktemp("warm"), prefect_server)
    return shell, shell.run("smoke")


@pytest.fixture
def cold_shell(tmp_path, prefect_server):
    return Shell(tmp_path, prefect_server)


class VllmLauncher(LocalLauncher):
    def invocation(self, python, module):
        command, environment = super().invocation(python, module)
        # Even in eager mode, vLLM would have a C++ compiler build a part of its sampler.
        return command, environment | {"TORCH_COMPILE_DISABLE": "1"}


@pytest.fixture(scope="session")
def vllm_launcher(tmp_path_factory):
    with closing(VllmLauncher(tmp_path_factory.mktemp("links"))) as shared:
        yield shared


@pytest.fixture
def vllm(vllm_launcher, monkeypatch):
    """An interpreter in which real vLLM runs on a CPU, and a launcher for it."""
    python = os.environ.get("FILTERLOOP_TEST_VLLM_PYTHON")
    if not python:
        pytest.skip("needs vLLM's CPU build: run scripts/test --vllm")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("PYTHONPATH", str(USER_CODE.parent / "vllm_cpu"), prepend=os.pathsep)
    return SimpleNamespace(python=python, launcher=vllm_launcher)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """A family's name gives its folder."""
    from built_models.vision_models import build_vision_model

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


@pytest.fixture(scope="session")
def model_config(tmp_path_factory):
    """A published model's name gives a folder that holds only its config."""
    from built_models.model_configs import write_config

    return cache(lambda name: write_config(name, tmp_path_factory.mktemp("config")))
