"""Calls that run in a process of their own, which is killed when one hangs and replaced when one crashes."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

from filterloop.errors import BadInput, MayPass

Question = TypeVar("Question")
Answer = TypeVar("Answer")


class ChildDied(Exception):
    pass


class ChildTimedOut(Exception):
    pass


class Child(Generic[Question, Answer]):
    def __init__(self, title: str, prepare: Callable[[], Callable[[Question], Answer]]) -> None:
        """`prepare` is pickled, and gives the child the function that answers. It may raise BadInput."""
        self._title = title
        self._prepare = prepare
        self._process: BaseProcess | None = None

    def ask(self, question: Question, timeout_seconds: float) -> Answer:
        try:
            return self._ask_once(question, timeout_seconds)
        except ChildDied:
            # It may have been killed from outside, which must not change an answer.
            return self._ask_once(question, timeout_seconds)

    def start(self) -> None:
        # Not fork: the worker has threads, and perhaps a CUDA context.
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._prepare, theirs))
        self._process.start()
        theirs.close()
        try:
            error = self._connection.recv()
        except EOFError:
            error = MayPass(f"{self._title} died as it started.")
        if error:
            self.stop()
            raise error

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _ask_once(self, question: Question, timeout_seconds: float) -> Answer:
        if self._process is None:
            self.start()
        try:
            self._connection.send(question)
            if self._connection.poll(timeout_seconds):
                answer: Answer = self._connection.recv()
                return answer
            problem: Exception = ChildTimedOut()
        except (EOFError, ConnectionError):
            problem = ChildDied()
        self.stop()
        raise problem


def _serve(prepare: Callable[[], Callable[[Question], Answer]], connection: Connection) -> None:
    try:
        answer = prepare()
    except BadInput as error:
        connection.send(error)
        return
    connection.send(None)
    while True:
        try:
            question = connection.recv()
        except EOFError:
            return
        connection.send(answer(question))
