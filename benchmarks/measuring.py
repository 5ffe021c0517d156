"""Running a command in a process of its own, with its wall time and peak memory as the system saw them."""

import json
import os
import subprocess
import sys
import time
from typing import Any


def python(*arguments: object) -> dict[str, Any]:
    """The JSON object that the program prints, with `minutes` and `gigabytes`."""
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(printed) | {"minutes": (time.perf_counter() - began) / 60, "gigabytes": peak / 1e9}


def diptych(*arguments: object) -> dict[str, Any]:
    return python("-m", "diptych", *arguments, "--json")
