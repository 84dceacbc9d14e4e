"""What int8 features cost a linear head in accuracy: `python -m benchmarks.int8 --help`.

It runs on any CPU. OpenVINO rounds a layer's inputs only where the CPU has VNNI, so here that rounding is written out
in the graph, in fp32. The weights are those that `embed --int8` uses.
"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import typer
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from benchmarks.common import photos_in, print_table
from nslabels.options.inference import DEFAULT_BACKBONE
from nslabels.vision import cpu_runtime
from nslabels.vision.backbone import _Layers
from nslabels.vision.fast_paths import HALF_LIMIT, compare
from nslabels.vision.preprocessing import Normalize, Preprocessing

_DRAWS = 20  # of the labelled images


def _with_rounded_inputs(graph: Any) -> Any:
    graph = graph.clone()
    ops = cpu_runtime.openvino().opset13
    for layer in cpu_runtime.linear_layers(graph):
        inputs = layer.input_value(0)
        groups = ops.reshape(inputs, [-1, cpu_runtime.INT8_GROUP], False)
        scale = ops.divide(ops.reduce_max(ops.abs(groups), [1], True), np.float32(127))
        rounded = ops.multiply(ops.round(ops.divide(groups, scale)), scale)
        layer.input(0).replace_source_output(ops.reshape(rounded, list(inputs.shape), False).output(0))
    return graph


def _accuracies(exact: np.ndarray, rounded: np.ndarray, classes: np.ndarray, labels: int, seed: int) -> list[float]:
    """Return the accuracy all in fp32, all in int8, and of the int8 head on fp32 features, as when it is exported."""
    order = np.random.default_rng(seed).permutation(len(classes))
    train = np.concatenate([order[classes[order] == name][:labels] for name in np.unique(classes)])
    test = np.setdiff1d(order, train)
    heads = [LogisticRegression(alpha=0.01, max_iter=500).fit(rows[train], classes[train]) for rows in (exact, rounded)]
    pairs = (heads[0], exact), (heads[1], rounded), (heads[1], exact)
    return [100 * head.score(rows[test], classes[test]) for head, rows in pairs]


def main(
    data: Annotated[Path, typer.Argument(help="One sub-folder for each class.")],
    images: int = 600,
    img_size: int = 224,
    labels: Annotated[int, typer.Option(help="For each class.")] = 10,
) -> None:
    files = np.random.default_rng(0).permutation(np.array(photos_in(data)))[:images]
    classes = np.array([file.parent.name for file in files])
    network = timm.create_model(DEFAULT_BACKBONE, pretrained=True, img_size=img_size)
    extractor = _Layers(network)
    whole = torch.nn.Sequential(Normalize(Preprocessing.of(network)), extractor).eval()
    graph = cpu_runtime.convert(whole, (1, 3, img_size, img_size), keep=False)
    crops = [np.array(Image.open(file).convert("RGB").resize((img_size, img_size))) for file in files]
    pixels = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)

    def features(graph: Any) -> np.ndarray:
        run = cpu_runtime.Runner(graph, "fp32", torch.get_num_threads(), 1)
        return torch.cat([run(image) for image in pixels.split(1)]).numpy()

    exact = features(graph)
    rounded = features(cpu_runtime.quantized(_with_rounded_inputs(graph)))
    print(f"The check's distance is {compare(rounded, exact, HALF_LIMIT).distance:.3f}, and its limit {HALF_LIMIT}.")
    names = list(extractor.by_name(pixels[:1].float()))
    rows = []
    for name, *both in zip(names, np.hsplit(exact, len(names)), np.hsplit(rounded, len(names)), strict=True):
        first, second = map(normalize, both)
        means = np.mean([_accuracies(first, second, classes, labels, seed) for seed in range(_DRAWS)], axis=0)
        rows.append([name, f"{(first * second).sum(1).mean():.4f}", *(f"{mean:.1f}" for mean in means)])
    print_table(["Layer", "Cosine", "fp32, %", "int8, %", "The int8 head on fp32 features, %"], rows)


if __name__ == "__main__":
    typer.run(main)
