"""The machine and its fast paths."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import Commands, print_table
from nslabels.errors import printable

if TYPE_CHECKING:
    from nslabels.vision.doctor import Diagnosis


def doctor(result: Diagnosis) -> Commands:
    print(", ".join(f"{name} {version or 'is missing'}" for name, version in result.libraries.items()) + "\n")
    print_table(result.devices)
    images = "the store's images" if result.own_images else "made-up images"
    print(f"\nFast paths for {printable(result.model)} on {result.device} in {result.precision}, on {images}:")
    print_table(result.paths)
    if result.distance_from_cpu is not None:
        print(f"On the plain path, {result.device} is at a distance of {result.distance_from_cpu:.2g} from the CPU.")
    rates = ", ".join(f"{stage} {rate:,.0f}" for stage, rate in result.rates.items())
    slowest = min(result.rates, key=result.rates.__getitem__)
    threads = f"{result.threads} thread{'' if result.threads == 1 else 's'}"
    print(f"\nImages a second, each stage alone on {threads}: {rates}. The slowest is `{slowest}`.")
    if not result.ok:
        print(f"{result.device} does not give the CPU's answers. Use --device cpu, and update torch and the driver.")
    return []
