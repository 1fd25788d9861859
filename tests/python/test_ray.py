"""tensorlend.ray, on a real cluster of two nodes."""

from pathlib import Path

import pytest
from support import ROOT, run


def test_without_ray_the_import_says_what_to_install():
    result = run("sys.modules['ray'] = None; import tensorlend.ray", check=False)
    assert 'pip install "tensorlend[ray]"' in result.stderr


@pytest.mark.timeout(420)
def test_two_nodes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/benchmarks")
    import two_nodes

    if reason := two_nodes.why_not():
        pytest.skip(reason)
    passed = two_nodes.isolated(Path(__file__).with_name("ray_scenarios.py"), timeout=400)
    assert passed == [
        "starting",
        "eight_readers_cause_one_transfer",
        "a_partition_in_mid_transfer",
        "a_killed_owner",
        "a_node_with_no_daemon_gets_one",
        "stopping",
        "the_example",
    ]
