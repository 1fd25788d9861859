"""Small ONNX models for tests."""

import onnx.parser


def parse(graph):
    header = '<ir_version: 9, opset_import: ["" : 19, "ai.onnx.ml" : 3]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


NOT = parse("g (bool[N] x) => (bool[N] y) { y = Not(x) }")
MIXED_OUTPUTS = parse(
    """g (float[N, 2] x) => (float[N, 2] twice, string[N, 2] text, seq(map(int64, float)) maps) {
        twice = Add(x, x)
        text = Cast<to = 8>(x)
        maps = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
    }"""
)
