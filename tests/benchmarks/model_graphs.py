"""Models with random weights, written on the fly. Each has an input `x` and an output `y`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper

WIDTH = 1024
_LAYERS = 11
_HEADS = 16

# Both run on one thread, so thread pools play no part in their times.
_HEADER = '<ir_version: 9, opset_import: ["": 19]>'
_PROBES = {
    "Shape": "g (uint8[N] x) => (int64[1] y) { y = Shape(x) }",
    "BitwiseNot": "g (uint8[N] x) => (uint8[N] y) { y = BitwiseNot(x) }",
}


class _Builder:
    """Writes each weight to the external data file as it is made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._data = path.with_suffix(".data")
        self._random = np.random.default_rng(0)
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._weight_bytes = 0

    def add(self, operator: str, *inputs: str, **attributes: object) -> str:
        output = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, dtype: int, shape: list[int], *values: float) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(helper.make_tensor(name, dtype, shape, values))
        return name

    def weight(self, *shape: int, fan_in: int) -> str:
        name = f"weight{len(self._constants)}"
        array = (self._random.random(shape, np.float32) - 0.5) * math.sqrt(12 / fan_in)
        tensor = TensorProto(
            name=name, data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL
        )
        place = {"location": self._data.name, "offset": self._weight_bytes, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        with self._data.open("ab") as file:
            self._weight_bytes += file.write(array.data)
        self._constants.append(tensor)
        return name

    def save(self, input_shape: list[int | str], output_shape: list[int | str]) -> int:
        """Makes the last value the output, and returns the weights' size."""
        self._nodes[-1].output[0] = "y"
        graph = helper.make_graph(
            self._nodes,
            self._path.stem,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)],
            self._constants,
        )
        opsets = [helper.make_opsetid("", 19)]
        onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), self._path)
        return self._weight_bytes


def write_transformer(path: Path) -> int:
    """Writes encoder layers of BERT-large's shape, for [1, tokens, WIDTH]. Returns their bytes."""
    graph = _Builder(path)
    split = graph.constant(TensorProto.INT64, [4], 0, 0, _HEADS, WIDTH // _HEADS)
    joined = graph.constant(TensorProto.INT64, [3], 0, 0, WIDTH)
    scale = graph.constant(TensorProto.FLOAT, [], math.sqrt(_HEADS / WIDTH))

    def linear(x: str, inputs: int = WIDTH, outputs: int = WIDTH) -> str:
        product = graph.add("MatMul", x, graph.weight(inputs, outputs, fan_in=inputs))
        return graph.add("Add", product, graph.weight(outputs, fan_in=inputs))

    def heads(x: str, *order: int) -> str:
        return graph.add("Transpose", graph.add("Reshape", linear(x), split), perm=order)

    def add_and_normalise(x: str, y: str) -> str:
        gain, bias = graph.weight(WIDTH, fan_in=1), graph.weight(WIDTH, fan_in=WIDTH)
        return graph.add("LayerNormalization", graph.add("Add", x, y), gain, bias)

    x = "x"
    for _ in range(_LAYERS):
        scores = graph.add("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1))
        attention = graph.add("Softmax", graph.add("Mul", scores, scale))
        mixed = graph.add("MatMul", attention, heads(x, 0, 2, 1, 3))
        mixed = graph.add("Reshape", graph.add("Transpose", mixed, perm=[0, 2, 1, 3]), joined)
        x = add_and_normalise(x, linear(mixed))
        hidden = graph.add("Relu", linear(x, outputs=4 * WIDTH))
        x = add_and_normalise(x, linear(hidden, inputs=4 * WIDTH))
    return graph.save([1, "tokens", WIDTH], [1, "tokens", WIDTH])


def write_resnet(path: Path) -> int:
    """Writes the convolutions of a ResNet-18, for [N, 3, 224, 224]. Returns their bytes."""
    graph = _Builder(path)

    def convolve(x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        fan_in = inputs * size * size
        kernel = graph.weight(outputs, inputs, size, size, fan_in=fan_in)
        bias = graph.weight(outputs, fan_in=fan_in)
        return graph.add("Conv", x, kernel, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    width = 64
    x = graph.add("Relu", convolve("x", 3, width, 7, 2))
    x = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for growth in (1, 1, 2, 1, 2, 1, 2, 1):
        inputs, width = width, width * growth
        y = graph.add("Relu", convolve(x, inputs, width, 3, growth))
        y = convolve(y, width, width, 3, 1)
        if growth > 1:
            x = convolve(x, inputs, width, 1, growth)
        x = graph.add("Relu", graph.add("Add", x, y))
    graph.add("GlobalAveragePool", x)
    return graph.save(["N", 3, 224, 224], ["N", width, 1, 1])


def write_probes(folder: Path) -> dict[str, Path]:
    """Writes models of one operator, for a vector of uint8. Returns their paths by operator."""
    paths = {operator: folder / f"{operator}.onnx" for operator in _PROBES}
    for operator, path in paths.items():
        onnx.save(onnx.parser.parse_model(_HEADER + _PROBES[operator]), path)
    return paths
