"""YOLO's label files, whose boxes give each image the classes that it shows."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from diptych.data.rows import SPLITS, clean
from diptych.data.sources.side_files import SideFiles, probe, read_texts
from diptych.data.text.files import Decoding, lines_of, read_lines, read_text
from diptych.errors import InputError, first_line

# A class's number, and then a box or an outline in fractions of the image.
_OBJECT = re.compile(r"(\d{1,6})(?:\.0+)?(?:\s+-?(?:[0-2](?:\.\d*)?|\.\d+|\d(?:\.\d*)?e[+-]\d+)){4,}")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "data.yaml", "dataset.yaml", "data.yml")
_INNER_FOLDERS = {"images", "labels", "obj_train_data", *SPLITS}
_MAX_YAML_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Objects:
    labels: dict[Path, list[str]]  # by image
    problems: dict[Path, str]
    files: list[Path]
    names_file: Path | None  # Without one, the labels are numbers.


def read_objects(images: Mapping[Path, Sequence[Path]], beside: SideFiles, decoding: Decoding) -> Objects | None:
    """None unless the .txt files beside the images, or in `labels/` beside `images/`, are YOLO's.

    `images` are by folder.
    """
    files = beside or _in_labels_folder(images)
    texts = probe(files, decoding)
    if 2 * sum(_numbers_in(text) is not None for text in texts) <= len(texts):
        return None
    read = read_texts(files, decoding)
    names_files = {folder: _names_file(folder) for folder in {file.parent for file in files.values()}}
    names = {file: _read_names(file, decoding) for file in set(names_files.values()) if file}
    labels = {}
    for image, text in read.texts.items():
        numbers = _numbers_in(text)
        names_file = names_files[files[image].parent]
        if numbers is None:
            read.problems[image] = f"{files[image].name} has a line that is not a class's number and a box"
            continue
        unknown = [number for number in numbers if names_file is None or number not in names[names_file]]
        if names and unknown:
            read.problems[image] = f"{files[image].name} has the class {unknown[0]}, which has no name"
        else:
            labels[image] = [names[names_file][number] if names_file else number for number in numbers]
    return Objects(labels, read.problems, [*files.values(), *names], min(names, default=None))


def _numbers_in(text: str) -> list[str] | None:
    matches = list(map(_OBJECT.fullmatch, lines_of(text)))
    if not all(matches):
        return None
    return list(dict.fromkeys(str(int(match[1])) for match in matches if match))


def _in_labels_folder(images: Mapping[Path, Sequence[Path]]) -> SideFiles:
    folders = {parent: folder for parent in images if (folder := _labels_folder(parent))}
    files = {image: folder / f"{image.stem}.txt" for parent, folder in folders.items() for image in images[parent]}
    return {image: file for image, file in files.items() if os.path.isfile(file)}


def _labels_folder(folder: Path) -> Path | None:
    parts = Path(os.path.abspath(folder)).parts
    if "images" not in parts:
        return None
    last = len(parts) - 1 - parts[::-1].index("images")
    labels = Path(*parts[:last], "labels", *parts[last + 1 :])
    return labels if labels.is_dir() else None


def _names_file(folder: Path) -> Path | None:
    candidates = (ancestor / name for ancestor in _up_to_top(folder) for name in _NAME_FILES)
    return next((file for file in candidates if file.is_file()), None)


def _up_to_top(folder: Path) -> Iterator[Path]:
    """The folder and its parents, up to the top of the export. Whatever lies above it belongs to something else."""
    folder = Path(os.path.abspath(folder))
    for ancestor in (folder, *folder.parents):
        yield ancestor
        if ancestor.name.lower().rstrip("0123456789") not in _INNER_FOLDERS:
            return


def _read_names(path: Path, decoding: Decoding) -> dict[str, str]:
    decoding = Decoding(decoding.encoding, secondary=True)
    if path.suffix not in (".yaml", ".yml"):
        return {str(number): clean(name) for number, name in enumerate(read_lines(path, decoding))}
    try:
        # This loader leaves every value a string, "no" and "007" too.
        names = yaml.load(read_text(path, decoding)[:_MAX_YAML_CHARACTERS], yaml.BaseLoader)["names"]
        pairs = dict(names if isinstance(names, dict) else enumerate(names))
    except (yaml.YAMLError, RecursionError, KeyError, TypeError) as error:
        raise InputError(f"{path} should list the classes under 'names': {first_line(error)}") from error
    if isinstance(names, str) or not all(isinstance(name, str) for name in pairs.values()):
        raise InputError(f"{path} should list the classes under 'names', each as a text.")
    return {str(number): clean(name) for number, name in pairs.items()}
