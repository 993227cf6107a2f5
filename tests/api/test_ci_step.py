"""The step that the how-to gives for CI, against a real scheduler."""

import os
import subprocess

import pytest

from manual import blocks, program


@pytest.mark.parametrize(("token", "succeeds"), [("submitter", True), ("viewer", False), ("revoked", False)])
def test_the_step_fails_unless_the_update_succeeded(served, token, succeeds):
    program("curl"), program("jq")
    (step,) = [block for block in blocks("how-to", "Build a pipeline", "sh") if block.startswith("curl")]
    given = {"TACL_URL": served.page_url, "TACL_TOKEN": served.tokens.get(token, token), "RUN_ID": "7"}
    # Many CI systems run a step without pipefail, so only the last command of the pipe counts.
    done = subprocess.run(["sh", "-c", step.replace("/demand/", "/ours/")], env=os.environ | given, timeout=120)
    assert (done.returncode == 0) == succeeds
