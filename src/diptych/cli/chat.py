"""A chat in the terminal."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from diptych import console
from diptych.commands.config import ChatOptions
from diptych.data.arguments import parts_of_line
from diptych.errors import InputError

_GREETING = "Type texts and the paths of images. /reset forgets the conversation, and /quit or Ctrl-D ends it."


class Printer:
    """Prints a reply as it comes."""

    def __init__(self) -> None:
        self._is_in_line = False

    def __call__(self, part: str | dict[str, Any]) -> None:
        if isinstance(part, str):
            print(console.printable(part), end="", flush=True)
            self._is_in_line = True
        else:
            self._end_line()
            kind = "generated" if part["generated"] else "found"
            print(console.one_line(f"[{kind}, {part['score']:.2f}] {part['image']}"), flush=True)

    def finish(self, result: dict[str, Any]) -> None:
        self._end_line()
        for note in result.get("notes", ()):
            console.warn(note)
        if "log_likelihood" in result:
            print(f"Mean log-likelihood: {result['log_likelihood']:.4f}")
        elif not result["parts"]:
            console.note("The model had nothing to add. Try a question, --min-length, or --index with --picture force.")

    def _end_line(self) -> None:
        print(end="\n" if self._is_in_line else "", flush=True)
        self._is_in_line = False


def converse(model: str, options: dict[str, Any], printer: Printer | None) -> list[dict[str, Any]]:
    """Replies to each line of the input, until it ends."""
    from diptych.commands.chat import Session

    session = Session(model, ChatOptions.parse(options))
    turns: list[dict[str, Any]] = []
    is_interactive = sys.stdin.isatty()
    prompt = "> " if is_interactive and printer is not None else ""
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 - gives `input` editing and a history
        console.note(_GREETING)
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            return turns
        if line == "/quit":
            return turns
        if line == "/reset":
            session.conversation.reset()
        elif line:
            try:
                turns.append(session.say(_parts(line, session.options), printer))
            except InputError as error:
                if not is_interactive:
                    raise
                console.warn(str(error))  # A typo should not end the conversation.
                continue
            if printer is not None:
                printer.finish(turns[-1])


def _parts(line: str, options: ChatOptions) -> Sequence[Any]:
    if options.text:
        return [line]
    return [Path(line)] if options.image else parts_of_line(line)
