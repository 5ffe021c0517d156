"""`diptych doctor`."""

import tempfile
import time
from pathlib import Path
from typing import Any

from diptych import console
from diptych.commands.checkup import machine
from diptych.commands.checkup.comparing import Check, Checks
from diptych.commands.config import DoctorOptions
from diptych.models.runtime import choose_runtime


def doctor(**options: Any) -> dict[str, Any]:
    """Try every method on this machine, beside the CPU in fp32. Returns what `diptych doctor --json` prints."""
    requested = DoctorOptions.parse(options)
    started = time.monotonic()
    runtime = choose_runtime(requested.device, requested.precision)
    results = machine.gpu_check() if requested.device == "auto" else []
    speed: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="diptych-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)

        def measure() -> tuple[bool, str]:
            (folder / "speed").mkdir()
            speed.update(machine.measure_speed(folder / "speed", runtime))
            return True, f"{speed['arch']} trains and embeds"

        checks: list[Check] = []

        def prepare() -> tuple[bool, str]:
            checks.extend(Checks(folder, runtime, requested.compile))
            return True, "made-up data, and tiny models to start from"

        with console.silenced():
            results.append(Check("set-up", prepare).result())
        if requested.speed:
            checks.append(Check("full size", measure))
        with console.progress("Checking", len(checks), "checks") as meter:
            for check in checks:
                with console.silenced():
                    results.append(check.result())
                meter.advance()
    return {
        "ok": all(result["ok"] is not False for result in results),
        "versions": machine.versions(),
        "devices": machine.devices(),
        "device": str(runtime.device),
        "precision": runtime.precision_option,
        "checks": [result for result in results if result["ok"] is not None],
        "not_offered": [
            {"name": result["name"], "detail": result["detail"]} for result in results if result["ok"] is None
        ],
        "speed": speed or None,
        "seconds": round(time.monotonic() - started, 1),
    }
