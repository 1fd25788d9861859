"""Runs the `tensorlend` command."""

import json
import os
import subprocess


def cli(*words, status=0, env=None, **options):
    result = subprocess.run(
        ["tensorlend", *map(str, words)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def cli_json(*words, **options):
    return json.loads(cli("--json", *words, **options).stdout)


def doctor(*words, **options):
    """Returns the last finding of each check, by name."""
    report = cli_json("doctor", *words, **options)
    assert report["ok"] == (options.get("status", 0) == 0)
    return {finding["check"]: finding for finding in report["checks"]}
