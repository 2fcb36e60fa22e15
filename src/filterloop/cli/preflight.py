"""What can be refused before any server is started or any model loaded."""

from pathlib import Path

from filterloop.config.schema import Config
from filterloop.config.task import GENERATED
from filterloop.curriculum.feasibility import require_feasible
from filterloop.errors import BadInput


def require_runnable(config: Config) -> None:
    require_feasible(config)
    data = config.data
    specs = [("train", data.train), ("test", data.test), *(("validation", spec) for spec in data.validation.values())]
    for split, spec in specs:
        for source in spec if isinstance(spec, list) else ():
            if not source.startswith(GENERATED) and not Path(source).is_file():
                raise BadInput(
                    f"data.{split}: there is no file {source}. Paths are relative to the config that holds them."
                )
