"""Options of `diptych serve`. Imports no torch."""

import ipaddress
import os
import re
from pathlib import Path

from diptych.data.config import DataOptions
from diptych.engine.config import MachineOptions
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, Names, section
from diptych.shared.vlm.config import TileOptions

TOKEN_VARIABLE = "DIPTYCH_TOKEN"
_address = section("Address")
_limits = section("Limits")


class ServeOptions(MachineOptions, TileOptions, DataOptions):
    out: Path | None = section("Output")(
        None, "Folder for the labels, decisions and classifiers that are made on the page. Default: labelling is off."
    )
    encoder: Name | None = section("Starting point")(
        None, f"The model that indexes a folder or a table of images. Default: {DEFAULT_MODEL}."
    )

    host: str = _address(
        "127.0.0.1", "Address to listen on. Any address other than loopback needs a token.", min_length=1
    )
    port: int = _address(8000, "Port to listen on. 0 picks a free port.", ge=0, le=65535)
    token: str | None = _address(
        None, f"Bearer token that clients must send. Default: {TOKEN_VARIABLE}, which `ps` does not show."
    )
    allow_host: Names = _address(
        [], "Another host name by which clients may reach the server; may repeat. Needs a token."
    )

    max_queue: int = _limits(
        64, "Maximum number of POST requests queued or running at once. Further ones get HTTP 429.", ge=1, le=10_000
    )
    max_upload: float = _limits(
        32.0, "Maximum size of a request body, in megabytes. A larger one gets HTTP 413.", gt=0, le=1000
    )
    batch_size: int = _limits(
        32, "Maximum number of texts or images that a model processes in one batch.", ge=1, le=4096
    )

    def with_token(self) -> "ServeOptions":
        token = self.token
        if token is None:
            token = os.environ.get(TOKEN_VARIABLE) or None
        if token is not None and not re.fullmatch("[!-~]+", token):
            raise InputError("A token is made of ASCII letters, digits and signs, without spaces.")
        if token is None and (self.allow_host or not is_loopback(self.host)):
            cause = "--allow-host" if self.allow_host else f"--host {self.host}"
            raise InputError(f"With {cause}, others can reach the server. Set {TOKEN_VARIABLE}, or give --token.")
        return self.replace(token=token)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
