"""What an index says about itself."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from diptych.errors import InputError
from diptych.files import read_versioned, write_json

FORMAT_VERSION = 2
MANIFEST_FILE = "diptych-index.json"
Arithmetic = Literal["floats", "int8", "ONNX int8"]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str  # a hub name with its revision, or an absolute path
    model_from_here: str | None = None  # for when both have been moved
    fingerprint: str  # of the weights; an ONNX export has that of the model that it came from
    arithmetic: Arithmetic = "floats"  # that its images are embedded in
    width: int = Field(gt=0)
    frames: int = Field(gt=0)  # of each video
    sources: tuple[str, ...] = ()  # of rows that do not know theirs, which are those of format 1
    columns: tuple[str, ...] = ()
    forms: dict[str, tuple[str, ...]] = {}  # that each column's cells have
    has_camera_dates: bool = False  # whether they were looked for, from its first row on
    runs: int = Field(default=0, ge=0)
    has_hidden: bool = False
    has_remains: bool = False  # of deleted rows, in its files
    is_erasing: bool = False  # whether files may still hold rows that were pruned
    is_complete: bool = False
    approximate: bool | None = None  # if the user has chosen
    clustered_at: int = Field(default=0, ge=0)  # the rows that there were when its clusters were found
    clusters: int = Field(default=0, ge=0)  # 0 if every search is exact

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not is_index(folder):
            raise InputError(f"There is no index at {folder}. Make one with: diptych index MODEL DATA --out INDEX")
        try:
            return cls.model_validate(read_versioned(folder / MANIFEST_FILE, FORMAT_VERSION))
        except ValidationError as error:
            raise InputError(f"{folder / MANIFEST_FILE} is damaged at {error.errors()[0]['loc'][0]}.") from error

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")})

    def naming(self, model: str, folder: Path) -> "Manifest":
        relative = None
        with suppress(ValueError):  # On Windows, another drive.
            relative = Path(os.path.relpath(model, folder)).as_posix() if os.path.isabs(model) else None
        return self.model_copy(update={"model": model, "model_from_here": relative})

    def find_model(self, folder: Path, advice: str = "Give its place as --model.") -> str:
        if not os.path.isabs(self.model) and self.model_from_here is None:
            return self.model
        for path in (self.model_from_here and os.path.abspath(folder / self.model_from_here), self.model):
            if path and os.path.isdir(path):
                return path
        raise InputError(f"{folder} was made with the model in {self.model}, which is gone. {advice}")

    def require(self, fingerprint: str, folder: Path) -> None:
        if fingerprint != self.fingerprint:
            raise InputError(
                f"{folder} was made with other weights (those that {self.model} had then), and two models' "
                "embeddings cannot be compared. Use that model, or make a new index with this one."
            )

    def require_arithmetic(self, arithmetic: Arithmetic, folder: Path) -> None:
        """A query may be embedded in any precision. Rows in two would be ranked unevenly."""
        if arithmetic != self.arithmetic:
            raise InputError(
                f"{folder} was made in {self.arithmetic}, not in {arithmetic}, and its images must all be "
                f"embedded alike. Add them with {self.model} and its --precision, or make a new index."
            )


def is_index(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file()
