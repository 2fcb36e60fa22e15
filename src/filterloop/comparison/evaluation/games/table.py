"""A table at which one episode at a time is played: our side of a process of `host.py`."""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filterloop.errors import BadInput, RetryableError, StageFailed
from filterloop.records.evaluation import Playing
from filterloop.records.rollouts import GroupRequest

_HOST = Path(__file__).with_name("host.py")
# The checkout stays as it is, and the order of a set is the same in every process.
_VARIABLES = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0", "TQDM_DISABLE": "1"}


def require_loadable(python: str, folder: Path, game: str) -> None:
    """A game may need a package that the interpreter lacks."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, str(_HOST), str(folder), game]
        said = subprocess.run(command, cwd=scratch, env=os.environ | _VARIABLES, input=b"", capture_output=True)
    if said.stdout or said.returncode:
        cause = json.loads(said.stdout)["crashed"] if said.stdout else said.stderr.decode(errors="replace")[-400:]
        raise BadInput(f"{python} cannot load the game {game}: {cause.strip()}")


class Table:
    def __init__(self, task: Playing) -> None:
        self._task = task
        self._game: str | None = None
        self._held = ExitStack()

    def begin(self, request: GroupRequest) -> None:
        episode, sampling = request.sample.columns, request.sampling
        self._episode = request.sample.id
        if episode["game"] != self._game:
            self._open(episode["game"], episode["folder"])
        self.send(**episode, seed=request.seed, temperature=sampling.temperature, max_tokens=sampling.max_tokens)

    def send(self, **message: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `recv` says why
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def recv(self) -> dict[str, Any]:
        """Return the host's next message: either `messages` to be answered, or how the episode has `ended`."""
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            kind = RetryableError if status < 0 else StageFailed
            raise kind(f"clemcore's process ended with status {status} in the episode {self._episode}.")
        message: dict[str, Any] = json.loads(line)
        if "crashed" in message:
            raise StageFailed(
                f"the episode {self._episode} crashed, which is not an aborted game: {message['crashed']}"
            )
        return message

    def close(self) -> None:
        self._game = None
        with suppress(BrokenPipeError):
            self._held.close()

    def _open(self, game: str, folder: str) -> None:
        """Games have modules of equal names, so each gets a new process."""
        self.close()
        scratch = self._held.enter_context(tempfile.TemporaryDirectory())  # clemcore writes its log where it runs
        command = [self._task.python, str(_HOST), str(self._task.clembench / folder), game]
        try:
            self._process = subprocess.Popen(
                command, cwd=scratch, env=os.environ | _VARIABLES, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        except OSError as error:
            raise BadInput(f"games.python: cannot run {self._task.python}: {error.strerror}.") from None
        self._held.enter_context(self._process)
        self._held.callback(self._process.kill)
        self._game = game
