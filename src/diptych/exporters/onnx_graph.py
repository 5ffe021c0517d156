"""An ONNX graph under construction, of standard operators only, with matrix products in fp32 or int8."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from diptych.models.int8_products import quantise_rows

Value = ir.Value

OPSET = 20  # the first with Gelu
_IR_VERSION = 9
# Larger weights go into a file beside the graph, which a runtime maps, and need not parse.
LARGEST_SINGLE_FILE = 100_000_000
_ZERO_POINT = 128  # x86 multiplies unsigned activations by signed weights fastest


class Graph:
    def __init__(self, int8: bool) -> None:
        self.int8 = int8
        self._tape = ir.tape.Tape()
        self._inputs: list[Value] = []
        self._constants = 0
        self._bytes = 0
        self._quantised: dict[Value, tuple[Value, Value]] = {}

    def input(self, name: str, dtype: str, shape: list[int | str]) -> Value:
        self._inputs.append(Value(name=name, type=ir.TensorType(ir.DataType[dtype]), shape=ir.Shape(shape)))
        return self._inputs[-1]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Inputs that are not values become constants: whole numbers as int64, others as float32."""
        values = [item if isinstance(item, Value) else self._constant(item) for item in inputs]
        return self._tape.op(kind, values, attributes)

    def smallest(self, values: Value, count: int) -> Value:
        """The places of the `count` smallest along the last axis. Of equals, the first comes first."""
        inputs = [values, self._constant([count])]
        return self._tape.op_multi_out("TopK", inputs, {"largest": 0}, num_outputs=2)[1]

    def cast(self, value: Value, dtype: str) -> Value:
        return self.op("Cast", value, to=ir.DataType[dtype].value)

    def linear(self, tokens: Value, weight: Tensor, bias: Tensor | None, exact: bool = False) -> Value:
        """[...,I] -> [...,O], for a weight of [O,I]. An `exact` product stays in fp32."""
        product = self._int8_product(tokens, weight) if self.int8 and not exact else self.op("MatMul", tokens, weight.T)
        return product if bias is None else self.op("Add", product, bias)

    def look_up(self, table: Tensor, ids: Value) -> Value:
        if not self.int8:
            return self.op("Gather", table, ids)
        steps = table.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
        levels = (table / steps).round().to(torch.int8)
        return self.op("Mul", self.cast(self.op("Gather", levels, ids), "FLOAT"), self.op("Gather", steps, ids))

    def save(self, path: Path, embeddings: Value, width: int) -> None:
        embeddings.name = "embeddings"
        embeddings.dtype = ir.DataType.FLOAT
        embeddings.shape = ir.Shape(["batch", width])
        graph = ir.Graph(
            self._inputs,
            [embeddings],
            nodes=self._tape.nodes,
            initializers=self._tape.initializers,
            opset_imports={"": OPSET},
            name=path.stem,
        )
        beside = f"{path.name}.data" if self._bytes > LARGEST_SINGLE_FILE else None
        ir.save(ir.Model(graph, ir_version=_IR_VERSION, producer_name="diptych"), path, external_data=beside)

    def _constant(self, content: Any) -> Value:
        if isinstance(content, Tensor):
            array = content.detach().numpy()
        else:
            array = np.asarray(content, np.float32 if isinstance(content, float) else None)
        self._constants += 1
        self._bytes += array.nbytes
        return self._tape.initializer(ir.tensor(array, name=f"constant_{self._constants}"))

    def _int8_product(self, tokens: Value, weight: Tensor) -> Value:
        """Each token and each output channel has a scale of its own.

        ONNX's own dynamic quantisation has one scale for a whole batch. One outlying token then coarsens all others,
        and an embedding depends on what shares its batch.
        """
        if tokens not in self._quantised:
            peaks = self.op("Max", self.op("ReduceMax", self.op("Abs", tokens), [-1]), 1e-12)  # [...,1]
            scaled = self.op("Mul", tokens, self.op("Reciprocal", peaks))
            self._quantised[tokens] = self.op("QuantizeLinear", scaled, 1 / 127, np.uint8(_ZERO_POINT)), peaks
        activations, peaks = self._quantised[tokens]
        levels, steps = quantise_rows(weight)
        sums = self.cast(self.op("MatMulInteger", activations, levels.T, np.uint8(_ZERO_POINT)), "FLOAT")
        return self.op("Mul", self.op("Mul", sums, steps / 127), peaks)
