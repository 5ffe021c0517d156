"""Transformers and diffusers without their progress bars and advice, which are meant for their own users."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quietly(library: Any) -> Iterator[None]:
    """The caller's settings come back afterwards."""
    logging = library.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
