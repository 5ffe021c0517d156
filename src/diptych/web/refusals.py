"""Errors as responses, in the form that OpenAI's clients read."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import Response

from diptych.errors import InputError


class NotFoundError(InputError):
    """No model, index or picture has that name."""


def error_body(status: int, message: str) -> dict[str, dict[str, str]]:
    return {"error": {"message": message, "type": HTTPStatus(status).name.lower()}}


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(error_body(status, message)), status, headers, "application/json")
