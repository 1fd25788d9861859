"""A chain of two small ONNX models with random weights, and the same sums in NumPy."""

import numpy as np
import numpy.typing as npt
import onnx.parser
from onnx import numpy_helper

VOCABULARY = 5000
_RANDOM = np.random.default_rng(0)
_TABLE = _RANDOM.standard_normal((VOCABULARY, 256), np.float32)
_MATRIX = _RANDOM.standard_normal((256, 10), np.float32) / np.float32(16)

Floats = npt.NDArray[np.float32]


def _model(graph: str, **weights: Floats) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return bytes(model.SerializeToString())


ENCODER = _model(
    """encoder (int64[L] tokens, float[L] weights) => (float[256] embedding) {
        vectors = Gather(table, tokens)
        total = MatMul(weights, vectors)
        embedding = Tanh(total)
    }""",
    table=_TABLE,
)
CLASSIFIER = _model(
    """classifier (float[256] embedding) => (float[10] scores) {
        logits = MatMul(embedding, matrix)
        scores = Sigmoid(logits)
    }""",
    matrix=_MATRIX,
)


def expected_scores(tokens: npt.NDArray[np.int64], weights: Floats) -> Floats:
    scores: Floats = 1 / (1 + np.exp(-np.tanh(weights @ _TABLE[tokens]) @ _MATRIX))
    return scores
