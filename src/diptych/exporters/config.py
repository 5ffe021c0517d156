"""Options of `diptych export`. Imports no torch."""

from typing import Literal

from diptych.options import Options, section

_output = section("Output")
Target = Literal["transformers", "open_clip", "onnx"]
Tower = Literal["image", "text"]
TOWERS: tuple[Tower, ...] = ("image", "text")
EXPORT_TITLE = "# A dual encoder exported from Diptych"


class ExportOptions(Options):
    int8: bool = _output(
        False, "Quantise an ONNX export's weights and matrix products to int8, for CPUs, at a small loss of accuracy."
    )
    tower: Tower | None = _output(None, "Write only this tower of an ONNX export. Default: both.")
    share_training_text: bool = _output(
        False, "Let an ONNX export hold the embeddings of training captions with which the model corrects for hubs."
    )

    @property
    def towers(self) -> tuple[Tower, ...]:
        return TOWERS if self.tower is None else (self.tower,)
