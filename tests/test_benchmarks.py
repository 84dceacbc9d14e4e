import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import encoded, picture, write

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks.gpu import pack
from benchmarks.gpu.parts import NAMES, stages
from benchmarks.gpu.runner import Part, Runner
from benchmarks.gpu.unpack import extract


def test_the_speed_benchmark_runs_and_its_peers_select_the_same_rows():
    photos = write("photos/0.jpg", encoded(picture(0), "JPEG")).parent.resolve()
    line = [sys.executable, "-m", "benchmarks.speed", photos, "query", "--scale", "0.001"]
    done = subprocess.run(line, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("| Polars |") == 3, done.stderr


def python(name, code, limit=60, needs=0):
    return Part(name, lambda seconds: ["-c", code], limit, needs)


def test_each_part_of_the_gpu_check_is_kept_whatever_becomes_of_the_others():
    file, hour = Path("out/results.json"), time.monotonic() + 3600
    runner = Runner(file, Path(), dict(os.environ), hour)
    assert not runner.run([python("good", "print(6 * 7)"), python("crash", "import os; print('before'); os._exit(9)")])
    runner.run([python("hang", "import time; time.sleep(600)", limit=0.2), python("long", "", 7200, 7200)])
    results = json.loads(file.read_text())
    statuses = {"good": "passed", "crash": "failed", "hang": "timed out", "long": "no time"}
    assert {name: result["status"] for name, result in results.items()} == statuses and not runner.ok
    assert (results["good"]["output"], results["crash"]["output"]) == ("42\n", "before\n")
    assert Runner(file, Path(), {}, hour).ended == {"good", "crash", "hang"}


def test_the_gpu_check_goes_from_correctness_to_speed_to_accuracy():
    assert tuple(part.name for stage in stages(Path(), Path(), 1) for part in stage) == NAMES


def test_a_pack_comes_back_whole_or_says_what_is_wrong():
    data = os.urandom(5000)
    pieces = pack.write_pieces({"photos/0.jpg": write("a.jpg", data)}, Path("pack"), 2000)
    extract(Path("pack"), Path("there"))
    assert len(pieces) == 3 and Path("there/photos/0.jpg").read_bytes() == data
    pieces[-1].unlink()
    with pytest.raises(SystemExit, match="missing"):
        extract(Path("pack"), Path("again"))


def test_a_pack_has_the_wheels_that_the_machine_lacks_or_has_too_old():
    names = {line.partition("==")[0] for line in pack.wheels_needed(["Pillow==9.0", "numpy==2.4.0", "scipy"], "3.12")}
    assert {"pillow", "pylance", "torchcodec", "huggingface-hub"} <= names
    assert not names & {"numpy", "scipy", "torch", "triton", "nvidia-cublas"}
