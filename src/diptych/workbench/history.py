"""Changes of several sheets, each stored so that it can be undone."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diptych.errors import InputError
from diptych.files import read_json, write_json
from diptych.workbench.sheets import Changes, Row, Sheet

_CHANGES_KEPT = 500
_CHANGE_FILE = re.compile(r"\d{20}\.json")


@dataclass(frozen=True)
class Change:
    id: str
    summary: str


class History:
    def __init__(self, folder: Path, sheets: Sequence[Sheet]) -> None:
        self._folder = folder
        self._sheets = {sheet.path.name: sheet for sheet in sheets}

    def last(self) -> Change | None:
        files = self._files()
        return Change(files[-1].stem, read_json(files[-1])["summary"]) if files else None

    def commit(self, summary: str, by_sheet: Mapping[Sheet, Changes]) -> Change | None:
        """The history is written first, so that a change which a kill cuts short can still be undone."""
        pairs = {}
        for sheet, changes in by_sheet.items():
            rows = sheet.rows
            if differing := {key: (rows.get(key), row) for key, row in changes.items() if rows.get(key) != row}:
                pairs[sheet.path.name] = differing
        if not pairs:
            return None
        earlier = self._files()
        number = max([time.time_ns(), *(int(path.stem) + 1 for path in earlier[-1:])])
        path = self._folder / f"{number:020}.json"
        write_json(path, {"summary": summary, "sheets": pairs})
        for name, differing in pairs.items():
            self._sheets[name].change({key: after for key, (_, after) in differing.items()})
        for old in earlier[:-_CHANGES_KEPT]:
            old.unlink()
        return Change(path.stem, summary)

    def undo(self, change_id: str) -> tuple[dict[Sheet, list[str]], int]:
        """The keys of the rows that are as before, and the number of those that have been changed again since."""
        path = next((path for path in self._files() if path.stem == change_id), None)
        if path is None:
            raise InputError("That change is undone already, or too old to undo.")
        stayed = 0
        keys = {}
        for name, changes in reversed(read_json(path)["sheets"].items()):
            sheet = self._sheets[name]
            rows = sheet.rows
            restored = {}
            for key, (before, after) in changes.items():
                if _said(rows.get(key)) == _said(after):
                    restored[key] = before
                elif _said(rows.get(key)) != _said(before):
                    stayed += 1
            sheet.change(restored)
            keys[sheet] = list(restored)
        path.unlink()
        return keys, stayed

    def _files(self) -> list[Path]:
        return sorted(path for path in self._folder.glob("*.json") if _CHANGE_FILE.fullmatch(path.name))


def _said(row: Row | None) -> tuple[str | None, ...] | None:
    """What counts of a row. Its path may have followed its image."""
    return None if row is None else (row.get("label"), row.get("decision"))
