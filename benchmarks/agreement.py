"""Stored probabilities against timm's own transform and model in fp32, on real photos."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import typer
from PIL import Image

import nslabels
from benchmarks.common import TEACHERS, empty_folder, link, photos_in
from nslabels.options.shared import TOP_K
from nslabels.store.labels import probabilities
from nslabels.store.tables import matrix
from nslabels.vision.device import pick_device, pick_precision


@torch.no_grad()
def reference(teacher: str, files: list[Path]) -> np.ndarray:
    network = timm.create_model(teacher, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batches = (files[start : start + 8] for start in range(0, len(files), 8))
    inputs = (torch.stack([transform(Image.open(file).convert("RGB")) for file in batch]) for batch in batches)
    return torch.cat([network(batch).softmax(1) for batch in inputs]).numpy()


def total_variation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(a - b).sum(1) / 2)


def distance(a: np.ndarray, b: np.ndarray) -> str:
    each = total_variation(a, b)
    return (
        f"mean TV {each.mean():.4f}, worst {each.max():.3f}, same top class {(a.argmax(1) == b.argmax(1)).mean():.1%}"
    )


def main(
    photos: Path,
    teacher: Annotated[list[str] | None, typer.Option(help="Default: a ResNet, an EfficientNet and a ViT.")] = None,
    also: Annotated[str | None, typer.Option(help="A precision to try besides the default and fp32.")] = None,
    limit: int = 1000,
    fail_above: Annotated[float, typer.Option(help="Exit with 1 if a mean total variation is above this.")] = 1,
) -> None:
    files = photos_in(photos)[:limit]
    default = pick_precision("auto", pick_device(None))
    precisions: list[Any] = list(dict.fromkeys(filter(None, [default, also, "fp32"])))
    print(f"{len(files):,} photos on {pick_device(None)}, where the default precision is {default}")
    means = []
    for name in teacher or TEACHERS:
        expected = reference(name, files)
        classes = expected.shape[1]
        with empty_folder():
            link(files, Path("photos"))
            for precision in precisions:
                nslabels.infer("photos", teacher=name, top_k=classes, precision=precision)
                stored = nslabels.sql("SELECT top_ids, top_probs FROM latest ORDER BY path")
                ids, probs = (matrix(column) for column in stored.columns)
                whole = probabilities(ids, probs, classes)
                print(f"{name}, {precision}: {distance(whole, expected)}", flush=True)
                means.append(total_variation(whole, expected).mean())
        cut = probabilities(ids[:, :TOP_K], probs[:, :TOP_K], classes)
        mass = probs[:, :TOP_K].astype(float).sum(1).mean()
        print(f"{name}, top {TOP_K} against all classes: {distance(cut, whole)}, mass kept {mass:.3f}", flush=True)
    if not all(mean <= fail_above for mean in means):
        raise SystemExit(f"A mean total variation is above {fail_above}.")


if __name__ == "__main__":
    typer.run(main)
