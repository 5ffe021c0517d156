"""Filling a page's template."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from diptych.errors import InputError
from diptych.training.report.examples import thumbnail


def render(template: Path, **values: Any) -> bytes:
    """It may include the templates of this folder, and call `thumbnail`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template.name).render(thumbnail=cache(thumbnail), **values)
    return page.encode(errors="backslashreplace")


def check_page(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {path} must end in .html.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Move it, or give another --report.")
