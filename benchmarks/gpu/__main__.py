"""Check the GPU path, then measure its speed and accuracy, within a time limit.

Each part runs in a process of its own, and results.json is rewritten as each one ends. Run the same command again to
carry on with the parts that had no time. It needs only the standard library until it has unpacked the pack.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.parts import DEVICE, NAMES, stages
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.unpack import ROOT, unpack

_REHEARSAL = {"out": Path("gpu-rehearsal"), "minutes": 60, "scale": 0.0002}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python3 -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(NAMES)}. Default: all that have not ended yet.")
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--pack", type=Path, help="The folder that `make pack` wrote.")
    inputs.add_argument("--photos", type=Path, help="A folder of JPEGs, on a machine with nslabels and a network.")
    parser.add_argument("--cifar", type=Path, help="With --photos: CIFAR-10, as train/CLASS/ and test/CLASS/.")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="The folder for results.json.")
    parser.add_argument("--minutes", type=float, default=9, help="When to stop, unpacking included.")
    parser.add_argument("--scale", type=float, default=0.5, help="Multiplies the sizes of the benchmarks.")
    parser.add_argument(
        "--rehearse", action="store_true", help="Run tiny parts on the tests' pretend GPU. Its figures mean nothing."
    )
    if parser.parse_args().rehearse:
        parser.set_defaults(**_REHEARSAL)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(NAMES):
        parser.error(f"There is no part {', '.join(sorted(unknown))}.")
    return options


def main() -> None:
    started = time.monotonic()
    options = _options()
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
        groups = stages(photos.resolve(), cifar and cifar.resolve(), options.scale)
        if options.rehearse:  # on the CPU, so one part at a time, with as long as it needs
            paths = filter(None, [str(folder / "tests" / "pretend_gpu"), environment.get("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(paths)
            groups = [[replace(part, limit=60 * options.minutes)] for group in groups for part in group]

        runner = Runner(options.out / "results.json", folder, environment, started + 60 * options.minutes)
        wanted = options.parts or set(NAMES) - runner.ended
        if runner.run([DEVICE]):
            for group in groups:
                runner.run([part for part in group if part.name in wanted])
    if left := [part.name for group in groups for part in group if part.name in set(wanted) - runner.ended]:
        print(f"Still to run: {', '.join(left)}. The same command carries on with them.")
    print(f"The results are in {options.out / 'results.json'}.")
    sys.exit(0 if runner.ok else 1)


main()
