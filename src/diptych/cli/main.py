"""The entry point: runs a command, and turns errors into one message and an exit code.

What only an error needs is imported then, which `--help` would otherwise wait for.
"""

import errno
import io
import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from diptych.allocator import keep_freed_memory
from diptych.cli.app import app
from diptych.errors import DiptychError, InputError

_DISK_FULL = "The disk is full. Make room, and run the command again: training and indexing go on where they were."


def main(arguments: Sequence[str] | None = None) -> int:
    """0 on success, 2 for bad input, 1 for a run that failed, and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for consoles that lack a caption's script
    keep_freed_memory()
    try:
        app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        from pydantic import ValidationError

        from diptych.options import describe_invalid

        cause = error.__cause__
        return _fail(describe_invalid(cause) if isinstance(cause, ValidationError) else str(error), 2)
    except DiptychError as error:
        return _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and "TMPDIR" not in str(error):
            return _fail(_DISK_FULL + place, 1)
        is_bad_path = isinstance(error, PermissionError | FileNotFoundError | FileExistsError | NotADirectoryError)
        return _fail(f"{error.strerror or error}{place}.", 2 if is_bad_path else 1)
    except MemoryError:
        return _fail("Out of memory. Try fewer --workers, or a part of the data.", 1)
    except KeyboardInterrupt:
        print("Stopped. A training run goes on from its last checkpoint with the same command.", file=sys.stderr)
        return 130
    return 0


def _fail(message: str, code: int) -> int:
    from diptych.console import printable

    print(f"Error: {printable(message)}", file=sys.stderr)
    return code
