"""The GPU's tests on a pretend CUDA device, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent


@pytest.mark.skipif(not torch.version.cuda or torch.cuda.is_available(), reason="needs a CUDA build and no real GPU")
def test_on_the_pretend_device(tmp_path):
    line = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "in"]
    line += [TESTS / "test_gpu.py", TESTS / "pretend_gpu" / "faults.py"]
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS / "pretend_gpu"), *inherited])}
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "needs a GPU" not in done.stdout, done.stdout + done.stderr
