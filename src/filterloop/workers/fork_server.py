"""Imports the libraries once, and forks a worker for each job: python -m filterloop.workers.fork_server DEVICE [vllm]

Standard input is a socket on which each message brings a job's own socket and its log. On the job's socket comes the
order, as one line of JSON. The exit status goes back on it, and closing it ends the job.
"""

import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from filterloop.devices import ACCELERATORS
from filterloop.imports import quick_imports
from filterloop.tether import run_tethered

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MOST_TRIAL_SECONDS = 60


_Start = Callable[[Path, dict[str, str]], NoReturn]


def serve(control: socket.socket, start: _Start) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _supervise_job(start, *descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def import_libraries(device: str, with_vllm: bool) -> _Start:
    """Import the libraries, and return the function that starts a worker."""
    given = dict(os.environ)
    _import_if_possible("infer")
    if with_vllm and not _import_vllm():
        _begin_again_without_vllm("its import failed", given)
    before = set(os.environ)
    _import_if_possible("train")
    if device == "cpu" or cuda_starts_after_a_fork():
        return partial(_work, given=given, set_by_training=os.environ.keys() - before)
    if with_vllm:
        _begin_again_without_vllm("CUDA does not start in a forked process, and that import may be why", given)
    return _start_afresh


@contextmanager
def leaving_cuda_untouched() -> Iterator[None]:
    """Have torch ask NVML, and not the driver, when libraries look for a GPU while they are imported.

    CUDA starts in a forked process, and heeds its choice of GPUs, only if the parent has never called the driver.
    """
    is_ours = _ASK_NVML not in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_ASK_NVML]


def cuda_starts_after_a_fork() -> bool:
    """Try CUDA in a child, since any version of any library may have called the driver. That takes no GPU memory."""
    if (child := os.fork()) == 0:
        try:
            import torch

            signal.alarm(_MOST_TRIAL_SECONDS)
            visibility = ACCELERATORS["cuda"].visibility
            os.environ[visibility] = os.environ.get(visibility, "0").partition(",")[0]
            torch.cuda.init()
            os._exit(0 if torch.cuda.device_count() == 1 else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _import_if_possible(kind: str) -> None:
    """A library that is missing or broken should fail the job that needs it, and show in that job's log."""
    from filterloop.workers.main import import_worker

    with suppress(Exception), leaving_cuda_untouched():
        import_worker(kind)


def _import_vllm() -> bool:
    """By itself, vLLM has torch ask NVML and not the driver, and that has to last."""
    with suppress(Exception), quick_imports():
        import filterloop.engines.vllm.inference  # noqa: F401

        return True
    return False


def _begin_again_without_vllm(cause: str, environment: dict[str, str]) -> NoReturn:
    """An import cannot be undone, not even half of one. The orders wait in the socket meanwhile."""
    print(f"Each worker imports vLLM for itself, because {cause}.", flush=True)
    os.execve(sys.executable, sys.orig_argv[:-1], environment)


def _supervise_job(start: _Start, channel: int, log: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    with os.fdopen(channel, "rb", closefd=False) as lines:
        order = json.loads(lines.readline())
    status = run_tethered(lambda: start(Path(order["job"]), order["environment"]), channel, order["grace_seconds"])
    os.write(channel, bytes([status]))


def _work(job_file: Path, environment: dict[str, str], given: dict[str, str], set_by_training: set[str]) -> NoReturn:
    from filterloop.workers.main import exit_now, run_job

    status = 1
    try:
        import numpy as np
        import torch

        # Whatever TRL's import has set is not meant for inference.
        if json.loads(job_file.read_bytes()).get("kind") == "infer":
            for name in set_by_training:
                del os.environ[name]
        # What the server was given too has been seen by the imports, which may have overruled it.
        os.environ.update(environment.items() - given.items())
        if threads := environment.get("OMP_NUM_THREADS", "").partition(",")[0]:
            torch.set_num_threads(int(threads))
        # A user's unseeded code would otherwise draw the same numbers in every worker.
        np.random.seed()
        torch.default_generator.seed()
        status = run_job(job_file)
    except BaseException:
        traceback.print_exc()
    finally:
        exit_now(status)


def _start_afresh(job_file: Path, environment: dict[str, str]) -> NoReturn:
    print("This worker imports its libraries again, because CUDA does not start in a forked process here.", flush=True)
    os.execve(sys.executable, [sys.executable, "-P", "-m", "filterloop.workers", str(job_file)], environment)


if __name__ == "__main__":
    start = import_libraries(device=sys.argv[1], with_vllm=sys.argv[2:] == ["vllm"])
    serve(socket.socket(fileno=sys.stdin.fileno()), start)
    os._exit(0)
