"""The option reference in Markdown. `make reference` writes its pages."""

import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

from diptych.cli.flags import fields_by_section
from diptych.commands import config
from diptych.exporters.config import ExportOptions
from diptych.hpo.config import TuneOptions
from diptych.methods import METHODS
from diptych.options import Options, flag
from diptych.serving.config import ServeOptions

_OTHER_COMMANDS: dict[str, type[Options]] = {
    "tune": TuneOptions,
    "check": config.CheckOptions,
    "audit": config.AuditOptions,
    "doctor": config.DoctorOptions,
    "pack": config.PackOptions,
    "eval": config.AnyEvalOptions,
    "embed": config.EmbedOptions,
    "classify": config.ClassifyOptions,
    "caption": config.CaptioningOptions,
    "ask": config.AskOptions,
    "chat": config.ChatOptions,
    "index": config.IndexOptions,
    "search": config.SearchOptions,
    "serve": ServeOptions,
    "export": ExportOptions,
}


def pages() -> dict[str, str]:
    commands = {entry.command: entry.options for entry in METHODS.values()} | _OTHER_COMMANDS
    names = {command: f"{command.replace(' ', '-')}.md" for command in commands}
    contents = [
        "# Options",
        "",
        "These pages are generated from the configs that stand behind flags, recipes and Python arguments.",
        "The last two take the same names with underscores. A switch has a `--no-` form.",
        "",
        *(f"- [`diptych {command}`]({name})" for command, name in names.items()),
    ]
    command_pages = {names[command]: _page(command, options) for command, options in commands.items()}
    return {"README.md": "\n".join(contents) + "\n"} | command_pages


def _page(command: str, options: type[Options]) -> str:
    lines = [f"# Options of `diptych {command}`"]
    for title, fields in fields_by_section(options).items():
        lines += ["", f"## {title}", "", "|Flag|Default|Meaning|", "|-|-|-|"]
        lines += [
            f"|`{flag(name)}`|{_shown(field.default)}|{field.description}{_choices(field.annotation)}|"
            for name, field in fields.items()
        ]
    return "\n".join(lines) + "\n"


def _choices(annotation: object) -> str:
    kinds = [kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal]
    values = [f"`{value}`" for kind in kinds for value in get_args(kind)]
    return f" One of {', '.join(values)}." if len(values) > 1 else ""


def _shown(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, list | tuple):
        return " ".join(map(_shown, default))
    if isinstance(default, float):
        return f"{default:.3g}"
    return "" if default is None else str(default)


if __name__ == "__main__":
    for page, text in pages().items():
        Path(sys.argv[1], page).write_text(text, encoding="utf-8")
