"""`diptych caption`."""

import errno
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych import console
from diptych.data.writers.captions import side_files, write_captions
from diptych.data.dataset import Skipped
from diptych.data.reading import read_pictures, warn_of_skipped
from diptych.data.sources.names import Source
from diptych.data.writers.tables import check_target
from diptych.errors import InputError
from diptych.files import write_new
from diptych.methods.caption.model import Captioner
from diptych.methods.ground.model import Grounded
from diptych.models.folder import GROUNDED
from diptych.options import as_list
from diptych.commands.config import CaptioningOptions
from diptych.commands.loading import kind_of_model, open_loaded

_WRITTEN_TOGETHER = 512  # side files, so that an interrupted job keeps most of its work


def caption(
    model: str | os.PathLike[str] | Captioner | Grounded, files: Source | Sequence[Source], **options: Any
) -> dict[str, Any]:
    """Caption pictures and videos, given as files, folders or tables. Returns what `diptych caption --json` prints."""
    settings, sources = CaptioningOptions.parse(options), as_list(files)
    settings.check_decoding()
    unused = "text_column", "label_column", "label_level", "class_names", "group"
    settings.require("captioning uses no texts, labels or groups", False, *unused)
    if settings.out is not None:
        if settings.side_files:
            raise InputError("Give --out or --side-files, not both.")
        check_target(settings.out)
    pictures, skipped = read_pictures(sources, settings)
    targets: list[Path] = side_files(pictures) if settings.side_files else []
    captioner: Captioner | Grounded
    if kind_of_model(model) == GROUNDED:
        captioner = open_loaded(Grounded, model, settings, pictures)
    else:
        captioner = open_loaded(Captioner, model, settings, pictures)
    captioner.rules(settings)
    kept = [str(target) for target in targets if os.path.lexists(target)]
    captions: list[str] = []
    written: list[str] = []
    unwritten: list[Skipped] = []
    if settings.side_files:
        open_ones = [
            (one, target) for one, target in zip(pictures, targets, strict=True) if not os.path.lexists(target)
        ]
        pictures = [picture for picture, _ in open_ones]
        for start in range(0, len(pictures), _WRITTEN_TOGETHER):
            captions += captioner.captions_of(pictures[start : start + _WRITTEN_TOGETHER], settings)
            for (picture, target), text in zip(open_ones[start:], captions[start:], strict=False):
                try:
                    (written if write_new(target, f"{text}\n".encode()) else kept).append(str(target))
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    unwritten.append(Skipped(picture.name, f"cannot write {target.name}: {error.strerror}"))
        warn_of_skipped(unwritten, "the side files")
        if kept:
            console.warn(
                f"Left {console.counted(len(kept), 'side file')} unchanged, such as {console.one_line(kept[0])}."
            )
    else:
        captions = captioner.captions_of(pictures, settings)
    if settings.out is not None:
        write_captions(settings.out, pictures, captions, sources)
        written = [str(settings.out)]
    return {
        "captions": [picture.names | {"text": text} for picture, text in zip(pictures, captions, strict=True)],
        "lang": settings.lang or (captioner.languages[0] if isinstance(captioner, Captioner) else None),
        "written": written,
        "kept": kept,
        "skipped": [asdict(entry) for entry in (*skipped, *unwritten)],
    }
