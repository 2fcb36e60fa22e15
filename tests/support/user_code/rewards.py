"""Reward functions as users write them, some with faults."""

import asyncio
import os
import posix
import re
import subprocess
import time
import zlib
from pathlib import Path


def varied(completions, **columns):
    """Differs from text to text, so that every group has something to teach."""
    return [zlib.crc32(str(completion).encode()) % 100 / 100 for completion in completions]


def near_one_span(completions, **columns):
    """The overlap with 0 to 10, whatever was asked."""
    spans = (re.fullmatch(r"\s*(\d) to (\d\d)", completion[0]["content"]) for completion in completions)
    return [(10 - int(span[1])) / max(int(span[2]), 10) if span else 0.0 for span in spans]


def flat_on_odd_samples(completions, id, **columns):
    return [0.35] * len(completions) if int(id[0].rpartition("-")[2]) % 2 else varied(completions)


def flat(completions, **columns):
    return [0.35] * len(completions)


def obeys(completions, **columns):
    """Does what each completion says."""
    if "hang" in completions:
        time.sleep(600)
    if "crash" in completions:
        os._exit(1)
    return [None if text == "none" else float(text) for text in completions]


def always_fails(completions, **columns):
    raise ConnectionError("the judge is down")


def too_few(completions, **columns):
    return []


def reads_chat(prompts, completions, completion_ids, topic, answer, bonus=0.0):
    fits = prompts[0][0]["role"] == "user" and topic[0] == "sums" and completion_ids[0] == [1]
    return [fits * (reply[0]["content"] == truth) / 2 + bonus for reply, truth in zip(completions, answer, strict=True)]


async def judged_slowly(completions, **columns):
    return [0.25] * len(completions)


def logged(completions, id, log, stalls_after=None, **columns):
    """Notes each sample that is graded, and can hang once it has noted enough."""
    with Path(log).open("a") as file:
        file.write(f"{id[0]}\n")
    if stalls_after and len(Path(log).read_text().split()) > stalls_after:
        time.sleep(600)
    return varied(completions)


def leaves_a_sandbox(completions, **columns):
    """As graders of code do, in a session of its own."""
    if not hasattr(leaves_a_sandbox, "sandbox"):
        leaves_a_sandbox.sandbox = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return varied(completions)


def careless_with_secrets(completions, id, **columns):
    token = os.environ["JUDGE_API_KEY"]
    print("calling the judge with", token, flush=True)
    subprocess.run(["echo", token], check=True)
    if os.environ.get("FAULT") or id[0].endswith("-3"):
        raise ValueError(f"the judge refused {token}")
    return varied(completions)


def by_level(completions, level, fails_on=None, **columns):
    """Right or wrong: always, by chance, or never."""
    if level[0] == fails_on:
        return [None] * len(completions)
    return [{"solved": 1, "open": round(value), "hopeless": 0}[level[0]] for value in varied(completions)]


def held(completions, id, gate, after, **columns):
    """While the folder `gate` exists, training waits once it has graded that many samples."""
    if posix.access(gate, os.F_OK) and id[0].startswith("train") and "RANK" in os.environ:
        logged(completions, id, graded := Path(gate, "graded"))
        while posix.access(graded, os.F_OK) and len(graded.read_text().split()) > after:
            time.sleep(0.1)
    return varied(completions)


def stalls_on_the_second_rank(completions, **columns):
    time.sleep(600 * (os.environ["RANK"] == "1"))
    return varied(completions)


async def meets_others(completions, folder, expected, **columns):
    """Returns only once that many processes have been in it, and the earliest completions last."""
    Path(folder, str(os.getpid())).touch()
    while len(list(Path(folder).iterdir())) < expected:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1 * (1 - float(completions[0])))
    return obeys(completions)


async def keeps_a_client(completions, **columns):
    """Like a client of a judge, it works only in the event loop in which it was first used."""
    loop = vars(keeps_a_client).setdefault("loop", asyncio.get_running_loop())
    return [float(loop is asyncio.get_running_loop())] * len(completions)


def prints(completions, answer, bonus=0):
    print("thinking")
    return [len(text) + truth + bonus for text, truth in zip(completions, answer, strict=True)]


async def varied_in_company(completions, folder, expected, **columns):
    await meets_others(["1"], folder, expected)
    return varied(completions)


def fails_at_first(completions, log, failures, failure, **columns):
    with Path(log).open("a") as calls:
        calls.write(".")
    if len(Path(log).read_text()) > failures:
        return [1] * len(completions)
    if failure == "raise":
        raise ConnectionError("the judge is away")
    return [{"nan": float("nan"), "none": None}[failure]] * len(completions)


def always_half(completions, **columns):
    return [0.5] * len(completions)
