"""Engines that go wrong in the ways that real ones do."""

import os
import posix
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import torch

from filterloop.engines.transformers.engine import TransformersEngine
from filterloop.records.chunks import ChunkQueue


class Faulty(TransformersEngine):
    """Fails as $FILTERLOOP_TEST_FAULT says, once it has made a whole chunk."""

    def __init__(self, job, codec):
        super().__init__(job, codec)
        self.chunks_begun = 0

    def generate(self, requests):
        self.chunks_begun += 1
        fault = os.environ.get("FILTERLOOP_TEST_FAULT") if self.chunks_begun > 1 else None
        answers = list(super().generate(requests))
        print("the engine's last words")
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "quits":
            os._exit(0)
        elif fault == "loses-a-sample":
            answers.pop()
        elif fault == "publishes-too-few":
            publish = ChunkQueue.publish
            ChunkQueue.publish = lambda queue, claim, rollouts: publish(queue, claim, rollouts[:-1])
        yield from answers


class HeldOnOneHost(TransformersEngine):
    """With $FILTERLOOP_TEST_HOLD set, node-b claims a chunk and never finishes it. The others wait until it has."""

    def generate(self, requests):
        requests = list(requests)
        if hold := os.environ.get("FILTERLOOP_TEST_HOLD"):
            if socket.gethostname() == "node-b":
                Path(hold).touch()
                time.sleep(3000)
            while not posix.access(hold, os.F_OK):
                time.sleep(0.1)
        yield from super().generate(requests)


class Telling:
    """Says what its process began with, and leaves."""

    def __init__(self, job, codec):
        sys.exit(f"told: {np.random.random()} {torch.rand(()).item()} {os.environ.get('SET_BY_TRAINING')}")
