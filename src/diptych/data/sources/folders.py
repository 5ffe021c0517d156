"""A folder of images as rows: with captions or YOLO's labels in side files, in class folders, or plain."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from diptych.data.config import DataOptions
from diptych.data.media.images import IMAGE_SUFFIXES, MEDIA_SUFFIXES
from diptych.data.rows import Listing, Problem, Row
from diptych.data.sources.class_folders import Chain, find_classes
from diptych.data.sources.side_files import find_side_files, read_captions
from diptych.data.sources.walking import Tree, walk
from diptych.data.sources.yolo import read_objects
from diptych.errors import InputError

_HINT = "Put a .txt caption beside each image, or sort the images into a folder for each class."
_NOTHING = [""]


@dataclass
class _Annotations:
    """By image."""

    description: str = "a folder of images"
    hint: str = _HINT
    captions: dict[Path, list[str]] = field(default_factory=dict)
    labels: dict[Path, list[str]] = field(default_factory=dict)
    problems: dict[Path, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # for commands that learn or score the texts


def list_folder(
    folder: Path, options: DataOptions, secondary: bool, wanted: Collection[str], splits: Mapping[Path, str]
) -> Listing:
    """With `splits`, only those inner folders are listed, and all in the same way."""
    suffixes = MEDIA_SUFFIXES if options.TAKES_VIDEOS else IMAGE_SUFFIXES
    tree: Tree = {}
    tops: dict[Path, Path] = {}  # by a folder with images: where its class folders begin
    images: dict[Path, list[Path]] = {}  # by folder
    for top in splits or [folder]:
        subtree = walk(top)
        tree |= subtree
        for parent, names in subtree.items():
            if paths := [parent / name for name in names if name.lower().endswith(suffixes)]:
                tops[parent] = top
                images[parent] = paths
    if not tops:
        raise InputError(f"There is no image in {folder}. Pass a folder of images, or a table that lists them.")
    if not splits:
        # An archive often unpacks into one more folder, which is no class.
        tops = dict.fromkeys(tops, Path(os.path.commonpath(list(tops))))
    annotations = _annotations(folder, images, tops, tree, options, secondary, bool(splits))
    needs_text = bool({"text", "label"} & set(wanted))
    remarks = list(annotations.remarks)
    if needs_text:
        remarks += annotations.advice
    rows = []
    for parent, paths in images.items():
        prefix = "".join(f"{name}/" for name in parent.relative_to(folder).parts)
        split = splits.get(tops[parent], "") if len(splits) > 1 else ""
        for path in paths:
            if needs_text and path in annotations.problems:
                rows.append(Row(prefix + path.name, split=split, content=Problem(annotations.problems[path])))
                annotations.files.append(path)
                continue
            texts = product(annotations.labels.get(path) or _NOTHING, annotations.captions.get(path) or _NOTHING)
            rows += [Row(prefix + path.name, text, label, split=split, content=path) for label, text in texts]
    roles = {"image"}
    if annotations.captions:
        roles.add("text")
    if annotations.labels:
        roles.add("label")
    return Listing(
        rows, frozenset(roles), annotations.description, annotations.hint, remarks=remarks, files=annotations.files
    )


def _annotations(
    folder: Path,
    images: Mapping[Path, list[Path]],
    tops: Mapping[Path, Path],
    tree: Tree,
    options: DataOptions,
    secondary: bool,
    is_split: bool,
) -> _Annotations:
    """A split may have one class only."""
    decoding = options.decoding(secondary)
    all_images = [path for paths in images.values() for path in paths]
    side_files = find_side_files(all_images, tree)
    if (objects := read_objects(images, side_files.get(".txt", {}), decoding)) is not None:
        if objects.names_file is None and options.class_names is None:
            return _Annotations(
                hint="Its .txt files are YOLO's. Name their classes in a classes.txt, or with --class-names."
            )
        description = f"YOLO's labels, named by {objects.names_file or options.class_names}"
        return _Annotations(description, labels=objects.labels, problems=objects.problems, files=objects.files)

    chains = {parent: parent.relative_to(top).parts for parent, top in tops.items()}
    parts: dict[Path, list[Chain]] = {top: [] for top in tops.values()}
    for parent, top in tops.items():
        parts[top] += [chains[parent]] * len(images[parent])
    classes = find_classes(parts.values(), options, folder)
    names = set(classes.labels.values()) - {""}
    has_classes = len(names) > 1 or bool(is_split and names - {"images"})
    captions = read_captions(side_files, decoding)
    captioned = sum(map(bool, captions.lines.values()))
    # A few notes among class folders are no captions.
    if captioned >= (len(all_images) / 2 if has_classes else 1):
        suffixes = " or ".join(sorted({file.suffix.lower() for file in captions.files.values()}))
        files = list(captions.files.values())
        description = f"images with {suffixes} captions"
        return _Annotations(description, _HINT, captions.lines, {}, captions.problems, files, captions.remarks)
    if not has_classes:
        return _Annotations()
    labels = {path: [classes.labels[chains[parent]]] for parent, paths in images.items() for path in paths}
    advice = list(classes.advice)
    if captioned:
        advice.append(
            f"Only {captioned:,} of the {len(all_images):,} images in {folder} have a caption, so none is used."
        )
    return _Annotations("a folder for each class", labels=labels, remarks=classes.remarks, advice=advice)
