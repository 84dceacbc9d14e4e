"""The findings of the Noisy Student paper, each tried at small scale on the demo's digits, with 30 labels."""

from functools import partial
from statistics import mean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer
from PIL import Image

import nslabels
from benchmarks.common import add_digits, empty_folder, in_processes, print_table
from nslabels.trainer.train import Trained

_DIGITS: dict[str, Any] = {"hflip": 0.0, "color": False}
# What the paper found, and the two models that it says should be better and worse.
FINDINGS = [
    ("The pool helps: student against control", "student", "control"),
    ("Student noise helps", "student", "no-noise"),
    ("A clean teacher beats a noised one", "student", "noised-teacher"),
    ("Soft labels beat hard ones", "student", "hard"),
    ("Filtering by confidence helps", "student", "unfiltered"),
    ("Balancing helps", "student", "unbalanced"),
    ("A higher ratio helps: 7 against 1", "student", "ratio-1"),
    ("Joint training beats two stages", "student", "two-stage"),
    ("From scratch beats a warm start", "student", "warm"),
    ("A larger teacher helps", "larger-teacher", "student"),
    ("A larger student helps", "larger-student", "student"),
    ("A larger pool helps: all against an eighth", "student", "small-pool"),
    ("More rounds help: 3 against 1", "round-3", "student"),
    ("(Not in the paper) `run`'s default beats its one round", "default", "student"),
    ("(The plain rival) A student beats pretrained resnet18 on the labels alone", "student", "rival"),
]


def label_with_noise(teacher: str) -> None:
    """`infer` has no way to be noisy, so these predictions are made here and imported."""
    import timm
    import torch

    from nslabels.trainer.augment import Augment

    paths = nslabels.sql("SELECT path FROM latest")["path"]
    network = timm.create_model(f"local-dir:{teacher}", pretrained=True, drop_rate=0.2, drop_path_rate=0.1).train()
    noise = Augment(min_crop=1, shift=0.125, vflip=0, ops=2, magnitude=10, cutout=0.5, **_DIGITS)
    pixels = torch.from_numpy(np.array([Image.open(path).convert("RGB") for path in paths.to_pylist()]))
    for module in network.modules():
        module.training &= not isinstance(module, torch.nn.BatchNorm2d)
    with torch.no_grad():
        noised = noise(pixels.permute(0, 3, 1, 2), (28, 28), np.random.default_rng(0))
        probs = torch.cat([network((some / 255 - 0.5) / 0.25).softmax(1) for some in noised.split(128)])
    pq.write_table(pa.table({"path": paths, "probs": probs.tolist()}), "noised.parquet")
    with open("classes.txt", "w") as file:
        file.write("\n".join("0123456789"))
    nslabels.import_("noised.parquet", classes="classes.txt")


def one_seed(steps: int, seed: int) -> dict[str, Any]:
    teacher: dict[str, Any] = {"steps": 200, "batch_size": 32, "seed": seed, **_DIGITS}

    def train(name: str, manifest: str | None = None, **changes: Any) -> Trained:
        options: dict[str, Any] = {"model": "nsnet16", **teacher, **changes}
        return nslabels.train(manifest, name=name, **options)

    def student(name: str, where: str | None = "conf > 0.3", balance: int | None = 130_000, **changes: Any) -> None:
        nslabels.query(where, balance=balance)
        recipe: dict[str, Any] = {"steps": steps, "batch_size": 64, "lr": 4e-3, "ratio": 7, **changes}
        train(name, "manifest.lance", **recipe)

    with empty_folder():
        add_digits(seed)
        first = train("teacher")
        train("control", steps=steps, batch_size=64)
        nslabels.train(name="rival", model="resnet18.a1_in1k", seed=seed, **_DIGITS)
        nslabels.infer(teacher="teacher")
        student("student")
        student("no-noise", aug=False, drop=0, drop_path=0)
        student("hard", hard=True)
        student("unfiltered", where=None)
        student("unbalanced", balance=None)
        student("ratio-1", ratio=1)
        student("first-stage", pseudo_only=True)
        train("two-stage", init="first-stage", steps=steps // 5, lr=4e-4)
        student("warm", init="teacher")
        student("larger-student", model="nsnet32")
        student("small-pool", where="conf > 0.3 AND hash(id) % 8 = 0")
        label_with_noise(first.path)
        student("noised-teacher")
        nslabels.infer(teacher=train("large", model="nsnet32").name)
        student("larger-teacher")
        for before, name in (("student", "round-2"), ("round-2", "round-3")):
            nslabels.infer(teacher=before)
            student(name)
        nslabels.run(teacher="teacher", steps=steps, control=False, name="default", seed=seed)
        names = {"teacher", *(name for _, *pair in FINDINGS for name in pair)}
        return {score.name: score.accuracy for score in nslabels.eval(*names, split="test").models}


def main(seeds: int = 2, steps: int = 200) -> None:
    results = in_processes(partial(one_seed, steps), range(seeds))
    rows = []
    for finding, better, worse in FINDINGS:
        gaps = [100 * (result[better] - result[worse]) for result in results]
        word = "holds" if min(gaps) > 0.5 else "reversed" if max(gaps) < -0.5 else "not shown"
        means = [f"{100 * mean(result[name] for result in results):.1f}" for name in (better, worse)]
        rows.append([finding, *means, ", ".join(f"{gap:+.1f}" for gap in gaps), word])
    print(f"The first teacher has {100 * mean(result['teacher'] for result in results):.1f}.")
    print_table(["Finding", "With", "Without", "Gap by seed", "Here"], rows)


if __name__ == "__main__":
    typer.run(main)
