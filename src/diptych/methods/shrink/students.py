"""The students that a run has picked, kept in its `stages/` folder.

A checkpoint holds only trained weights. The shape and the other weights come from here, so a
resumed run never prunes again what it has pruned.
"""

from collections.abc import Callable
from pathlib import Path

from diptych.data.text.tokenizer import Tokenizer
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import kept_stage
from diptych.methods.shrink.config import ShrinkOptions
from diptych.methods.shrink.gating import Gates
from diptych.methods.shrink.picking import Student, fused
from diptych.methods.shrink.stages import plan_stages, sizes_of
from diptych.models.encoder import Pretrained
from diptych.models.folder import load_model_folder, read_weights, save_model, write_weights
from diptych.shared.contrastive.trainable import merge_adapters, prepare_for_training

_GATES_FILE = "gates.safetensors"
_CARD = "# A student before its training\n\nDiptych picked it for one stage of a `shrink` run.\n"


class Students:
    def __init__(self, run: RunFolder, tokenizer: Tokenizer) -> None:
        self._folder = run.stages
        self._tokenizer = tokenizer

    def get(self, name: str, pick: Callable[[], Student] | None) -> Student:
        """The main process picks, and all ranks load what it has written."""

        def write(draft: Path) -> None:
            assert pick is not None
            student = pick()
            save_model(draft, Pretrained(student.model, self._tokenizer), _CARD)
            if student.logits is not None:
                write_weights(draft / _GATES_FILE, student.logits)

        return read_student(kept_stage(self._folder / name, write if pick else None))


def read_student(folder: Path) -> Student:
    has_gates = (folder / _GATES_FILE).is_file()
    return Student(load_model_folder(folder).model, read_weights(folder / _GATES_FILE) if has_gates else None)


def student_at_checkpoint(run: RunFolder, step: int) -> Pretrained:
    """Where the checkpoint has gates, it is pruned as far as they have come."""
    checkpoint = Checkpoints(run.path, keep=0).load(step)
    options = run.options(ShrinkOptions)
    name = checkpoint.state.phase if checkpoint.state.phase.startswith("stage-") else f"stage-{options.stages}"
    parts = load_model_folder(run.stages / Path(name).name)
    model = parts.model
    gates = None
    prepare_for_training(model, options)
    if name.endswith("-gated"):
        gates = Gates(sizes_of(model), options.gate, plan_stages(options, model)[0].budgets)
        model.gates = gates
    checkpoint.copy_into(model)
    merge_adapters(model)
    model = model if gates is None else fused(model, gates, to_size=False)
    model.set_label_scale(model()[0].item())
    return Pretrained(model.eval(), parts.tokenizer)
