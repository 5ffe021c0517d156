"""The folder that holds a user's classes, labels and decisions."""

import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from diptych.console import counted, printable
from diptych.data.media.images import ImageRef, UnreadableImageError, as_image_ref
from diptych.data.rows import clean
from diptych.data.writers.tables import path_from
from diptych.errors import InputError
from diptych.files import is_foreign, read_versioned, write_json, write_new
from diptych.indexing.store import Hit
from diptych.workbench.history import Change, History
from diptych.workbench.sheets import Row, Sheet

FORMAT_VERSION = 1
MARK_FILE = "diptych-workbench.json"
MOST_CLASSES = 1000
LONGEST_CLASS = 200
KEEP = "keep"
LEAVE_OUT = "leave out"
_LOCK_FILE = "diptych-workbench.lock"
_KEY = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Undone:
    images: list[str]  # the keys of those whose labels are as before
    stayed: int  # rows that have been changed again since


@dataclass(frozen=True)
class Decision:
    image: Hit
    finding: str  # its kind
    decision: str


class Workspace:
    """Images are known by their content, so a label follows a photo that moves, and holds for its copies."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))
        self._guard = threading.RLock()
        self._classes = Sheet(self.folder / "classes.csv", ("class name", "place"), lambda row: row["class name"])
        self._labels = Sheet(self.folder / "labels.csv", ("image", "label", "id"), self._content_of)
        self._decisions = Sheet(self.folder / "decisions.csv", ("image", "finding", "decision", "id"), _decision_key)
        self._history = History(self.folder / "history", (self._classes, self._labels, self._decisions))
        self._lock = _taken(self.folder)

    def close(self) -> None:
        self._lock.release()

    @property
    def labels_file(self) -> Path:
        return self._labels.path

    def labels(self) -> dict[str, str]:
        """By their images' keys."""
        with self._guard:
            return {key: row["label"] for key, row in self._labels.rows.items() if row["label"]}

    def classes(self) -> list[str]:
        """In the order in which they were made."""
        with self._guard:
            rows = self._classes.rows
            made = sorted(rows, key=lambda name: _place_of(rows[name]))
            return [name for name in dict.fromkeys([*made, *self.labels().values()]) if name]

    def decisions(self, finding: str, images: Sequence[Hit]) -> list[str | None]:
        with self._guard:
            rows = self._decisions.rows
        keys = (_decision_key({"finding": finding, "image": self._name_of(image)}) for image in images)
        return [rows[key]["decision"] if key in rows else None for key in keys]

    def left_out(self) -> set[str]:
        """The keys of those images of which no copy was kept."""
        with self._guard:
            return _left_out(list(self._decisions.rows.values()))

    def last_change(self) -> Change | None:
        with self._guard:
            return self._history.last()

    def label(self, labelled: Sequence[tuple[Hit, str | None]]) -> Change | None:
        """None removes an image's label. A new name makes a class."""
        with self._guard:
            rows = {image.key: self._labelled(image, label) for image, label in labelled}
            names = list(dict.fromkeys(row["label"] for row in rows.values() if row))
            images = counted(len(rows), "image")
            summary = f"{images} as {names[0]}" if len(names) == 1 else f"{images} {'' if names else 'un'}labelled"
            # A file that has been written anew is another image.
            files = {row["image"] for row in rows.values() if row}
            former = {key: row | {"image": ""} for key, row in self._labels.rows.items() if row["image"] in files}
            return self._history.commit(
                summary, {self._classes: self._new_classes(names), self._labels: {**former, **rows}}
            )

    def add_classes(self, names: Sequence[str]) -> Change | None:
        with self._guard:
            new = self._new_classes(list(map(class_name, names)))
            return self._history.commit(f"{counted(len(new), 'class')} made", {self._classes: new})

    def rename_class(self, old: str, new: str | None) -> Change | None:
        """The name of another class joins the two. None removes the class, with its labels."""
        with self._guard:
            if old not in self.classes():
                raise InputError(f"There is no class '{old}'.")
            name = None if new is None else class_name(new)
            rows = {key: row for key, row in self._labels.rows.items() if row["label"] == old}
            labels = {key: None if name is None else row | {"label": name} for key, row in rows.items()}
            classes = {} if name == old else {old: None, **self._new_classes([] if name is None else [name])}
            if name is not None and (row := classes.get(name)) and old in self._classes.rows:
                classes[name] = self._classes.rows[old] | {"class name": row["class name"]}  # It keeps its key.
            summary = f"{old} removed" if name is None else f"{old} renamed to {name}"
            return self._history.commit(summary, {self._classes: classes, self._labels: labels})

    def decide(self, decisions: Sequence[Decision], labelled: Sequence[tuple[Hit, str]] = ()) -> Change | None:
        """An image that is left out loses its label, so that no training reads it."""
        with self._guard:
            rows = {}
            for decided in decisions:
                row = {"image": self._name_of(decided.image), "finding": decided.finding}
                key = _decision_key(row)
                rows[key] = self._decisions.rows.get(key, {}) | row
                rows[key] |= {"decision": decided.decision, "id": decided.image.key}
            labels = {image.key: self._labelled(image, label) for image, label in labelled}
            classes = self._new_classes([row["label"] for row in labels.values() if row])
            labels |= dict.fromkeys(_left_out(list(rows.values())))
            summary = f"a decision on {counted(len(rows), 'image')}"
            return self._history.commit(summary, {self._classes: classes, self._labels: labels, self._decisions: rows})

    def follow(self, hits_of: Callable[[Sequence[str]], list[Hit]]) -> list[str]:
        """Point the labels at the places where their images are now. Returns the files that hold other images now.

        Such a row loses its path, so that no training reads it, and gets one again if its image comes back.
        """
        with self._guard:
            rows = self._labels.rows
            files = {image.key: self._file_of(image) for image in hits_of(list(rows))}
            replaced = [key for key, row in rows.items() if key not in files and self._is_replaced(key, row["image"])]
            files |= dict.fromkeys(replaced, "")
            moved = {
                key: rows[key] | {"image": name, "id": key} for key, name in files.items() if name != rows[key]["image"]
            }
            if moved:
                self._labels.change(moved)
            return [rows[key]["image"] for key in replaced]

    def undo(self, change_id: str) -> Undone:
        with self._guard:
            keys, stayed = self._history.undo(change_id)
            return Undone(keys.get(self._labels, []), stayed)

    def _is_replaced(self, key: str, name: str) -> bool:
        if name in ("", f"images/{key}.jpg"):
            return False
        try:
            return as_image_ref(self.folder / name).key != key
        except UnreadableImageError:
            return False  # Training names it as skipped.

    def _new_classes(self, names: Sequence[str]) -> dict[str, Row | None]:
        if len({*self.classes(), *names}) > MOST_CLASSES:
            raise InputError(f"That makes over {MOST_CLASSES:,} classes.")
        rows = self._classes.rows
        last = max((int(row["place"]) for row in rows.values() if row["place"].isdecimal()), default=0)
        new = (name for name in dict.fromkeys(names) if name not in rows)
        return {name: {"class name": name, "place": str(place)} for place, name in enumerate(new, last + 1)}

    def _labelled(self, image: Hit, label: str | None) -> Row | None:
        if label is None:
            return None
        own = {"image": self._file_of(image), "label": class_name(label), "id": image.key}
        return self._labels.rows.get(image.key, {}) | own

    def _file_of(self, image: Hit) -> str:
        """Training reads files. Of an image inside a table or a shard, the index's copy becomes one."""
        name = self._name_of(image)
        if image.copy is not None and not (self.folder / name).exists():
            write_new(self.folder / name, image.copy)
        return name

    def _name_of(self, image: Hit) -> str:
        if image.copy is not None:
            return f"images/{image.key}.jpg"
        return path_from(self.folder, ImageRef(image.image, Path(image.image), image.key))

    def _content_of(self, row: Row) -> str:
        """A row that was added by hand has no id yet."""
        if _KEY.fullmatch(row["id"]):
            return row["id"]
        try:
            return as_image_ref(self.folder / row["image"]).key
        except UnreadableImageError as error:
            name = os.path.basename(row["image"])
            raise InputError(f"Its image '{name}' cannot be read: {error.reason}.") from error


def class_name(name: str) -> str:
    """As a table gives it back."""
    tidy = clean(" ".join(name.split()))
    if not 0 < len(tidy) <= LONGEST_CLASS or printable(tidy) != tidy:
        raise InputError(f"A class needs a name of 1 to {LONGEST_CLASS} characters, none of them a control character.")
    if tidy[0] + tidy[-1] in ("[]", "{}"):
        raise InputError("A class's name cannot stand in brackets, since a table would read it as a list.")
    return tidy


def _place_of(row: Row) -> float:
    return int(row["place"]) if row["place"].isdecimal() else math.inf


def _decision_key(row: Row) -> str:
    return f"{row['finding']}:{os.path.normpath(row['image'])}"


def _left_out(decisions: Sequence[Row]) -> set[str]:
    kept = {(row["finding"], row["id"]) for row in decisions if row["decision"] == KEEP}
    return {row["id"] for row in decisions if row["decision"] == LEAVE_OUT and (row["finding"], row["id"]) not in kept}


def _taken(folder: Path) -> FileLock:
    """Held against other servers."""
    if (folder / MARK_FILE).is_file():
        read_versioned(folder / MARK_FILE, FORMAT_VERSION)
    elif is_foreign(folder, _LOCK_FILE):
        raise InputError(f"--out {folder} is in use, and not by the page. Give a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK_FILE, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another server is labelling into {folder}. Use its page, or give another --out.") from error
    write_json(folder / MARK_FILE, {"format_version": FORMAT_VERSION})
    return lock
