"""The games of a clembench checkout, and the episodes of them that a suite plays."""

import json
import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filterloop.comparison.evaluation.games.table import require_loadable
from filterloop.config.evaluation import GamesConfig, SuiteConfig
from filterloop.data.formats.fields import get_field
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.sources import find_files
from filterloop.errors import BadInput, did_you_mean
from filterloop.records.samples import Sample

_PLAYPENS_BENCHMARKS = ("2.0", "static_1.0")
_DEEPEST = 3
_GAMES_LOADED_AT_ONCE = 4
_CLEMCORE = "3.3."

Instance = tuple[str, str, int]
"""An instance is a game's name, an experiment's name and an id."""


@dataclass(frozen=True)
class Game:
    name: str
    folder: Path
    spec: dict[str, Any]

    def instances(self) -> Iterator[Instance]:
        file = self.folder / "in" / f"{self.spec.get('instances', 'instances').removesuffix('.json')}.json"
        try:
            for experiment in _read(file)["experiments"]:
                yield from ((self.name, experiment["name"], one["game_id"]) for one in experiment["game_instances"])
        except (KeyError, TypeError) as error:
            raise BadInput(f"{file} does not hold clembench's experiments ({error}).") from None

    def files(self) -> list[Path]:
        """Return all files that the game depends on. clemcore lets a game such as a/a_b import from a."""
        root = self.folder.parent if self.folder.name.startswith(self.folder.parent.name) else self.folder
        files = []
        for folder, inner, names in os.walk(root, followlinks=True):
            inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
        return sorted(file for file in files if file.is_file())


@dataclass(frozen=True)
class GameSuite:
    settings: GamesConfig
    games: list[Game]
    episodes: list[Sample]
    is_playpens: bool
    """Whether these are the episodes that playpen scores."""

    @property
    def measure(self) -> Literal["clemscore", "statscore"]:
        def is_static(game: Game) -> bool:
            tags = game.spec.get("benchmark", [])
            return game.folder.parent.name == "static" or any(tag.startswith("static") for tag in tags)

        return "statscore" if all(map(is_static, self.games)) else "clemscore"


def find_game_suite(suite: SuiteConfig, downloads: Path) -> GameSuite:
    assert suite.games
    files = find_files(suite.games.playpen_instances or (), downloads)
    game_suite, python = plan_games(suite, [file for own in files.values() for file in own]), suite.games.python
    with ThreadPoolExecutor(_GAMES_LOADED_AT_ONCE) as pool:
        list(pool.map(lambda game: require_loadable(python, game.folder, game.name), game_suite.games))
    return game_suite


def plan_games(suite: SuiteConfig, instance_files: Sequence[Path]) -> GameSuite:
    assert suite.games
    settings = suite.games
    games, listed = _chosen_games(settings), _listed(instance_files) if instance_files else None
    episodes, is_whole = [], _asks_as_playpen_does(suite)
    for game in games:
        instances = list(game.instances())
        if len(set(instances)) < len(instances):
            raise BadInput(f"{game.name} has two instances with one experiment and game_id.")
        if listed is not None:
            if unknown := sorted({one for one in listed if one[0] == game.name} - set(instances)):
                raise BadInput(
                    f"games.playpen_instances lists {'/'.join(map(str, unknown[0]))}, which this checkout lacks. "
                    "Check out the version of clembench that the list was made for."
                )
            instances = [one for one in instances if one in listed]
        chosen = _spread_over_experiments(instances, suite.limit)
        is_whole &= chosen == instances
        folder = game.folder.relative_to(settings.clembench).as_posix()
        episodes += [_episode(folder, *instance) for instance in chosen]
    playing = {episode.source for episode in episodes}
    if not playing or (settings.names and len(playing) < len(games)):
        raise BadInput(
            f"There is no instance of {next(game.name for game in games if game.name not in playing)} to play."
        )
    is_whole &= {one[0] for one in listed or ()} <= {game.name for game in _all_games(Path(settings.clembench))}
    return GameSuite(settings, [game for game in games if game.name in playing], episodes, is_whole)


def _asks_as_playpen_does(suite: SuiteConfig) -> bool:
    assert suite.games
    lists = suite.games.playpen_instances or [""]
    is_validation = all("validation" in "/".join(source.split("/")[-2:]) for source in lists)
    return is_validation and suite.games.benchmark in _PLAYPENS_BENCHMARKS and not suite.prompt.get("truncation")


def _spread_over_experiments(instances: list[Instance], limit: int | None) -> list[Instance]:
    """Take instances from each experiment in turn, up to the limit, and return them in their original order."""
    seen, turns = Counter[str](), {}
    for instance in instances:
        seen[instance[1]] += 1
        turns[instance] = seen[instance[1]]
    chosen = set(sorted(instances, key=turns.__getitem__)[:limit])
    return [instance for instance in instances if instance in chosen]


def clemcore_version(python: str) -> str:
    question = "from importlib.metadata import version; print(version('clemcore'))"
    try:
        answer = subprocess.run([python, "-c", question], capture_output=True, text=True, check=False).stdout.strip()
    except OSError as error:
        raise BadInput(f"games.python: cannot run {python}: {error.strerror}.") from None
    if not answer.startswith(_CLEMCORE):
        has = f"clemcore {answer}" if answer else "no clemcore"
        raise BadInput(f"games.python: {python} has {has}. Install clemcore==3.3.1 into an environment of its own.")
    return answer


def _chosen_games(settings: GamesConfig) -> list[Game]:
    found = {game.name: game for game in _all_games(Path(settings.clembench))}
    if not found:
        raise BadInput(f"games.clembench: there is no clemgame.json under {settings.clembench}.")
    if unknown := [name for name in settings.names if name not in found]:
        raise BadInput(f"games.names: the checkout has no game {unknown[0]!r}. {did_you_mean(unknown[0], found)}")
    tagged = [game for game in found.values() if settings.benchmark in game.spec.get("benchmark", [])]
    if not (games := [found[name] for name in dict.fromkeys(settings.names)] or tagged):
        tags = sorted({tag for game in found.values() for tag in game.spec.get("benchmark", [])})
        raise BadInput(f"games.benchmark: no game has the tag {settings.benchmark!r}. There are: {', '.join(tags)}.")
    if visual := [game.name for game in games if game.spec.get("image", "none") != "none"]:
        raise BadInput(f"{visual[0]} shows images, and games are played in text only.")
    return games


def _all_games(clembench: Path) -> Iterator[Game]:
    for depth in range(_DEEPEST + 1):
        for file in sorted(clembench.glob("[!.]*/" * depth + "clemgame.json")):
            specs = _read(file)
            for spec in specs if isinstance(specs, list) else [specs]:
                if not isinstance(spec, dict) or "game_name" not in spec:
                    raise BadInput(f"{file} names no game.")
                yield Game(spec["game_name"], file.parent, spec)


def _listed(files: Sequence[Path]) -> set[Instance]:
    listed = set()
    for file in files:
        for row in DataFile(file, ("game", "experiment", "task_id")).rows():
            game, experiment, number = (
                get_field(row.fields or {}, (name,)) for name in ("game", "experiment", "task_id")
            )
            if game is None or experiment is None or not str(number).isdecimal():
                raise BadInput(f"{file}, row {row.number}: it needs a game, an experiment and a whole task_id.")
            listed.add((str(game), str(experiment), int(number)))
    return listed


def _episode(folder: str, game: str, experiment: str, number: int) -> Sample:
    columns = {"game": game, "folder": folder, "experiment": experiment, "instance": number}
    return Sample(f"{game}/{experiment}/{number}", "", set="test", source=game, columns=columns)


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot read {file}: {error}") from None
