"""Each example in docs/migrating.md prints what the page says."""

import re
import subprocess
import sys

import onnx.parser
import pytest
from support import ROOT

PAGE = (ROOT / "docs" / "migrating.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)
DETECTOR = """
<ir_version: 8, opset_import: ["": 17]>
detector (uint8[H, W] frame) => (int64[2, N] found) { found = NonZero(frame) }
"""


def test_every_example_has_its_output():
    assert len(EXAMPLES) == PAGE.count("```python") > 0


@pytest.mark.parametrize(("code", "printed"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example(code, printed, tmp_path):
    onnx.save(onnx.parser.parse_model(DETECTOR), tmp_path / "detector.onnx")
    (tmp_path / "script.py").write_text(code)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr, done.returncode) == (printed, "", 0)
