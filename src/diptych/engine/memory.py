"""Running out of memory, as an error that names the setting to change. Imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from diptych.engine.config import RunOptions, TrainOptions
from diptych.errors import DiptychError, TrainingError

# Only CUDA has an error class for this.
_SIGNS = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")


class ChunkMemoryError(TrainingError):
    """A smaller chunk may fit."""


@contextmanager
def explaining_memory(options: RunOptions, in_chunk: bool = False) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS)
        if isinstance(error, DiptychError) or not is_memory:
            raise
        if not isinstance(options, TrainOptions):
            raise TrainingError("Out of memory. Train on fewer images, or with a smaller encoder.") from error
        if in_chunk:
            below = f"a --chunk-size below {options.chunk_size}" if options.chunk_size else "a small --chunk-size"
            raise ChunkMemoryError(
                f"Out of memory. Run the command again with {below}, or with --activation-checkpointing. "
                "It resumes, and the gradients stay the same."
            ) from error
        raise too_large() from error


def too_large() -> TrainingError:
    return TrainingError(
        "Out of memory, and smaller chunks would not help. Try --activation-checkpointing, or --strategy fsdp "
        "on several devices; or start a run that trains less, with --layers 2 or --lora 8."
    )
