"""This process's place in a job that torchrun, SLURM or `--processes` has started. Imports no torch."""

import os
import re
from dataclasses import dataclass

from diptych.errors import InputError

STORE_VARIABLE = "DIPTYCH_STORE"  # a file through which the processes of `--processes` find each other


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str  # where the processes meet


def find_seat() -> Seat | None:
    """None if this process works alone."""
    variables = os.environ
    try:
        if "RANK" in variables and "WORLD_SIZE" in variables:
            rank, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
            local = int(variables.get("LOCAL_RANK", 0)), int(variables.get("LOCAL_WORLD_SIZE", 1))
            seat = Seat(rank, size, *local, variables.get(STORE_VARIABLE, "env://"))
        elif "SLURM_STEP_NUM_TASKS" in variables:  # set by srun, and not in the batch script itself
            seat = _slurm_seat()
        else:
            return None
    except (KeyError, ValueError) as error:
        raise InputError(f"The launcher's environment variables are incomplete or not numbers: {error}.") from error
    if seat.size > 1 and seat.address == "env://" and not {"MASTER_ADDR", "MASTER_PORT"} <= variables.keys():
        raise InputError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Set all four, or none.")
    return seat if seat.size > 1 else None


def _slurm_seat() -> Seat:
    variables = os.environ
    host = variables.get("MASTER_ADDR") or first_host(variables["SLURM_STEP_NODELIST"])
    # Jobs that share a machine must not share a port.
    port = variables.get("MASTER_PORT") or 20_000 + int(variables["SLURM_JOB_ID"]) % 10_000
    per_machine = re.findall(r"(\d+)(?:\(x\d+\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    rank, size = int(variables["SLURM_PROCID"]), int(variables["SLURM_STEP_NUM_TASKS"])
    return Seat(rank, size, int(variables["SLURM_LOCALID"]), max(map(int, per_machine)), f"tcp://{host}:{port}")


def first_host(hosts: str) -> str:
    """Of a list such as `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]
