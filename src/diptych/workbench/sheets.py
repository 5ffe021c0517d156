"""A CSV file that is the only record of its rows, so that what a user edits in it is kept."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from diptych.data.tables.opening import read_table
from diptych.data.writers.tables import delimited
from diptych.errors import InputError
from diptych.files import write_atomically

Row = dict[str, str]
Changes = Mapping[str, Row | None]  # by key; None removes the row


class Sheet:
    def __init__(self, path: Path, columns: Sequence[str], key_of: Callable[[Row], str]) -> None:
        """Other columns that the file has are carried along."""
        self.path = path
        self._columns = columns
        self._key_of = key_of
        self._rows: dict[str, Row] = {}
        self._stamp: tuple[int, ...] = ()

    @property
    def rows(self) -> Mapping[str, Row]:
        """As the file has them now. The mapping is never changed afterwards."""
        if (stamp := self._stamp_now()) != self._stamp:
            self._rows = self._read() if stamp else {}
            self._stamp = stamp
        return self._rows

    def change(self, changes: Changes) -> None:
        """They are on disk when this returns."""
        rows = {key: row for key, row in {**self.rows, **changes}.items() if row is not None}
        write_atomically(self.path, delimited(list(rows.values()), ",", columns=self._columns))
        self._rows = rows
        self._stamp = self._stamp_now()

    def _read(self) -> dict[str, Row]:
        table = read_table(self.path, lambda cells: len(set(cells) & set(self._columns)))
        if missing := [column for column in self._columns if column not in table.columns]:
            raise InputError(f"{self.path.name} lacks its column '{missing[0]}'. Put it back.")
        if len(set(table.columns)) < len(table.columns):
            raise InputError(f"Two columns of {self.path.name} have the same name. Rename one.")
        rows: dict[str, Row] = {}
        for line, cells in table.select(range(len(table.columns))):
            row = {column: str(cell or "").strip() for column, cell in zip(table.columns, cells, strict=True)}
            if not any(row.values()):
                continue
            try:
                key = self._key_of(row)
            except InputError as error:
                raise InputError(f"Mend line {line} of {self.path.name}. {error}") from error
            if rows.setdefault(key, row) is not row:
                raise InputError(
                    f"Line {line} of {self.path.name} repeats an earlier one's {self._columns[0]}. Keep one."
                )
        return rows

    def _stamp_now(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return ()
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
