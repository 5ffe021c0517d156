"""The option reference in Markdown. `make reference` writes its pages."""

import sys
from pathlib import Path

from diptych.cli.flags import SECTIONS
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.clip.config import ClipOptions
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.ground.config import GroundOptions
from diptych.methods.shrink.config import ShrinkOptions
from diptych.options import Options, flag

PAGES: dict[str, tuple[str, type[Options]]] = {
    "options.md": ("train clip", ClipOptions),
    "shrink-options.md": ("shrink", ShrinkOptions),
    "caption-options.md": ("train caption", CaptionOptions),
    "fusion-options.md": ("train fusion", FusionOptions),
    "ground-options.md": ("train ground", GroundOptions),
}


def reference(command: str, options: type[Options]) -> str:
    function = command.replace(" ", "_")
    lines = [
        f"# Options of `diptych {command}`",
        "",
        f"A recipe and `diptych.{function}` take the same names with underscores. A switch has a `--no-` form.",
        "This page is generated from the config. The other commands list their options under `--help`.",
    ]
    for title in SECTIONS:
        rows = [
            f"|`{flag(name)}`|{_shown(field.default)}|{field.description}|"
            for name, field in options.model_fields.items()
            if field.json_schema_extra == {"section": title}
        ]
        if rows:
            lines += ["", f"## {title}", "", "|Flag|Default|Meaning|", "|-|-|-|", *rows]
    return "\n".join(lines) + "\n"


def _shown(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, list | tuple):
        return " ".join(map(_shown, default))
    return "" if default is None else f"{default:.3g}" if isinstance(default, float) else str(default)


if __name__ == "__main__":
    for page, described in PAGES.items():
        Path(sys.argv[1], page).write_text(reference(*described), encoding="utf-8")
