"""A checkpoint file from timm's `train.py`, read as weights and plain values only."""

import argparse
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.utils import natural_key

from nslabels.errors import require
from nslabels.io.class_files import read_classes
from nslabels.vision.hub import Checkpoint

CLASSES_FILE = "classes.txt"
# What describes the architecture, and so holds for any weights.
_KEPT_CONFIG = ("fixed_input_size", "first_conv", "classifier", "license")


def read(path: Path) -> Checkpoint:
    """Describe a checkpoint as `train.py` built its model. Like timm, take the moving average if it has one."""
    saved = None
    if zipfile.is_zipfile(path):
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    require(
        isinstance(saved, dict) and "arch" in saved and "state_dict" in saved,
        f"{path} is not a checkpoint from timm's train.py, which names its architecture. For bare weights, "
        "load them into their model and name the folder that `timm.models.save_for_hf` writes.",
    )
    assert saved is not None
    args = vars(saved.get("args") or argparse.Namespace())
    # These would have timm load other weights.
    model_kwargs = {
        name: value
        for name, value in (args.get("model_kwargs") or {}).items()
        if not name.startswith(("pretrained", "checkpoint"))
    }
    with torch.device("meta"):
        network: Any = timm.create_model(
            **timm.models.resolve_model_input_args(
                saved["arch"], args, **{"global_pool": args.get("gp")} | model_kwargs
            )
        )
    config = network.pretrained_cfg
    head = config["classifier"] if isinstance(config["classifier"], str) else config["classifier"][0]
    weights = timm.models.clean_state_dict(saved["state_dict"])
    num_classes = len(weights.get(f"{head}.weight", ()))

    data_args = {name: value for name, value in args.items() if value not in (None, "")}
    return Checkpoint(
        architecture=config["architecture"],
        model_args=timm.models.get_model_args(network) | {"num_classes": num_classes},
        pretrained_cfg={name: config.get(name) for name in _KEPT_CONFIG}
        | timm.data.resolve_input_data_config(network, data_args)
        | {"num_classes": num_classes, "label_names": _class_names(path, args, num_classes)},
        read_weights=partial(timm.models.load_state_dict, str(path), weights_only=True),
    )


def _class_names(path: Path, args: dict[str, Any], count: int) -> list[str] | None:
    """Return the classes, which a checkpoint does not hold: from a file beside it, or from where training got them."""
    listed = path.with_name(CLASSES_FILE)
    if not listed.is_file() and args.get("class_map"):
        listed = Path(args["class_map"])
        if listed.suffix != ".txt" or not listed.is_file():  # timm also takes a pickle
            return None
    if listed.is_file():
        names = read_classes(listed)
        require(len(names) == count, f"{listed} lists {len(names):,} classes, but {path} has {count:,} outputs.")
        return names
    folder = Path(args.get("data_dir") or "", args.get("train_split") or "train")
    if not args.get("data_dir") or args.get("dataset") or not folder.is_dir():
        return None
    names = sorted((child.name for child in folder.iterdir() if child.is_dir()), key=natural_key)
    return names if len(names) == count else None
