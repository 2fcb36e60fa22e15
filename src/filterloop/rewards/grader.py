"""Grading in a child process, which can be killed when a reward function hangs and replaced when one crashes."""

import multiprocessing
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

from filterloop import heartbeat
from filterloop.config.task import GradingConfig, RewardPart
from filterloop.errors import BadInput, MayPass
from filterloop.privacy import redact
from filterloop.records.samples import Sample
from filterloop.rewards.functions import Attempt, load_reward
from filterloop.rewards.grades import Grade, Value, combine

_DIED = "its process died"


class Grader:
    def __init__(self, parts: Sequence[RewardPart], settings: GradingConfig) -> None:
        self._parts = parts
        self._timeout_seconds = settings.timeout_seconds
        self._process: BaseProcess | None = None

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def grade(self, sample: Sample, attempts: Sequence[Attempt]) -> list[Grade]:
        return combine(self._parts, [self._values(part, sample, attempts) for part in range(len(self._parts))])

    def _values(self, part: int, sample: Sample, attempts: Sequence[Attempt]) -> list[Value]:
        reply = self._ask(part, sample, attempts)
        if reply == _DIED:
            # It may have been killed from outside, which must not change a grade.
            reply = self._ask(part, sample, attempts)
        heartbeat.beat()
        if not isinstance(reply, str):
            return [Value(number) for number in reply]
        if len(attempts) == 1:
            return [Value(None, reply)]
        # One bad completion must not cost the group its grades.
        return [value for attempt in attempts for value in self._values(part, sample, [attempt])]

    def _ask(self, part: int, sample: Sample, attempts: Sequence[Attempt]) -> list[float | None] | str:
        """The function's values, or what went wrong."""
        if self._process is None:
            self._start()
        try:
            self._connection.send((part, sample, attempts))
            if self._connection.poll(self._timeout_seconds):
                reply: list[float | None] | str = self._connection.recv()
                return reply
            problem = f"it took longer than grading.timeout_seconds ({self._timeout_seconds:g})"
        except (EOFError, ConnectionError):
            problem = _DIED
        self._stop()
        return problem

    def _start(self) -> None:
        # Not fork: the worker has threads, and perhaps a CUDA context.
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._parts, theirs))
        self._process.start()
        theirs.close()
        try:
            error = self._connection.recv()
        except EOFError:
            error = MayPass("The grading process died while it loaded the reward functions.")
        if error:
            self._stop()
            raise error

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


def _serve(parts: Sequence[RewardPart], connection: Connection) -> None:
    try:
        functions = [load_reward(part) for part in parts]
    except BadInput as error:
        connection.send(error)
        return
    connection.send(None)
    while True:
        try:
            part, sample, attempts = connection.recv()
        except EOFError:
            return
        try:
            connection.send(functions[part](sample, attempts))
        except Exception as error:
            traceback.print_exc()
            connection.send(redact(f"{type(error).__name__}: {error}"))
