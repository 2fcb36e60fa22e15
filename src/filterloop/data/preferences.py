"""Reading preference pairs and supervised examples, from all that samples are read from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filterloop import plugins
from filterloop.config.task import DataConfig
from filterloop.data.cells import read_cells
from filterloop.data.data_files import DataFile
from filterloop.data.fields import ANSWER_KEYS, Fields, column_name
from filterloop.data.mapping import map_columns
from filterloop.data.reading import Vet
from filterloop.data.reply_forms import CHOSEN_KEYS, REJECTED_KEYS, RESPONSE_KEYS, example_row, pair_row
from filterloop.data.rows import Row, require_shallow
from filterloop.data.splits import SplitReader
from filterloop.records.preferences import Example, Pair

_TEXT_COLUMNS = (*CHOSEN_KEYS, *REJECTED_KEYS, *RESPONSE_KEYS, *ANSWER_KEYS, "instruction", "input", "system")


class _ReplyReader(SplitReader):
    """Only a user's own `data.format` counts here. It is applied first."""

    def __init__(self, settings: DataConfig, vet: Vet = lambda sample: None, **options: Any) -> None:
        super().__init__(settings, vet, **options)
        own = self._format if plugins.is_reference(settings.format) else dict
        self._format = lambda row: self._rewrite(own(row))

    def _rewrite(self, row: Fields) -> Fields:
        raise NotImplementedError

    def _rows(self, source: str, seed: str) -> Iterator[Row]:
        """A reply in a table's cell keeps its spaces, and stays text even if it looks like a list."""
        if not Path(source).is_file() or (file := DataFile(Path(source), _TEXT_COLUMNS)).kind != "table":
            yield from super()._rows(source, seed)
            return
        columns = self._settings.columns
        roles = {column_name(column): str(role) for role, column in columns.items() if column}
        roles |= {name: "completion" for name in (*_TEXT_COLUMNS, *roles) if roles.get(name, name) in _TEXT_COLUMNS}
        for row in file.rows(self.remarks):
            try:
                require_shallow(fields := read_cells(row.fields, roles, reads_spans=False))
                yield row if row.problem else Row(row.number, map_columns(fields, columns))
            except ValueError as error:
                yield Row(row.number, {}, str(error))


class PairReader(_ReplyReader):
    """`Pair.of` takes any sample that this makes: those given to `vet`, and those that `write` stores."""

    def _rewrite(self, row: Fields) -> Fields:
        return pair_row(row)

    def pairs(self) -> Iterator[Pair]:
        """Those of `data.train`."""
        return map(Pair.of, self.samples("train", "train", self._settings.train))


class ExampleReader(_ReplyReader):
    """`Example.of` takes any sample that this makes."""

    def _rewrite(self, row: Fields) -> Fields:
        return example_row(row)

    def examples(self) -> Iterator[Example]:
        """Those of `data.train`."""
        return map(Example.of, self.samples("train", "train", self._settings.train))
