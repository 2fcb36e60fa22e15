"""A decoder that goes wrong as a file's name says."""

import os
import signal
import time

from filterloop.media import prober


def prepare_to_probe(budget, cache):
    real = prober.prepare_to_probe(budget, cache)

    def answer(probe):
        if probe.file.stem == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if probe.file.stem == "hangs":
            time.sleep(600)
        return real(probe)

    return answer
