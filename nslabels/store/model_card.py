"""The README.md in a stored model's folder, in the form of a Hugging Face model card."""

import json
import os
import re
from typing import Any

import pyarrow as pa

from nslabels import fs
from nslabels.stats import calibration_error, wilson_interval
from nslabels.store import Store, lineage, predictions
from nslabels.store.images import Images
from nslabels.store.records import Manifest, Model

_MAX_CLASSES = 100  # in a table; config.json has them all
# timm does not have these architectures until nslabels has registered them.
_OWN_ARCHITECTURES = re.compile(r"nsnet\d+|transformers_classifier")


def write(store: Store, model: Model) -> None:
    """Write the card, or bring it up to date. It is no part of the model's checked files, as its figures change."""
    if store.writable:
        fs.write(f"{store.model_folder(model.name)}/README.md", text(store, model).encode())


def text(store: Store, model: Model) -> str:
    """Return the card. It names no path, since it is made to be published."""
    config = json.loads(fs.read(f"{store.model_folder(model.name)}/config.json"))
    first = lineage.parents(store, model)[-1]
    licence = config["pretrained_cfg"].get("license") if first.pretrained else None
    sections = [
        _header(first, licence),
        f"# {_escaped(model.name)}",
        f"An image classifier with {len(config['label_names']):,} classes: a `{model.architecture}` with "
        f"{model.parameters:,} parameters, made with nslabels on {model.created[:10]}.",
        "## Use",
        _usage(model),
        "## Classes",
        _classes(config["label_names"]),
        "## Preprocessing",
        _preprocessing(config["pretrained_cfg"]),
        "## Lineage",
        _lineage(store, model, first, licence),
        "## Held-out figures",
        _figures(store, model),
    ]
    return "\n\n".join(sections) + "\n"


def _header(first: Model, licence: str | None) -> str:
    fields: dict[str, Any] = {"library_name": "timm", "pipeline_tag": "image-classification", "tags": ["nslabels"]}
    if first.pretrained and not _is_path(first.origin):
        fields["base_model"] = first.origin.partition(":")[2].partition("@")[0] or f"timm/{first.origin}"
    if licence:
        fields["license"] = licence
    # JSON values are YAML too.
    return "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in fields.items()), "---"])


def _usage(model: Model) -> str:
    lines = ["import timm"]
    if _OWN_ARCHITECTURES.fullmatch(model.architecture):
        lines.append("import nslabels.vision  # adds this architecture to timm")
    lines += [
        "",
        'model = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()',
        "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
        'classes = model.pretrained_cfg["label_names"]',
    ]
    commands = "`nslabels predict IMAGES --model THIS_FOLDER` classifies images with it. In timm:"
    return "\n".join([commands, "", "```python", *lines, "```"])


def _classes(names: list[str]) -> str:
    table = _table(["Output", "Class"], [[str(index), name] for index, name in enumerate(names[:_MAX_CLASSES])])
    return table if len(names) <= _MAX_CLASSES else f"{table}\n\n`label_names` in config.json has all {len(names):,}."


def _preprocessing(config: dict[str, Any]) -> str:
    channels, height, width = config["input_size"]
    fraction = config["crop_pct"]
    resized = f"{int(height / fraction)} x {int(width / fraction)}"
    resize = {"squash": f"to {resized}, whatever its shape", "border": f"to fit within {resized}"}
    return "\n".join(
        [
            f"1. Decode to {'RGB' if channels == 3 else 'grey'}, turned upright by its EXIF orientation.",
            f"2. Resize ({config['interpolation']}) {resize.get(config['crop_mode'], f'to cover {resized}')}.",
            f"3. Take the central {height} x {width} pixels (height by width).",
            f"4. Scale to 0 to 1, subtract {config['mean']} and divide by {config['std']}.",
        ]
    )


def _lineage(store: Store, model: Model, first: Model, licence: str | None) -> str:
    lines = [f"It continues from {_escaped(parent.name)}." for parent in lineage.parents(store, model)[1:2]]
    if first.pretrained:
        terms = f"whose licence is {_escaped(licence)}" if licence else "whose licence is not stated in its files"
        lines.append(f"The starting weights were those of {_public_name(first.origin)}, {terms}.")
    else:
        lines.append("It was trained from scratch, with no one else's weights.")
    if model.features:
        lines.append("Its backbone is frozen: only the last layer was fitted.")
    if model.manifests:
        images = store.catalog.get(Manifest, model.manifests[-1]).images
        lines.append(f"Its last selection had {images:,} pseudo-labelled images.")
    if teachers := [_public_name(iteration.teacher) for iteration in lineage.teaching(store, model)]:
        lines.append(f"Its teachers, the nearest first: {', '.join(teachers)}. Their licences may apply too.")
    return "\n".join(f"- {line}" for line in lines)


def _figures(store: Store, model: Model) -> str:
    images = Images(store)
    found = {
        "val": predictions.with_truth(images, model.digest, "val"),
        "test": predictions.with_truth(images, model.digest, "test"),
    }
    rows = [[split, *_split_figures(table)] for split, table in found.items() if table is not None]
    if not rows:
        return "It has not been scored on held-out images. `nslabels eval` adds its figures here."
    table = _table(["Split", "Images", "Accuracy", "95% interval", "Balanced accuracy", "Calibration error"], rows)
    return f"{table}\n\nImages that it trained on are left out. Val may have guided choices; test guides none."


def _split_figures(rows: pa.Table) -> list[str]:
    correct = rows["correct"].to_numpy()
    low, high = wilson_interval(int(correct.sum()), len(correct))
    recalls = rows.group_by("true_label").aggregate([("correct", "mean")])["correct_mean"].to_numpy()
    return [
        f"{len(correct):,}",
        f"{correct.mean():.1%}",
        f"{low:.1%} to {high:.1%}",
        f"{recalls.mean():.1%}",
        f"{calibration_error(rows['conf'].to_numpy(), correct):.1%}",
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _is_path(name: str) -> bool:
    return os.sep in name and not name.startswith(("hf-hub:", "hf_hub:"))


def _public_name(name: str) -> str:
    return "a local file or folder" if _is_path(name) else _escaped(name)


def _escaped(name: str) -> str:
    """Return text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(name.split()))
