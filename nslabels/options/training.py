"""The options of the commands that train, and the TOML files that can hold them."""

import difflib
import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from nslabels.errors import NslabelsError, first_line, require
from nslabels.options.base import Location, Option, Options, as_tuple, declarations, require_unset
from nslabels.options.selection import MAX_SAMPLES, RULES, Prior, RuleOptions
from nslabels.options.shared import Device, JobOptions, KeepCrops

# In a run, an option's group says which models it applies to.
START = "Starting weights"
SCHEDULE = "Schedule"
LEARNING = "Learning"
NOISE = "Noise"
PSEUDO_LABELS = "Pseudo-labels"
ROUNDS = "Rounds"

MAX_MAGNITUDE = 10
SMOOTHING = 0.1


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(JobOptions):
    """The options that `train` and `run` both take."""

    name: Annotated[str | None, Option("What to call the model that it ends with. Default: such as student-1.")] = None
    config: Annotated[
        Location | None,
        Option(
            "A TOML file of options, by their Python names. Options that are given beside it win.",
            metavar="FILE",
            incidental=True,
        ),
    ] = None

    model: Annotated[
        str | None,
        Option(
            "A timm name, a stored model, hf-hub:owner/repo or a folder. Default: by the data, or for a student of a "
            "manifest what its teacher started from.",
            START,
        ),
    ] = None
    init: Annotated[str | None, Option("scratch, pretrained, or a trained model to continue from.", START)] = None
    frozen: Annotated[
        bool | None,
        Option(
            "Fit a linear head on the model's frozen features, instead of training the network. Default: no for "
            "`train`, and yes for `run` unless --model or --init is given.",
            START,
        ),
    ] = None

    steps: Annotated[
        int | None, Option("The length of training. Default: by the number of distinct images.", SCHEDULE, min=1)
    ] = None
    lr: Annotated[
        float | None, Option("AdamW's peak learning rate. Default: by the starting weights.", SCHEDULE, above=0)
    ] = None
    freeze: Annotated[
        float | None,
        Option(
            "The share of the layers, from the input on, that stay fixed. Default: 0, or 0.5 when a head on frozen "
            "features is fine-tuned on a CPU.",
            SCHEDULE,
            min=0,
            max=0.99,
        ),
    ] = None

    img_size: Annotated[
        int | None,
        Option("The side of the model's input, in pixels. Default: by the images.", LEARNING, min=8, max=4096),
    ] = None
    batch_size: Annotated[
        int | None,
        Option(
            "Images in a step, labelled and pseudo-labelled together. Default: by the data and the device.",
            LEARNING,
            min=2,
            flags=("--batch-size", "-b"),
        ),
    ] = None
    weight_decay: Annotated[float | None, Option("AdamW's weight decay. Default: 0.05.", LEARNING, min=0)] = None
    ema_decay: Annotated[
        float | None,
        Option(
            "The decay, for each step, of the moving average that is saved. 0 saves the last weights. Default: "
            "1 - 20 / steps.",
            LEARNING,
            min=0,
            max=1,
        ),
    ] = None
    layer_decay: Annotated[
        float | None,
        Option(
            "Each block's learning rate is this times that of the block after it. Default: 0.75 for a pretrained "
            "network with no batch norm, else 1.",
            LEARNING,
            above=0,
            max=1,
        ),
    ] = None
    calibrate: Annotated[
        bool, Option("Fit a temperature before saving, so that confidences match accuracy.", LEARNING)
    ] = True
    smoothing: Annotated[float, Option("Label smoothing, for true and hard labels.", LEARNING, min=0, max=1)] = (
        SMOOTHING
    )
    seed: Annotated[
        int, Option("Fixes the starting weights, the order of the images and the noise.", LEARNING, min=0, below=2**63)
    ] = 0

    hard: Annotated[bool, Option("Learn the teacher's top class, not its probabilities.", PSEUDO_LABELS)] = False
    temperature: Annotated[
        float | None,
        Option(
            "Raises the teacher's probabilities to 1 / temperature, so below 1 sharpens them. Default: 1 for `train`, "
            "and 0.5 for `run`.",
            PSEUDO_LABELS,
            min=0.001,
            max=1000,
        ),
    ] = None
    pseudo_only: Annotated[bool, Option("Leave the labelled images out.", PSEUDO_LABELS)] = False

    drop: Annotated[float | None, Option("The dropout rate. Default: 0.2.", NOISE, min=0, max=0.99)] = None
    drop_path: Annotated[
        float | None, Option("The stochastic depth rate of the last block. Default: 0.1.", NOISE, min=0, max=0.99)
    ] = None
    aug: Annotated[bool, Option("--no-aug turns off all input noise that is not given by name.", NOISE)] = True
    ops: Annotated[int | None, Option("RandAugment ops for each image. Default: 2.", NOISE, min=0, max=16)] = None
    magnitude: Annotated[
        float | None, Option("The greatest strength of a RandAugment op. Default: 10.", NOISE, min=0, max=MAX_MAGNITUDE)
    ] = None
    color: Annotated[
        bool | None, Option("Whether RandAugment may change colours. Turn it off if colour tells classes apart.", NOISE)
    ] = None
    hflip: Annotated[
        float | None,
        Option(
            "The probability of a left-right flip. Give 0 if mirroring changes a class. Default: 0.5.",
            NOISE,
            min=0,
            max=1,
        ),
    ] = None
    vflip: Annotated[
        float | None, Option("The probability of an upside-down flip. Default: 0.", NOISE, min=0, max=1)
    ] = None
    min_crop: Annotated[
        float | None,
        Option(
            "The smallest share of an image's area that a random crop keeps. Default: 0.35, or 1 under 96 px.",
            NOISE,
            min=0.01,
            max=1,
        ),
    ] = None
    shift: Annotated[
        float | None,
        Option(
            "How far a crop may reach outside the image, as a share of its side. Default: 0, or 0.125 under 96 px.",
            NOISE,
            min=0,
            max=1,
        ),
    ] = None
    cutout: Annotated[
        float | None,
        Option(
            "The largest side of the square that cutout greys, as a share of the image's. Default: 0, or 0.5 under "
            "96 px.",
            NOISE,
            min=0,
            max=1,
        ),
    ] = None

    restart: Annotated[bool, Option("Start again, though the same command was stopped midway.", incidental=True)] = (
        False
    )
    tensorboard: Annotated[
        Location | None, Option("Also write the metrics here, for TensorBoard.", metavar="DIR", incidental=True)
    ] = None

    @classmethod
    def from_given(cls, given: dict[str, object]) -> Self:
        path = given.get("config")
        return super().from_given(given if path is None else _read_config(Path(str(path)).expanduser(), cls) | given)


@dataclass(frozen=True)
class TrainOptions(TrainingOptions):
    """Train a teacher on the labelled images or, given a manifest, a noised student.

    What you leave out is picked from the data and the device, and a student takes its teacher's flips and colour
    setting. Run it again to carry on after an interruption. A student that is proven worse than its teacher on val is
    saved, but does not become the default model.
    """

    examples = (
        "nslabels train --frozen",
        "nslabels train --model resnet18.a1_in1k",
        "nslabels train manifest.lance --ratio 7",
    )

    manifest: Annotated[
        Location | None, Option("What `query` wrote. Without one, the model learns from the labelled images alone.")
    ] = None
    _: KW_ONLY
    ratio: Annotated[
        float | None,
        Option(
            "Pseudo-labelled images for each labelled one in a batch. Default: 3, or 7 for a large pool.",
            PSEUDO_LABELS,
            min=0.001,
            max=1_000_000,
        ),
    ] = None

    @classmethod
    def from_given(cls, given: dict[str, object]) -> Self:
        options = super().from_given(given)
        require(options.manifest is not None or not options.pseudo_only, "--pseudo-only needs a manifest.")
        if options.frozen:
            trained = {SCHEDULE, LEARNING, NOISE, PSEUDO_LABELS}
            unused = [
                each.name
                for each in declarations(cls)
                if each.option.group in trained and each.name not in ("img_size", "seed")
            ]
            require_unset(options, [*unused, "init"], "with --frozen, which takes no training steps")
        return options


@dataclass(frozen=True, kw_only=True)
class RunOptions(TrainingOptions, RuleOptions):
    """Self-train in one command: a teacher, students that relabel the pool, a control, and a verdict.

    What you leave out is picked from the data and the device. Run it again to carry on after an interruption.
    """

    examples = (
        "nslabels run --name best",
        "nslabels run --classes glass,paper,metal --dry-run",
        "nslabels run --student resnet18.a1_in1k",
        "nslabels run --paper --rounds 2",
    )
    group_titles = {  # noqa: RUF012 (the base class declares it a ClassVar)
        START: "The first teacher",
        SCHEDULE: "Schedule (for the students and their control)",
        LEARNING: "Learning (for every model)",
        NOISE: "Noise (for every model)",
        PSEUDO_LABELS: "Pseudo-labels (for the students)",
    }

    minutes: Annotated[float | None, Option("About how long the whole run may take. It sets the steps.", above=0)] = (
        None
    )
    teacher: Annotated[
        str | None,
        Option(
            "A trained model, or the number of an imported iteration. Default: the store's default model, or a "
            "newer import, unless the labels have changed since. Otherwise a new teacher is made.",
            START,
        ),
    ] = None
    classes: Annotated[
        Location | Any | None,
        Option(
            "Class names for an image-text model to start from, so that no labelled image is needed: a,b,c or a file "
            "with `name` or `name: description` on each line.",
            START,
            metavar="NAMES",
        ),
    ] = None
    dry_run: Annotated[bool, Option("Print the plan and about how long it takes, and stop.", incidental=True)] = False
    rounds: Annotated[
        int | None,
        Option(
            "The most students to train, each taught by the one before. They stop when the gain on val fades.",
            ROUNDS,
            min=1,
        ),
    ] = None
    relabels: Annotated[
        int | None,
        Option("How many times the pool is labelled for each student: by its teacher, then by itself.", ROUNDS, min=1),
    ] = None
    student: Annotated[
        str | Sequence[str] | None,
        Option(
            "A network to distil into, which is then the result. Repeat it for each round. Default: as the teacher.",
            ROUNDS,
        ),
    ] = ()
    warm: Annotated[
        bool | None,
        Option(
            "Whether a student continues from its teacher's weights. Default: if that was trained from scratch.",
            ROUNDS,
            flags=("--warm/--fresh",),
        ),
    ] = None
    control: Annotated[
        bool,
        Option("Also train on the labels alone. Without this control, a gain may be due to longer training.", ROUNDS),
    ] = True
    paper: Annotated[
        bool, Option("The paper's recipe: 3 fresh students, each on one balanced manifest of conf > 0.3.", ROUNDS)
    ] = False
    two_stage: Annotated[
        bool, Option("Train each student on pseudo-labels alone, then fine-tune it on the labelled images.", ROUNDS)
    ] = False
    finetune_size: Annotated[
        int | None,
        Option("End with a short fine-tune at this image size, with the early layers frozen.", ROUNDS, min=8, max=4096),
    ] = None
    where: Annotated[str | None, Option("A predicate for every manifest, as for `query`.", RULES, metavar="SQL")] = None
    balance: Annotated[
        int | Literal["auto", "none"] | None, Option("As for `query`. Default: auto.", RULES, min=1, max=MAX_SAMPLES)
    ] = None
    align: Annotated[Prior | Literal["none"] | None, Option("As for `query`. Default: auto.", RULES)] = None
    in_domain: Annotated[
        bool | None,
        Option(
            "Leave out out-of-distribution images, if there are many. Default: if there are labelled images.",
            RULES,
            flags=("--in-domain/--any-domain",),
        ),
    ] = None
    ratio: Annotated[
        float | Sequence[float] | None,
        Option(
            "Pseudo-labelled images for each labelled one in a batch. Repeat it for each round.",
            PSEUDO_LABELS,
            min=0.001,
            max=1_000_000,
        ),
    ] = ()
    keep_crops: KeepCrops = False

    def check(self) -> None:
        require(not (self.minutes and self.steps), "Give a budget in --minutes or in --steps, not both.")
        require(
            not (self.teacher and (self.model or self.init or self.frozen or self.classes is not None)),
            "--model, --init, --frozen and --classes are for a new teacher: leave out --teacher.",
        )
        require(
            not ((self.frozen or self.classes is not None) and (self.init or self.frozen is False)),
            "A teacher from --frozen or --classes is a head on frozen features: leave out --init and --no-frozen.",
        )
        require(not (self.warm and self.student), "A --student of its own architecture can't be --warm.")
        for flag, count in (("--student", len(as_tuple(self.student))), ("--ratio", len(as_tuple(self.ratio)))):
            require(count <= (self.rounds or count), f"{flag} is given {count} times, for fewer rounds.")
        self.check_balance(self.balance or (1 if self.paper else None))


@dataclass(frozen=True)
class ConfigOptions(Options):
    """Print the TOML file that repeats a model or a run, for `train --config` or `run --config`."""

    examples = ("nslabels config teacher-1 > teacher.toml", "nslabels config --run 2 > run.toml")

    model: Annotated[str | None, Option("A stored model. Default: the store's default model.")] = None
    _: KW_ONLY
    run: Annotated[int | None, Option("A run's number, instead of a model.", min=1)] = None

    def check(self) -> None:
        require(self.model is None or self.run is None, "Name a model or a --run, not both.")


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    """Run the whole loop on digits that ship with nslabels, offline, and leave a store to explore."""

    examples = ("nslabels demo --store demo.db",)

    seed: Annotated[int, Option("Picks the 30 labelled digits, and seeds the training.", min=0)] = 0
    device: Device = None


def to_toml(values: Mapping[str, object]) -> str:
    """Return options as the text of a config file. JSON writes them as TOML does, but for the character DEL."""
    text = "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items())
    return text.replace("\x7f", "\\u007f")


def _read_config(path: Path, options: type[Options]) -> dict[str, object]:
    require(path.is_file(), f"There is no config file {path}.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise NslabelsError(f"{path} is not TOML in UTF-8: {first_line(error)}.") from None
    names = [each.name for each in declarations(options) if each.name not in ("config", "progress")]
    for key in values:
        close = difflib.get_close_matches(key, names, 1)
        hint = f"Did you mean {close[0]}?" if close else "The keys are the options' Python names, with no [sections]."
        require(key in names, f"{path} has the key {key}, which is not an option of this command. {hint}")
    return values
