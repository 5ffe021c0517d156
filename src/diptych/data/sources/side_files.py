"""The small files that belong to single images, and the captions in them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.data.rows import clean
from diptych.data.sources.walking import Tree
from diptych.data.tables.table import MAX_CELL_CHARACTERS
from diptych.data.text.files import Decoding, decode, find_encoding, is_unicode, lines_of, remarks_on
from diptych.data.text.prose import is_data, is_prose, json_in
from diptych.errors import InputError

MAX_BYTES = 4 * MAX_CELL_CHARACTERS
_FOR_CAPTIONS = (".txt", ".caption", ".captions", ".cap", ".text")  # in the order of preference
_CAPTION_KEYS = ("caption", "captions", "text")
_FILES_PROBED = 50

SideFiles = dict[Path, Path]  # by image


@dataclass
class Texts:
    """By image."""

    texts: dict[Path, str] = field(default_factory=dict)
    problems: dict[Path, str] = field(default_factory=dict)  # why a side file cannot be read
    remarks: list[str] = field(default_factory=list)


@dataclass
class Captions:
    lines: dict[Path, list[str]] = field(default_factory=dict)  # by image
    problems: dict[Path, str] = field(default_factory=dict)
    files: SideFiles = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


def find_side_files(images: Iterable[Path], tree: Tree) -> dict[str, SideFiles]:
    """By suffix. photo.jpg.txt comes before photo.txt."""
    by_stem: dict[tuple[Path, str], list[str]] = defaultdict(list)
    for parent, names in tree.items():
        for name in names:
            if not name.lower().endswith(MEDIA_SUFFIXES):
                by_stem[parent, clean(os.path.splitext(name)[0])].append(name)
    by_suffix: dict[str, SideFiles] = defaultdict(dict)
    if not by_stem:
        return by_suffix
    for image in images:
        for stem in (image.stem, image.name):
            for name in by_stem.get((image.parent, clean(stem)), ()):
                by_suffix[os.path.splitext(name)[1].lower()][image] = image.with_name(name)
    return by_suffix


def read_captions(side_files: Mapping[str, SideFiles], decoding: Decoding) -> Captions:
    """A suffix is judged by all its files together, so that a folder is read in one way."""
    captions = Captions()
    for suffix in sorted(side_files, key=_preference):
        files = {image: file for image, file in side_files[suffix].items() if image not in captions.files}
        if not _hold_captions(suffix, files, decoding):
            continue
        read = read_texts(files, decoding)
        captions.remarks += read.remarks
        captions.problems |= read.problems
        for image, text in read.texts.items():
            lines = _captions_in_json(text)
            # Among words, a lone number is a year or a name.
            if not lines and (text.strip().isdecimal() or not is_data(text)):
                lines = lines_of(text)
            if lines or not text.strip():
                captions.lines[image] = list(map(clean, lines))
                captions.files[image] = files[image]
    return captions


def _preference(suffix: str) -> int:
    return _FOR_CAPTIONS.index(suffix) if suffix in _FOR_CAPTIONS else len(_FOR_CAPTIONS)


def read_texts(files: SideFiles, decoding: Decoding) -> Texts:
    """One caption is too short to tell a code page by, so those that are not Unicode are judged together."""
    read = Texts()
    others = {}
    for image, file in files.items():
        try:
            raw = _read(file)
            encoding = find_encoding(raw, file.name, Decoding(decoding.encoding, secondary=True))
            if is_unicode(encoding):
                read.texts[image] = decode(raw, encoding, file.name)
            else:
                others[image] = raw
        except InputError as error:
            read.problems[image] = str(error).rstrip(".")
    if others:
        joined = b"\n".join(others.values())
        first = files[next(iter(others))]
        name = f"{first}" + (f" and {len(others) - 1:,} more" if len(others) > 1 else "")
        encoding = decoding.encoding or find_encoding(joined, name, decoding)
        read.remarks = remarks_on(joined, encoding, name, decoding)
        for image, raw in others.items():
            try:
                read.texts[image] = decode(raw, encoding, files[image].name)
            except InputError as error:
                read.problems[image] = str(error).rstrip(".")
    return read


def probe(files: SideFiles, decoding: Decoding) -> list[str]:
    """The texts of a few, evenly spaced, without the empty ones."""
    sampled = dict(list(files.items())[:: 1 + len(files) // _FILES_PROBED])
    with suppress(InputError):  # Reading them in earnest says why.
        return [text for text in read_texts(sampled, decoding).texts.values() if text.strip()]
    return []


def _hold_captions(suffix: str, files: SideFiles, decoding: Decoding) -> bool:
    texts = probe(files, decoding)
    if suffix in _FOR_CAPTIONS:
        return 2 * sum(is_data(text) and not _captions_in_json(text) for text in texts) <= len(texts)
    return 2 * sum(bool(is_prose(text) or _captions_in_json(text)) for text in texts) > len(texts)


def _captions_in_json(text: str) -> list[str]:
    record = json_in(text)
    if not isinstance(record, dict):
        return []
    value = next((record[key] for key in _CAPTION_KEYS if key in record), None)
    listed = value if isinstance(value, list) else [value]
    texts = [item.encode(errors="replace").decode().strip() for item in listed if isinstance(item, str)]
    return [caption for caption in texts if caption and not is_data(caption)]


def _read(file: Path) -> bytes:
    try:
        if not file.is_file() or file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file.name} is no regular file, or is over the limit of {MAX_BYTES:,} bytes")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file.name}: {error.strerror}") from error
