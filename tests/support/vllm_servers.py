"""A real vLLM server, from the CPU build, on loopback."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from filterloop.launch.processes import Process
from filterloop.launch.servers.services import Address, is_healthy
from filterloop.privacy import LOOPBACK_ONLY, NO_USAGE_REPORTS
from shell import wait_for

_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_SERVER_DEV_MODE": "1",
}
_OPTIONS = "--dtype float32 --enforce-eager --enable-scale-out --logprobs-mode processed_logprobs --max-model-len 1024"


class VllmServer:
    def __init__(self, model, log, options):
        python = os.environ.get("FILTERLOOP_TEST_VLLM_PYTHON") or pytest.skip("run scripts/test --vllm")
        address = Address.free()
        self.url, self._log = address.url, log
        # What `vllm serve` runs. That command fails in this build, whose package has another name.
        self._command = [python, "-P", "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
        self._command += ["--host", address.host, "--port", str(address.port), "--served-model-name", "served"]
        self._command += [*_OPTIONS.split(), *options]

    def start(self):
        environment = os.environ | NO_USAGE_REPORTS | LOOPBACK_ONLY | _VARIABLES
        # For /server_info, vLLM runs uv, which is installed beside this interpreter.
        environment["PATH"] += os.pathsep + str(Path(sys.executable).parent)
        # Without the plugin, the CPU build goes on with its first packed copy of a tied output layer.
        environment["PYTHONPATH"] = str(Path(__file__).with_name("vllm_cpu"))
        self._process = Process(self._command, environment, self._log, grace_seconds=5)
        wait_for(lambda: is_healthy(self.url) or self._process.poll() is not None, seconds=600)
        assert self._process.poll() is None, self._log.read_text()

    def stop(self):
        self._process.end()


@contextmanager
def vllm_server(model, folder, *options):
    server = VllmServer(model, folder / "server.log", options)
    try:
        server.start()
        yield server
    finally:
        server.stop()
