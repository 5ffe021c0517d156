"""Joining the other processes of a job, through torch.distributed."""

import atexit
import gc
import importlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import distributed

from diptych.distributed import World, using_world
from diptych.engine.cluster import Seat, find_seat
from diptych.engine.config import ProcessOptions
from diptych.errors import DiptychError, InputError, LostProcessError, first_line
from diptych.models.runtime import choose_runtime

Value = TypeVar("Value")
_SHORT_MESSAGE = 256  # bytes; nearly all messages then take one exchange
_SIGNS_OF_LOSS = ("gloo", "nccl", "connection", "timed out", "timeout")
# By the job's group. One that outlives `destroy_process_group` can abort the process as it exits.
_message_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class TorchWorld(World):
    def __init__(self) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._group = _group_for_messages()

    def gather(self, value: Value) -> list[Value]:
        body = json.dumps(value).encode()
        message = len(body).to_bytes(8, "little") + body
        received = self._exchange(message, _SHORT_MESSAGE)
        ends = [8 + int.from_bytes(part[:8], "little") for part in received]
        if max(ends) > _SHORT_MESSAGE:
            received = self._exchange(message, max(ends))
        return [json.loads(part[8:end]) for part, end in zip(received, ends, strict=True)]

    def _exchange(self, message: bytes, length: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(message[:length].ljust(length)), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(parts, own, self._group)
        return [part.numpy().tobytes() for part in parts]


def _group_for_messages() -> distributed.ProcessGroup | None:
    """Messages are on the CPU, which a script's own NCCL group does not serve."""
    if _serves("cpu"):
        return None
    world = distributed.group.WORLD
    if world not in _message_groups:
        _message_groups[world] = distributed.new_group(backend="gloo")
    return _message_groups[world]


def _serves(kind: str) -> bool:
    return f"{kind}:" in distributed.get_backend_config()


@contextmanager
def joined(options: ProcessOptions) -> Iterator[None]:
    """Work with the job's other processes, if there are any. Losing one raises an error that says so."""
    seat = find_seat()
    if seat is None:
        options.require("there is only one process", False, *options.FOR_SEVERAL_PROCESSES)
        yield
        return
    if options.processes not in (1, seat.local_size):
        raise InputError(f"The launcher has started {seat.size} processes already. Leave --processes out.")
    # A script may have made the group itself, or called us before. It stays for the rest of the process's life.
    try:
        kind = _take_device(seat, options)
        if not distributed.is_initialized():
            _connect(seat, kind, timedelta(minutes=options.timeout))
        elif not _serves(kind):
            raise InputError(f"This script's process group, {distributed.get_backend()}, cannot train on the {kind}.")
        with using_world(TorchWorld()):
            yield
    except RuntimeError as error:
        is_lost = isinstance(error, distributed.DistError) or any(sign in str(error).lower() for sign in _SIGNS_OF_LOSS)
        if isinstance(error, DiptychError) or not is_lost:
            raise
        raise LostProcessError(
            f"Process {seat.rank} has lost another of the {seat.size}: it died, or gave no answer within --timeout "
            f"{options.timeout:g} minutes. The same command resumes a run. ({first_line(error)})"
        ) from error


def _take_device(seat: Seat, options: ProcessOptions) -> str:
    """Returns its kind. A script that has made the group has also chosen the GPU."""
    kind = choose_runtime(options.device).device.type
    if kind == "mps":
        raise InputError("An Apple GPU cannot be shared by several processes. Use one process, or --device cpu.")
    if kind == "cuda" and not distributed.is_initialized():
        # SLURM may show each process its own GPU alone.
        gpus = torch.cuda.device_count()
        if gpus < seat.local_size and not (gpus == 1 and seat.address.startswith("tcp")):
            raise InputError(f"{seat.local_size} processes need a GPU each, and this machine has {gpus}.")
        torch.cuda.set_device(seat.local_rank % gpus)
    return kind


def _connect(seat: Seat, kind: str, timeout: timedelta) -> None:
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(seat.local_size))
    if seat.address.startswith(("env://", "tcp://")):
        store = next(distributed.rendezvous(seat.address, seat.rank, seat.size, timeout=timeout))[0]
    else:
        store = distributed.FileStore(seat.address, seat.size)
    store.set_timeout(timeout)
    store = distributed.PrefixStore(agree_on_token(store, seat, timeout.total_seconds()), store)
    has_nccl = kind == "cuda" and distributed.is_nccl_available()  # Windows has none.
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    # The optimiser imports this. After the group is made, its default arguments would hold the group for ever.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.size, timeout=timeout)
    atexit.register(_disconnect)


def agree_on_token(store: distributed.Store, seat: Seat, seconds: float) -> str:
    """A name for this start of the job. torchrun's store may outlive a restart, with dead processes' addresses in it.

    Each process posts a new word, and the first answers every word that it finds, old or new, with its own.
    """
    own = uuid.uuid4().hex
    deadline = time.monotonic() + seconds
    if seat.rank > 0:
        store.set(f"diptych/word/{seat.rank}", own)
        token = store.get(f"diptych/answer/{own}").decode()
        store.set(f"{token}/has/{seat.rank}", "")
        return token
    waiting = list(range(1, seat.size))
    while waiting := [rank for rank in waiting if not store.check([f"{own}/has/{rank}"])]:
        if time.monotonic() > deadline:
            raise distributed.DistStoreError(f"process {waiting[0]} has not joined")
        for rank in waiting:
            if store.check([f"diptych/word/{rank}"]):
                store.set(f"diptych/answer/{store.get(f'diptych/word/{rank}').decode()}", own)
        time.sleep(0.02)
    return own


def _disconnect() -> None:
    """A group's threads end with its last reference. One that frees a tensor while Python exits aborts the process."""
    gc.collect()
    with suppress(Exception):
        distributed.destroy_process_group()
