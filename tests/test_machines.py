"""Machines that the tests do not run on, by stand-ins, and `diptych doctor`."""

import json
import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.commands.checkup import comparing, machine
from diptych.engine import processes
from diptych.engine.cluster import Seat
from diptych.engine.passes import Passes
from diptych.models import devices, prepacked
from diptych.models.runtime import Runtime, choose_runtime
from diptych.training.trial import Trial
from tests.apple_gpu import apple_gpu
from tests.cases import fuse
from tests.grounding import ground
from tests.runs import EXACT, train

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


@contextmanager
def patched(**results):
    devices.warn_of_idle_gpu.cache_clear()
    with ExitStack() as stack:
        for name, result in results.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", return_value=result))
        stack.enter_context(mock.patch("torch.backends.mps.is_available", return_value=False))
        yield


def card(capability, built):
    facts = {"get_device_capability": capability, "get_arch_list": built, "get_device_name": "Card"}
    return patched(is_available=True, current_device=0, **facts)


@pytest.mark.parametrize(
    ("capability", "built", "precision"),
    [
        ((7, 5), CUDA_13, "fp16"),
        ((8, 9), CUDA_13, "bf16"),
        ((13, 0), CUDA_13, "bf16"),
        ((6, 1), CUDA_126, "fp32"),
        ((9, 4), ["gfx942"], "bf16"),
    ],
)
def test_a_card_with_kernels_is_taken(capability, built, precision, capsys):
    with card(capability, built):
        assert choose_runtime() == Runtime(torch.device("cuda:0"), precision)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [((7, 0), CUDA_13, "cu126"), ((6, 1), CUDA_13, "cu126"), ((12, 0), CUDA_126, "newest")],
)
def test_a_card_without_kernels_names_its_build(capability, built, advice, capsys):
    with card(capability, built):
        assert choose_runtime("cpu").device.type == "cpu" and not capsys.readouterr().err
        assert choose_runtime().device.type == "cpu" and advice in capsys.readouterr().err
        with pytest.raises(InputError, match=f"no kernels for the Card.*{advice}"):
            choose_runtime("cuda")
        assert machine.gpu_check()[0]["ok"] is False


@pytest.mark.parametrize(("cuda", "advice"), [(None, "built without CUDA"), ("13.0", "driver, 535.1. Update")])
def test_a_gpu_that_torch_does_not_see_is_named(cuda, advice, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: mock.Mock(stdout="NVIDIA RTX 3060, 535.1\n"))
    with patched(is_available=False):
        choose_runtime(), choose_runtime()
        assert (printed := capsys.readouterr().err).count(advice) == 1 and "RTX 3060" in printed
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert devices.cuda_obstacle() is None


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'ieee'",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_a_scripts_tf32_setting_survives(setting):
    script = f"""
import torch
from diptych.models.runtime import Runtime
{setting}
matmul = torch.backends.cuda.matmul
before = matmul.fp32_precision
with Runtime(torch.device("cuda:0"), "fp32").learning():
    assert matmul.fp32_precision == "tf32"
assert matmul.fp32_precision == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_python_functions_leave_the_process_as_it_was(shapes, hf, tmp_path):
    ground(shapes, tmp_path / "first", lm=hf["llama"], encoder=hf["clip"], steps=1)  # Imports add filters.
    transformers.logging.enable_progress_bar()
    filters, verbosity = list(warnings.filters), transformers.logging.get_verbosity()
    with mock.patch("ctypes.CDLL") as library:
        ground(shapes, tmp_path / "run", lm=hf["llama"], encoder=hf["chinese-clip"], steps=1)
        diptych.classify(hf["clip"], shapes / "val.csv", labels="a,b")
    assert not library().mallopt.called and warnings.filters == filters
    assert transformers.logging.is_progress_bar_enabled() and transformers.logging.get_verbosity() == verbosity


@pytest.mark.parametrize("failure", [AttributeError, RuntimeError])
def test_a_torch_without_the_private_operators_is_noticed(failure):
    with mock.patch.object(torch.ops, "mkldnn", mock.Mock(**{"_linear_pointwise.side_effect": failure})):
        assert not prepacked.operators_work()


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_nccl_is_asked_for_only_where_it_exists(has_nccl, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setattr("atexit.register", lambda _: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    seat = mock.Mock(Seat, rank=0, size=1, local_size=1, address=str(tmp_path / "store"))
    with mock.patch.object(torch.distributed, "init_process_group") as init:
        processes._connect(seat, "cuda", processes.timedelta(seconds=5))
    assert init.call_args.args == (backend,)


def test_messages_pass_beside_a_scripts_group_for_gpus_alone(tmp_path):
    script = """
import sys, torch
from diptych.engine.processes import TorchWorld
store = torch.distributed.FileStore(sys.argv[1], 2)
torch.distributed.init_process_group("cuda:gloo", store=store, rank=int(sys.argv[2]), world_size=2)
assert TorchWorld().gather(sys.argv[2]) == TorchWorld().gather(sys.argv[2]) == ["0", "1"]
torch.distributed.destroy_process_group()
"""
    both = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "store", rank]) for rank in "01"]
    assert [one.wait(120) for one in both] == [0, 0]


def test_the_stand_in_refuses_what_an_apple_gpu_does():
    with apple_gpu():
        on_gpu = torch.ones(1, 1, 2, 2).to("mps") * 2
        assert on_gpu.is_mps and on_gpu.cpu().numpy().sum() == 8
        for fault in (
            on_gpu.double,
            on_gpu.numpy,
            lambda: torch.as_tensor(np.asarray([])).to("mps"),
            lambda: on_gpu + torch.ones(2),
            lambda: torch.nn.functional.scaled_dot_product_attention(on_gpu, on_gpu, on_gpu, None, 0.1),
        ):
            with pytest.raises((TypeError, RuntimeError)):
                fault()


def test_doctor_passes_on_an_apple_gpu_without_a_download(capsys, monkeypatch):
    monkeypatch.setattr(machine, "_ARCH", "tiny")
    monkeypatch.setattr("diptych.models.hub._fetch", None)
    with apple_gpu():
        code = main(["doctor", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert [one for one in result["checks"] if not one["ok"]] == [] and code == 0
    assert {one["name"].split(",")[0] for one in result["checks"]} >= {
        "clip",
        "shrink",
        "caption",
        "fusion",
        "ground",
        "vlm",
    }
    assert (result["device"], result["precision"], result["versions"]["torch"][:4]) == (
        "mps",
        "fp32",
        torch.__version__[:4],
    )
    assert result["speed"]["trained_pairs_per_second"] > 0 and diptych.cache()["stores"] == 0


def test_doctor_finds_a_wrong_gradient_and_a_crash(capsys, monkeypatch):
    prepare = comparing.prepare_trials
    crash = "clip", Trial("crash", {"data": "absent.csv", "arch": "tiny"}, is_comparable=False)
    monkeypatch.setattr(comparing, "prepare_trials", lambda folder: [prepare(folder)[0], crash])
    in_chunks = Passes.in_chunks
    monkeypatch.setattr(
        Passes, "in_chunks", lambda self, compute, chunks, *_, **__: in_chunks(self, compute, chunks, False)
    )
    assert main(["doctor", "--device", "cpu", "--precision", "fp32", "--no-compile", "--no-speed"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert (
        len(failed) == 2 and "gradients may be off by" in failed[0] and "no file or folder at absent.csv" in failed[1]
    )


@pytest.mark.parametrize(("error", "code"), [("CUDA error: illegal memory access", 1), ("InvalidCxxCompiler: none", 0)])
def test_doctor_tells_a_missing_compiler_from_a_broken_one(capsys, monkeypatch, error, code):
    prepare = comparing.prepare_trials
    monkeypatch.setattr(comparing, "prepare_trials", lambda folder: prepare(folder)[:1])
    monkeypatch.setattr(torch, "compile", lambda *_, **__: mock.Mock(side_effect=RuntimeError(error)))
    assert main(["doctor", "--device", "cpu", "--precision", "fp32", "--no-speed"]) == code
    assert error in capsys.readouterr().out


def test_doctor_reports_the_versions_even_if_nothing_works(capsys, monkeypatch):
    monkeypatch.setattr(comparing, "prepare_trials", mock.Mock(side_effect=ImportError("a broken package")))
    assert main(["doctor", "--no-speed"]) == 1
    printed = capsys.readouterr().out
    assert "a broken package" in printed and "torch 2." in printed


def test_every_model_is_used_on_an_apple_gpu(shapes, cases, hf, trained, tmp_path):
    images, alone = sorted((shapes / "images").iterdir())[:3], {"device": "mps", "workers": 0}
    encoder = {"encoder": trained["model"], **alone}
    expected = diptych.load(trained["model"], **EXACT).embed_images(images)
    short = {"max_length": 2, "min_length": 2}
    streamed = []
    reply = diptych.load(hf["mllama"], **EXACT).chat([images[0], "what is it"], **short)
    with apple_gpu():
        diptych.load(hf["mllama"], **alone).chat([images[0], "what is it"], streamed.append, **short)
        assert "".join(streamed) == reply.text
        np.testing.assert_allclose(diptych.load(trained["model"], **alone).embed_images(images), expected, atol=1e-5)
        train(shapes, tmp_path / "clip", from_=hf["siglip"], layers=1, ema=0.9, **alone)
        diptych.classify(tmp_path / "clip", images, labels="a,b", multi_label=True, **alone)
        diptych.train_caption(shapes / "train.csv", out=tmp_path / "caption", arch="tiny", steps=2, **encoder)
        diptych.caption(tmp_path / "caption", images, **alone)
        for task in ("choice", "classify", "pretrain"):
            fuse(cases, task, tmp_path / task, steps=2, **alone)
        fuse(cases, "vqa", tmp_path / "vqa", adversarial="both", **encoder)
        assert diptych.ask(tmp_path / "vqa", images[0], "what colour is that", **alone)
        ground(shapes, tmp_path / "ground", lm=hf["llama"], steps=2, **encoder)
        assert "text" in diptych.chat(tmp_path / "ground", [images[0], "what is it"], device="mps")
        for model in (hf["idefics3"], hf["mllama"]):
            assert diptych.caption(model, images, max_length=3, **alone)["captions"]
            assert diptych.ask(model, images[0], "what is it", choices=["a", "b"], device="mps")["answers"]
            assert "text" in diptych.chat(model, [images[0], "what is it"], device="mps", sample=True, max_length=3)
