"""Check the GPU path, then measure its speed and accuracy, within a time limit.

Each part runs in a process of its own, and results.json is rewritten as each one ends. Run the same command again to
carry on with the parts that had no time. It needs only the standard library until it has unpacked the pack.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.parts import NAMES, stages
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.unpack import ROOT, unpack


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser("python3 -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(NAMES)}. Default: all that have not ended yet.")
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--pack", type=Path, help="The folder that `make pack` wrote.")
    inputs.add_argument("--photos", type=Path, help="A folder of JPEGs, on a machine with nslabels and a network.")
    parser.add_argument("--cifar", type=Path, help="With --photos: CIFAR-10, as train/CLASS/ and test/CLASS/.")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="The folder for results.json.")
    parser.add_argument("--minutes", type=float, default=9, help="When to stop, unpacking included.")
    parser.add_argument("--scale", type=float, default=0.5, help="Multiplies the sizes of the benchmarks.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(NAMES):
        parser.error(f"There is no part {', '.join(sorted(unknown))}.")

    with tempfile.TemporaryDirectory() as temporary:
        folder = ROOT
        environment = dict(os.environ)
        photos = options.photos
        cifar = options.cifar
        if options.pack:
            unpacked = Path(temporary)
            folder, environment = unpack(options.pack, unpacked)
            photos = unpacked / "photos"
            cifar = unpacked / "cifar" if (unpacked / "cifar").exists() else None
        runner = Runner(options.out / "results.json", folder, environment, started + 60 * options.minutes)
        for stage in stages(photos.resolve(), cifar and cifar.resolve(), options.scale):
            wanted = [part for part in stage if part.name in (options.parts or set(NAMES) - runner.ended)]
            runner.run(wanted)
    print(f"The results are in {options.out / 'results.json'}.")
    sys.exit(0 if runner.ok else 1)


main()
