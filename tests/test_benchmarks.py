import subprocess
import sys
from pathlib import Path

from helpers import encoded, picture, write


def test_the_speed_benchmark_runs_and_its_peers_select_the_same_rows():
    photos = write("photos/0.jpg", encoded(picture(0), "JPEG")).parent.resolve()
    line = [sys.executable, "-m", "benchmarks.speed", photos, "query", "--scale", "0.001"]
    done = subprocess.run(line, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("| Polars |") == 3, done.stderr
