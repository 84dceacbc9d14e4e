"""The options of the commands that bring predictions in and write results out."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from nslabels.errors import require
from nslabels.options.base import Location, Option, Options, require_unset
from nslabels.options.evaluation import Copy
from nslabels.options.shared import TOP_K, Root, TopK

ONNX = "A model"
Format = Literal["onnx", "parquet", "csv", "folders", "webdataset", "hf"]
_BY_SUFFIX: dict[str, Format] = {".onnx": "onnx", ".parquet": "parquet", ".csv": "csv"}


@dataclass(frozen=True)
class ImportOptions(Options):
    """Store another model's predictions as the next iteration. The whole file is checked before anything is written."""

    examples = ("nslabels import clip.parquet --classes classes.txt",)

    file: Annotated[
        Location | Any,
        Option(
            "Parquet, CSV or JSON Lines with `path`, and either `probs` or `label` and `conf`. In Python, an Arrow, "
            "pandas or Polars table will do too."
        ),
    ]
    _: KW_ONLY
    classes: Annotated[
        Location | None,
        Option(
            "A file of class names, one on each line, in the order of `probs`. For `label` and `conf` the default is "
            "the labelled images' classes, or else the labels that occur.",
            metavar="FILE",
        ),
    ] = None
    add_missing: Annotated[
        bool, Option("Add unknown paths to the pool, without reading them until their pixels are needed.")
    ] = False
    teacher: Annotated[str | None, Option("What to call the model. Default: the file's name.")] = None
    top_k: TopK = TOP_K
    root: Root = None


@dataclass(frozen=True)
class ExportOptions(Options):
    """Write a model as one ONNX file; or an iteration, a manifest or a query as a table or as a dataset of images."""

    examples = (
        "nslabels export student-1 model.onnx",
        "nslabels export 2 labels.parquet",
        "nslabels export manifest.lance data/ --format folders",
    )

    what: Annotated[
        Location | int,
        Option(
            "A model, an iteration's number, a manifest, a relation or a SELECT statement. Give just FILE.onnx to "
            "export the store's default model."
        ),
    ]
    out: Annotated[Location | None, Option("Where to write. It appears whole or not at all.")] = None
    _: KW_ONLY
    format: Annotated[
        Format | None,
        Option(
            "folders is one folder of images for each class, webdataset is tar shards, and hf is a manifest for "
            "datasets.load_from_disk. Default: by the suffix, or folders if OUT ends in /."
        ),
    ] = None
    overwrite: Annotated[bool, Option("Replace a file that is there.")] = False
    copy: Copy = False
    int8: Annotated[
        bool,
        Option(
            "Quantise to 8 bits. It is refused if that costs over a point on val, or changes over 2% of the confident "
            "labels.",
            ONNX,
        ),
    ] = False
    min_precision: Annotated[
        float | None,
        Option(
            "Find the file's own confidence threshold, as `predict` does, and put it in the metadata.",
            ONNX,
            above=0,
            below=1,
            metavar="P",
        ),
    ] = None
    val_data: Annotated[
        Location | None,
        Option("A labelled folder or list to check on. Default: the store's val.", ONNX, metavar="SOURCE"),
    ] = None

    @property
    def destination(self) -> str:
        return str(self.what) if self.out is None else os.fspath(self.out)

    @property
    def chosen_format(self) -> Format:
        out = self.destination
        chosen = self.format or ("folders" if out.endswith(os.sep) else _BY_SUFFIX.get(Path(out).suffix.lower()))
        require(self.out is not None or chosen == "onnx", "Say where to write it: `nslabels export WHAT OUT`.")
        require(chosen, f"End {out} in .onnx, .parquet or .csv, or give --format folders, webdataset or hf.")
        assert chosen is not None
        return chosen

    def check(self) -> None:
        if self.chosen_format != "onnx":
            require_unset(self, ["int8", "min_precision", "val_data"], "unless a model is exported as FILE.onnx")
        if self.chosen_format != "folders":
            require_unset(self, ["copy"], "unless the format is folders")
