"""Options of `diptych export`. Imports no torch."""

from typing import Literal

from diptych.options import Options, section

_output = section("Output")
Target = Literal["transformers", "open_clip", "onnx"]


class ExportOptions(Options):
    int8: bool = _output(
        False, "Quantise an ONNX export's weights and matrix products to int8, for CPUs, at a small loss of accuracy."
    )
