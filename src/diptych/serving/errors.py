"""Errors as responses, in the form that OpenAI's clients read."""

import json
import re
import sys
from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import Response

from diptych.console import one_line
from diptych.errors import InputError

# The server knows its files by absolute paths. LanceDB quotes them without their first slash.
_PATH = re.compile(r"(?<![\w.:/])/[^\s/]+/|\b[A-Za-z]:[\\/][^\s/]|\\\\\w|\.lance\b")


class NotFoundError(InputError):
    """No model, index or image has that name."""


def without_paths(message: str) -> str:
    """A path may hold spaces, so a message that has one goes to the log as a whole."""
    if (shown := withheld(message)) != message:
        print(f"Error: {one_line(message)}", file=sys.stderr, flush=True)
    return shown


def withheld(message: str) -> str:
    """The same for a message that is in the log already."""
    return "The server cannot use one of its files. Its log has the cause." if _PATH.search(message) else message


def error_body(status: int, message: str) -> dict[str, dict[str, str]]:
    return {"error": {"message": without_paths(message), "type": HTTPStatus(status).name.lower()}}


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(error_body(status, message)), status, headers, "application/json")
