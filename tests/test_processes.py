"""Two CPU processes over gloo do what one does."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import diptych
from diptych import InputError, TrainingError
from diptych.data import reading
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.cluster import Seat, find_seat
from diptych.engine.config import ProcessOptions
from diptych.engine.launching import launch
from diptych.engine.processes import agree_on_token
from tests import team_jobs
from tests.pictures import write_noise_pairs
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, train, weights_of
from tests.shards import write_shards, write_tar

TWO = ProcessOptions(processes=2)
STRATEGIES = ("ddp", "fsdp")
STEPS = ("masked", "chunked", "lora", "locked", "recomputed", "idle")
# A large epsilon keeps AdamW from blowing rounding errors in tiny gradients up to whole steps.
RUN = EXACT | {"steps": 8, "batch_size": 15, "save_every": 2, "val_every": 4, "log_every": 1, "eps": 0.01}


@pytest.fixture(scope="module")
def settings(shapes, hf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    table, shards = str(shapes / "train.csv"), write_shards(folder / "shards", [13, 9, 11])
    write_tar(shards / "03.tar", [(f"{number}.{kind}", b"junk") for number in range(20) for kind in ("png", "txt")])
    scratch = {"table": table, "arch": "tiny", "batch_size": 15}
    steps = {
        "masked": scratch | {"mask": 0.5, "text_mask": 0.7, "random_crop": 0.5, "flip": True},
        "chunked": scratch | {"chunk_size": 7, "loss": "sigmoid"},
        "lora": {"table": table, "from_": str(hf["siglip"]), "lora": 1, "layers": 2, "batch_size": 9, "chunk_size": 2},
        "locked": {"table": str(shapes / "labels.csv"), "from_": str(hf["clip"]), "lock": "image", "batch_size": 12},
        "recomputed": scratch | {"activation_checkpointing": True, "chunk_size": 3},
        "idle": {"table": str(write_noise_pairs(folder / "three", 3)), "arch": "tiny", "chunk_size": 1},
    }
    runs = {
        "mixed": RUN
        | {"data": [table, str(shards)], "weight": [1, 2], "arch": "tiny", "mask": 0.5, "ema": 0.5}
        | {"optimizer": "muon", "captions_per_image": 2},
        "tuned": RUN | {"data": table, "from_": str(hf["siglip"]), "lora": 3, "layers": 1, "blend": 0.2},
        "sparse": RUN | {"data": str(shards), "arch": "tiny", "batch_size": 2, "steps": 30, "val_every": 30},
        "shrunk": RUN
        | {"data": table, "model": str(hf["siglip"]), "pick": "gates", "stages": 2, "ema": 0.5, "chunk_size": 5},
    }
    return steps, runs


@pytest.fixture(scope="module")
def world(settings, shapes, trained, tmp_path_factory):
    """The folder and the results of one job of two processes."""
    folder, (steps, runs) = tmp_path_factory.mktemp("team"), settings
    with (
        mock.patch.dict(os.environ, DIPTYCH_CACHE=str(folder / "cache")),
        mock.patch.object(reading, "HELD_SAMPLES", 12),
    ):
        with dying_after(5):
            diptych.train_clip(out=folder / "one-then-fsdp", **runs["mixed"])
        fsdp = runs["mixed"] | {"strategy": "fsdp"}
        planned = [(f"{name}-{way}", runs[name] | {"strategy": way}) for name in runs for way in STRATEGIES]
        for way in STRATEGIES:
            again = runs["mixed"] | {"strategy": way}
            planned += [(f"resumed-{way}", again | {"dies_after": 3}), (f"resumed-{way}", again | {"workers": 2})]
        planned += [("one-then-fsdp", fsdp), ("fsdp-then-one", fsdp | {"dies_after": 5})]
        planned += [("fp16", fsdp | {"precision": "fp16", "steps": 2})]
        both = {f"{name}-{way}": steps[name] | {"strategy": way} for name in steps for way in STRATEGIES}
        scored = trained["model"], str(shapes / "test.csv")
        return folder, launch(team_jobs.everything, TWO, steps=both, runs=planned, scored=scored, folder=str(folder))


@pytest.fixture(autouse=True)
def mostly_streamed(monkeypatch):
    monkeypatch.setattr(reading, "HELD_SAMPLES", 12)


def assert_close_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradients_and_logged_values_equal_one_processs(world, settings, name, strategy):
    folder, results = world
    alone, _ = team_jobs.first_step(settings[0][name])
    for rank in range(2):
        together = load_file(folder / f"{name}-{strategy}-{rank}.safetensors")
        torch.testing.assert_close(together, alone, atol=2e-4 if name == "lora" else 2e-5, rtol=1e-3)
    assert (results[f"{name}-{strategy}"] > 0) == (strategy == "fsdp")


@pytest.mark.parametrize("name", ["mixed", "tuned", "sparse", "shrunk"])
def test_whole_runs_equal_one_processs(world, settings, tmp_path, name):
    folder, results = world
    alone = (diptych.shrink if name == "shrunk" else diptych.train_clip)(out=tmp_path / "alone", **settings[1][name])
    for strategy in STRATEGIES:
        together, run = results[f"{name}-{strategy}"], folder / f"{name}-{strategy}"
        assert_close_weights(run, tmp_path / "alone")
        for key in ("before", "after", "samples", "best_step", "skipped"):
            assert together[key] == alone[key]
        losses = [[row["loss"] for row in metrics_of(one)] for one in (run, tmp_path / "alone")]
        assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resumed_job_ends_with_the_same_bits(world, strategy):
    assert_same_weights(world[0] / f"resumed-{strategy}", world[0] / f"mixed-{strategy}")


def test_a_run_resumes_on_another_number_of_processes(world, settings):
    folder, _ = world
    assert len(list((folder / "fsdp-then-one/checkpoints/step-00000004").glob("moments-*"))) == 2
    diptych.train_clip(out=folder / "fsdp-then-one", **settings[1]["mixed"])
    for name in ("fsdp-then-one", "one-then-fsdp"):
        assert_close_weights(folder / name, folder / "mixed-ddp")


def test_a_sharded_checkpoint_opens_in_one_process(world):
    folder, results = world
    opened = diptych.load(folder / f"mixed-fsdp/checkpoints/step-{results['mixed-fsdp']['best_step']:08d}", **EXACT)
    torch.testing.assert_close(opened.model.state_dict(), weights_of(folder / "mixed-fsdp"), atol=0, rtol=0)


def test_each_process_finds_what_the_other_has_embedded(world):
    assert world[1]["cached"] == [[True, True], [True, True]]


def test_evaluation_counts_each_image_once(world, trained):
    assert world[1]["scored"].items() >= trained["unseen"]["after"].items()


@pytest.mark.parametrize(
    ("fault", "error", "message", "saved"),
    [
        ("SIGKILL", TrainingError, "Process 1 was ended by signal 9", [2]),
        ("SIGTERM", KeyboardInterrupt, None, [2, 3]),
        ("hang", TrainingError, "gave no answer within --timeout", [2]),
    ],
)
def test_a_fault_in_one_process_ends_them_all(shapes, tmp_path, fault, error, message, saved):
    options = RUN | {"data": str(shapes / "train.csv"), "arch": "tiny", "out": str(tmp_path / "run")}
    with pytest.raises(error, match=message):
        launch(team_jobs.faulty, TWO, fault=fault, options=options | {"timeout": 0.15 if fault == "hang" else 5})
    assert Checkpoints(tmp_path / "run", 0).steps() == saved
    assert diptych.train_clip(**options)["steps"] == 8


def test_bad_input_is_one_error_and_the_public_option_starts_the_processes(shapes, tmp_path, capfd):
    with pytest.raises(InputError, match="no file or folder"):
        train(shapes, tmp_path / "run", processes=2, test=tmp_path / "gone.csv")
    assert (capfd.readouterr().err, list(tmp_path.iterdir())) == ("", [])
    with pytest.raises(InputError, match="--strategy would have no effect"):
        train(shapes, tmp_path / "run", strategy="fsdp")


# Its exit handler is the first to be registered, and so the last to run.
MAIN_THAT_LEAVES_NO_THREAD_OF_GLOO = """
import atexit, os, pathlib, sys
names = lambda: [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: any("runloop" in name for name in names()) and os._exit(9))
from diptych.cli.main import main
sys.exit(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_under_slurm_one_process_prints_the_result_and_all_end_cleanly(shapes, tmp_path, strategy):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", MAIN_THAT_LEAVES_NO_THREAD_OF_GLOO, "train", "clip", shapes / "train.csv"]
    command += ["--arch", "tiny", "--steps", "2", "--device", "cpu", "--strategy", strategy]
    command += ["--json", "--out", tmp_path / "run"]
    shared = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_LOCALID": "0"}
    shared |= {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    tasks = [subprocess.Popen(command, env=shared | {"SLURM_PROCID": rank}, stdout=subprocess.PIPE) for rank in "01"]
    printed = [task.communicate(timeout=300)[0] for task in tasks]
    assert (json.loads(printed[0])["steps"], printed[1], [task.returncode for task in tasks]) == (2, b"", [0, 0])


def test_a_seat_is_read_from_the_launchers_variables(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "16")
    assert find_seat() is None  # a batch script, without srun
    slurm = {"STEP_NUM_TASKS": 16, "PROCID": 9, "LOCALID": 1, "JOB_ID": 4_120_007, "STEP_TASKS_PER_NODE": "8(x2)"}
    for name, value in (slurm | {"STEP_NODELIST": "rack[2-3]-gpu[07-09,12],login1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert find_seat() == Seat(9, 16, 1, 8, "tcp://rack2-gpu07:20007")
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InputError, match="MASTER_ADDR"):
        find_seat()


def test_a_restarted_job_is_not_misled_by_what_the_last_one_left_in_the_store():
    store, tokens = torch.distributed.HashStore(), []
    store.set("diptych/word/2", "of a process that died while joining")
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            tokens.append(set(pool.map(lambda rank: agree_on_token(store, Seat(rank, 3, 0, 1, ""), 60), range(3))))
    assert [len(tokens[0]), len(tokens[1]), len(tokens[0] | tokens[1])] == [1, 1, 2]
