"""Plays episodes of one game on clemcore: python host.py GAME_FOLDER GAME_NAME

It runs in clemcore's interpreter, and so imports nothing of filterloop. Each line on standard input is an episode to
play or a model's reply, and each on standard output a dialogue to be answered or the end of an episode.
"""

import json
import logging
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

# Before clemcore is imported, which prints and logs to standard output.
_OWN_OUTPUT = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

import numpy as np  # noqa: E402
from clemcore.backends import ContextExceededError, Model, ModelSpec  # noqa: E402
from clemcore.backends.utils import ensure_alternating_roles  # noqa: E402
from clemcore.clemgame import GameBenchmark, GameBenchmarkCallbackList, GameInstanceIterator, GameSpec  # noqa: E402
from clemcore.clemgame.callbacks import files  # noqa: E402
from clemcore.clemgame.runners import sequential  # noqa: E402


def send(**message: Any) -> None:
    print(json.dumps(message), file=_OWN_OUTPUT, flush=True)


def recv() -> dict[str, Any]:
    if not (line := sys.stdin.readline()):
        os._exit(0)  # a game might catch an exception, and count the episode as aborted
    message: dict[str, Any] = json.loads(line)
    return message


class OurModel(Model):  # type: ignore[misc]
    def generate_response(self, messages: list[dict[str, Any]]) -> tuple[Any, dict[str, Any], str]:
        turns = [{"role": turn["role"], "content": turn["content"]} for turn in ensure_alternating_roles(messages)]
        send(messages=turns)
        if "too_long" in (reply := recv()):
            raise ContextExceededError(reply["too_long"])
        return turns, {"clem_player": {"response": reply["text"], "model_name": self.name}}, reply["text"]


class Crashes(logging.Handler):
    """clemcore only logs an episode's exception, and goes on."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            raise record.exc_info[1]


def play(spec: Any, game: Any, episode: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Play an episode. Return its scores, and the files that `clem run` and `clem score` would leave, by path."""
    random.seed(episode["seed"])
    np.random.seed(episode["seed"] % 2**32)
    model = OurModel(ModelSpec(model_name="filterloop"))
    model.set_gen_args(temperature=episode["temperature"], max_tokens=episode["max_tokens"])
    results, infos = files.ResultsFolder(folder, [model]), Model.to_infos([model])
    savers = [files.ExperimentFileSaver(results, infos), files.InteractionsFileSaver(results, infos)]
    instances = GameInstanceIterator.from_game_spec(
        spec, sub_selector=lambda game, experiment: [episode["instance"]] if experiment == episode["experiment"] else []
    )
    callbacks = GameBenchmarkCallbackList([files.InstanceFileSaver(results), *savers])
    sequential.run(game, instances.reset(), [model], callbacks=callbacks)
    [played] = [file.parent for file in folder.rglob("interactions.json")]
    scorer = game.create_game_scorer(_read(played.parent / "experiment.json"), _read(played / "instance.json"))
    scorer.compute_scores(_read(played / "interactions.json"))
    scorer.store_scores(played)
    root = results.to_models_dir_path()
    kept = [file for file in sorted(root.rglob("*.json")) if file.name != "requests.json"]
    return {
        "files": {file.relative_to(root).as_posix(): file.read_text(encoding="utf-8") for file in kept},
        "scores": _read(played / "scores.json")["episode scores"],
    }


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes())


def main(folder: str, name: str) -> None:
    logging.getLogger(sequential.__name__).addHandler(Crashes())
    spec = next(spec for spec in GameSpec.from_directory(folder) if spec.game_name == name)
    with GameBenchmark.load_from_spec(spec) as game:
        while True:
            episode = recv()
            with tempfile.TemporaryDirectory(dir=".") as results:
                send(ended=play(spec, game, episode, Path(results)))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        traceback.print_exc()
        send(crashed=f"{type(error).__name__}: {error}")
