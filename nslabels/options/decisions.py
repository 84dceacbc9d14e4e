"""The options of the commands that record what people decide about images."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from nslabels.errors import require
from nslabels.options.base import Location, Option, Options
from nslabels.options.shared import Root

Release = Literal["val", "test", "retired", "near-copy"]
Where = Annotated[str | None, Option("A SQL condition on the columns of `images`. Given with paths, it narrows them.")]
DryRun = Annotated[bool, Option("Say what would change, and change nothing.")]


@dataclass(frozen=True)
class CorrectOptions(Options):
    """Record people's labels and rejections, which count in every model and override every teacher.

    A pool image joins the labelled images, and a labelled, val or test image gets a new true label. A rejected image
    is neither trained nor evaluated on. Of a table that nslabels exported, only the rows that you edited count.
    `undo` takes a whole table back.
    """

    examples = ("nslabels correct fixes.csv",)

    file: Annotated[
        Location | Any,
        Option(
            "A table with `path`, and `label` or `reject`. A row with no label and `reject` false takes a correction "
            "back. In Python, an Arrow, pandas or Polars table will do too."
        ),
    ]
    _: KW_ONLY
    root: Root = None
    all_rows: Annotated[
        bool, Option("Take every row as a person's label, even in an export: you have checked those you left alone.")
    ] = False
    dry_run: DryRun = False


@dataclass(frozen=True)
class UndoOptions(Options):
    """Take back the changes of one `correct`, `retire`, `release` or `classes`. Undoing an `undo` redoes it."""

    examples = ("nslabels undo",)

    batch: Annotated[
        int | None, Option("Its number in the relation `decisions`. Default: the newest that is not undone.", min=1)
    ] = None
    _: KW_ONLY
    dry_run: DryRun = False


@dataclass(frozen=True)
class RetireOptions(Options):
    """Take images and their copies out of the pool. No file is deleted, and `release` brings them back."""

    examples = ("nslabels retire pool/2019/",)

    paths: Annotated[Sequence[Location], Option("Files, folders, datasets or archives whose images to retire.")] = ()
    _: KW_ONLY
    where: Where = None
    dry_run: DryRun = False

    def check(self) -> None:
        require(self.paths or self.where, "Say what to retire: give files or folders, or a condition with --where.")


@dataclass(frozen=True)
class ReleaseOptions(Options):
    """Take images out of val or test, bring retired ones back, or clear a false match with a held-out image.

    Nothing else does these things. A released image returns to the labelled set, or to the pool if no folder or list
    gave it a label.
    """

    examples = ("nslabels release pool/2019/", "nslabels release --from val --where \"site = 'B'\"")

    paths: Annotated[Sequence[Location], Option("Files, folders, datasets or archives whose images to release.")] = ()
    _: KW_ONLY
    from_: Annotated[Release | None, Option("What to release them from. Needed if they are not all alike.")] = None
    where: Where = None
    dry_run: DryRun = False

    def check(self) -> None:
        require(self.paths or self.where, "Say what to release: give files or folders, or a condition with --where.")


@dataclass(frozen=True)
class ClassesOptions(Options):
    """List the classes, or add, rename, merge or drop some, in labelled, val, test and corrected images at once.

    A rename needs no retraining, and no file or folder changes. The images of a dropped class are no longer used.
    """

    examples = (
        "nslabels classes",
        "nslabels classes add otter",
        "nslabels classes rename fox red_fox",
        "nslabels classes merge stoat weasel --into mustelid",
        "nslabels classes drop blurry",
    )

    action: Annotated[Literal["add", "rename", "merge", "drop"] | None, Option("Default: list them.")] = None
    names: Annotated[Sequence[str], Option("The classes. For `rename`, the old name and the new.")] = ()
    _: KW_ONLY
    into: Annotated[str | None, Option("The class that `merge` makes or adds to.", metavar="NAME")] = None

    def check(self) -> None:
        require(self.action or not self.names, "Say what to do with the classes: add, rename, merge or drop.")
        require(self.names or not self.action, f"Name the classes to {self.action}.")
        require(self.action != "rename" or len(self.names) == 2, "`rename` takes two names: the old and the new.")
        require(self.action != "merge" or self.into is not None, "Say what to merge them into, with --into NAME.")
        require(self.action == "merge" or self.into is None, "--into goes with `merge`.")
