"""The options of the commands that add images."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from nslabels.errors import NslabelsError, listing, require
from nslabels.options.base import Location, Option, Options

SOURCES = "Lists, archives and datasets"
LABELS = "Labels"
LABEL_PLACES = ("folders", "filenames", "none")  # the values of `labels_from` that are not a list's name
Split = Literal["labeled", "unlabeled", "val", "test"]


@dataclass(frozen=True)
class AddOptions(Options):
    """Register images, and show the classes found. Run it again to add what is new.

    Labels come from class folders, a list, or the files' names. A dataset's root gives each split as itself.
    """

    examples = (
        "nslabels add train/ --as labeled",
        "nslabels add dataset/ --dry-run",
        "nslabels add list.csv --as labeled --val-fraction 0.2",
    )

    source: Annotated[
        Location | Any,
        Option(
            "A folder, here or on S3; a list of paths (CSV, text, JSON, Parquet or .xlsx); a zip or tar, or a folder "
            "of them; or a Hugging Face dataset: saved, as Parquet, or a hub name with --split. In Python also a "
            "dataset, a DataFrame or a list of paths."
        ),
    ]
    _: KW_ONLY
    as_: Annotated[
        Split | None,
        Option(
            "What the images are for. Default: unlabeled, but a labelled dataset's train, val and test are each added "
            "as itself. Known images move only if this is given."
        ),
    ] = None
    dry_run: Annotated[bool, Option("Show the classes and splits that are found, and write nothing.")] = False
    val_fraction: Annotated[
        float | None, Option("The share of each class of a labelled source to hold out as val.", above=0, below=1)
    ] = None
    group: Annotated[
        str | None,
        Option(
            "A metadata column whose values are held out whole. No image that shares a held-out value is trained on.",
            metavar="COLUMN",
        ),
    ] = None
    split: Annotated[str | None, Option("Which of the source's own splits to read.", SOURCES)] = None
    config: Annotated[str | None, Option("Which configuration of a dataset to read.", SOURCES)] = None
    streaming: Annotated[bool, Option("Read a hub dataset as it arrives, without caching it.", SOURCES)] = False
    image_column: Annotated[
        str | None, Option("The column of images or paths. Default: found by its type or name.", SOURCES)
    ] = None
    root: Annotated[
        Location | None,
        Option("The folder that has a list's files. Default: the list's own.", SOURCES, metavar="DIR"),
    ] = None
    skip_missing: Annotated[
        bool, Option("Record a list's missing files as failures, instead of refusing the list.", SOURCES)
    ] = False
    label_column: Annotated[str | None, Option("The column of labels. Default: found by its type or name.", LABELS)] = (
        None
    )
    classes: Annotated[
        Location | Any | None,
        Option(
            "The class names, for labels that are ids: one on each line, counting from 0, or a table of id and name.",
            LABELS,
            metavar="FILE",
        ),
    ] = None
    labels_from: Annotated[
        Location | None,
        Option(
            "Where the labels are, if a source has several: folders, filenames, none, or the name of a list in it. "
            "A pattern such as '*1.txt' names several lists.",
            LABELS,
            metavar="WHERE",
        ),
    ] = None
    class_level: Annotated[
        int | None,
        Option("Which level of nested folders names the classes: 1 is the top, and -1 holds the images.", LABELS),
    ] = None
    label_pattern: Annotated[
        str | None,
        Option("A regular expression whose first group finds the class in a file's name.", LABELS, metavar="REGEX"),
    ] = None

    def check(self) -> None:
        require(
            self.val_fraction is None or self.as_ == "labeled",
            "--val-fraction holds out part of a labelled source: add --as labeled.",
        )
        require(
            self.labels_from != "none" or self.as_ in (None, "unlabeled"),
            "--labels-from none is for the pool: leave out --as.",
        )
        require(self.class_level != 0, "--class-level counts from 1, or back from -1.")
        places = {
            "--label-column": self.label_column and "list",
            "--class-level": self.class_level and "folders",
            "--label-pattern": self.label_pattern and "filenames",
            "--labels-from": self.labels_from if self.labels_from in (None, *LABEL_PLACES) else "list",
        }
        given = {flag: place for flag, place in places.items() if place}
        require(len(set(given.values())) < 2, f"{listing(given)} name different places for the labels. Give one.")
        try:
            re.compile(self.label_pattern or "")
        except re.error as error:
            raise NslabelsError(f"--label-pattern is not a regular expression: {error}.") from None
