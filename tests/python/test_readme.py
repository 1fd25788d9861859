"""The examples in the README and the guide to channels work as they are written."""

import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("page", "index", "output"),
    [
        ("README.md", 0, "{'camera': 1} 7.0\n"),
        ("docs/channels.md", 0, "camera 99\n"),
        ("docs/channels.md", 1, "[0, 2, 4]\n"),
    ],
)
def test_the_example_runs(tmp_path, page, index, output):
    script = tmp_path / "script.py"
    script.write_text(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[index])
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == (output, "")
