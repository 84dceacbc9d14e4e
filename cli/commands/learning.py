"""Commands for training and evaluating."""

from typing import Annotated, Any, Literal

import typer

from nslabels.cli.calling import call
from nslabels.cli.options import (
    Adaptive,
    BatchSize,
    Compile,
    Device,
    Devices,
    Json,
    KeepCrops,
    Precision,
    Seed,
    Store,
    TopShare,
    Weight,
    number_or_word,
    option,
    rule,
)

app = typer.Typer()


def _learning(*names: str, help: str) -> Any:
    return option(*names, help=help, panel="Learning")


def _noise(*names: str, help: str) -> Any:
    return option(*names, help=help, panel="Noise")


def _rounds(*names: str, help: str, metavar: str | None = None) -> Any:
    return option(*names, help=help, panel="Teachers and students", metavar=metavar)


def _stress(*names: str, help: str) -> Any:
    return option(*names, help=help, panel="Robustness")


ImgSize = Annotated[int | None, _learning(help="The input's side in pixels.")]
Lr = Annotated[float | None, _learning(help="AdamW's peak learning rate.")]
Hard = Annotated[bool, _learning("--hard", help="Learn the teacher's top class, not its probabilities.")]
Aug = Annotated[bool, _noise("--aug/--no-aug", help="--no-aug turns off all input noise not named.")]
Magnitude = Annotated[float | None, _noise(help="An op's greatest strength, 0 to 10.")]
Color = Annotated[bool | None, _noise("--color/--no-color", help="Turn off if colour tells classes apart.")]
Hflip = Annotated[float | None, _noise(help="Probability; 0 if mirroring changes a class. Default: 0.5.")]
Vflip = Annotated[float | None, _noise(help="Probability of an upside-down flip. Default: 0.")]
Restart = Annotated[bool, option("--restart", help="Start afresh, though the same command was stopped midway.")]
TensorBoard = Annotated[str | None, option(help="Also write the metrics here, for TensorBoard.", metavar="DIR")]


@app.command(epilog="Example: nslabels demo --store demo.db")
def demo(
    seed: Annotated[int, option(help="Picks the labelled digits and seeds the training.")] = 0,
    device: Device = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Run the whole loop on digits that ship with nslabels, offline, and leave a store to explore."""
    call("demo", locals())


@app.command(epilog="Examples:\n\nnslabels run --minutes 10 --name best\n\nnslabels run --paper --rounds 2")
def run(
    rounds: Annotated[int | None, option(help="The most students. They stop when the gain on val fades.")] = None,
    relabels: Annotated[int | None, option(help="How many times the pool is labelled for each student.")] = None,
    minutes: Annotated[float | None, option(help="About how long the whole run may take.")] = None,
    steps: Annotated[int | None, option(help="Or else the length of each student's training.")] = None,
    name: Annotated[str | None, option(help="What to call the best model that it ends with.")] = None,
    teacher: Annotated[str | None, _rounds(help="Default: the newest promoted model, or else a new one.")] = None,
    model: Annotated[str | None, _rounds(help="Train a new first teacher from this, as for `train`.")] = None,
    init: Annotated[str | None, _rounds(help="That teacher's starting weights: scratch or pretrained.")] = None,
    student: Annotated[list[str] | None, _rounds(help="A student's architecture; repeat for each round.")] = None,
    warm: Annotated[
        bool | None, _rounds("--warm/--fresh", help="Continue from the teacher's weights. Default: if from scratch.")
    ] = None,
    control: Annotated[bool, _rounds("--control/--no-control", help="Also train on the labels alone.")] = True,
    paper: Annotated[bool, _rounds("--paper", help="The paper's recipe: fresh students, one manifest each.")] = False,
    where: Annotated[str | None, rule(help="A predicate for every manifest, as for `query`.", metavar="SQL")] = None,
    balance: Annotated[str | None, rule(help="As for `query`. Default: auto.", metavar="N|auto|none")] = None,
    align: Annotated[
        Literal["auto", "labeled", "equal", "none"] | None, rule(help="As for `query`. Default: auto.")
    ] = None,
    in_domain: Annotated[
        bool | None, rule("--in-domain/--any-domain", help="Leave out foreign images, if there are many. Default: yes.")
    ] = None,
    top_share: TopShare = None,
    adaptive: Adaptive = False,
    weight: Weight = None,
    ratio: Annotated[
        list[float] | None, _learning(help="Pseudo-labelled images for each labelled one; repeat for each round.")
    ] = None,
    hard: Hard = False,
    temperature: Annotated[float | None, _learning(help="Below 1 sharpens the labels. Default: 0.5.")] = None,
    two_stage: Annotated[bool, _learning("--two-stage", help="Pseudo-labels alone, then fine-tuning.")] = False,
    finetune_size: Annotated[int | None, _learning(help="End with a short fine-tune at this image size.")] = None,
    img_size: ImgSize = None,
    batch_size: BatchSize = None,
    lr: Lr = None,
    aug: Aug = True,
    magnitude: Magnitude = None,
    color: Color = None,
    hflip: Hflip = None,
    vflip: Vflip = None,
    keep_crops: KeepCrops = False,
    seed: Seed = 0,
    restart: Restart = False,
    tensorboard: TensorBoard = None,
    precision: Precision = "auto",
    device: Device = None,
    devices: Devices = None,
    compile: Compile = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Self-train in one command: a teacher, students that relabel the pool, a control, and a verdict.

    What you leave out is picked from the data and the device. Run it again to carry on after an interruption.
    """
    call("run", locals() | {"balance": number_or_word(balance)})


@app.command(epilog="Examples:\n\nnslabels train --model resnet18.a1_in1k\n\nnslabels train manifest.lance --ratio 7")
def train(
    manifest: Annotated[str | None, typer.Argument(help="What `query` wrote.", show_default=False)] = None,
    model: Annotated[
        str | None,
        option(help="A timm name, stored model, hf-hub:owner/repo or folder. A student's default: as its teacher."),
    ] = None,
    init: Annotated[str | None, option(help="Starting weights: scratch, pretrained, or a model's name.")] = None,
    name: Annotated[str | None, option(help="What to call it. Default: teacher-N or student-N.")] = None,
    steps: Annotated[int | None, _learning(help="Default: by the number of distinct images.")] = None,
    img_size: ImgSize = None,
    batch_size: BatchSize = None,
    lr: Lr = None,
    weight_decay: Annotated[float | None, _learning(help="Default: 0.05.")] = None,
    ema_decay: Annotated[float | None, _learning(help="Of the saved moving average; 0 saves the last weights.")] = None,
    ratio: Annotated[float | None, _learning(help="Pseudo-labelled images for each labelled one in a batch.")] = None,
    hard: Hard = False,
    temperature: Annotated[float, _learning(help="Below 1 sharpens the teacher's probabilities. Default: 1.")] = 1.0,
    smoothing: Annotated[float, _learning(help="For true and hard labels. Default: 0.1.")] = 0.1,
    drop: Annotated[float | None, _noise(help="Dropout. Default: 0.2.")] = None,
    drop_path: Annotated[float | None, _noise(help="Stochastic depth. Default: 0.1.")] = None,
    aug: Aug = True,
    ops: Annotated[int | None, _noise(help="RandAugment ops for each image. Default: 2.")] = None,
    magnitude: Magnitude = None,
    color: Color = None,
    hflip: Hflip = None,
    vflip: Vflip = None,
    min_crop: Annotated[float | None, _noise(help="The least share of the area that a crop keeps.")] = None,
    shift: Annotated[float | None, _noise(help="How far a crop may stray, as a share of the side.")] = None,
    cutout: Annotated[float | None, _noise(help="The greyed square's largest side, as a share.")] = None,
    pseudo_only: Annotated[bool, _learning("--pseudo-only", help="Leave the labelled images out.")] = False,
    freeze: Annotated[float, _learning(help="The share of the layers, from the input on, that stay fixed.")] = 0.0,
    seed: Seed = 0,
    restart: Restart = False,
    tensorboard: TensorBoard = None,
    precision: Precision = "auto",
    device: Device = None,
    devices: Devices = None,
    compile: Compile = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Train a teacher on the labelled images or, given a manifest, a noised student.

    What you leave out is picked from the data and the device. A student takes its teacher's flips and colour setting.
    """
    call("train", locals())


@app.command(
    "eval",
    epilog="Examples:\n\nnslabels eval teacher-1 student-1 --split test\n\nnslabels eval --corruptions --attack",
)
def evaluate(
    models: Annotated[list[str] | None, typer.Argument(help="Default: the newest model.", show_default=False)] = None,
    split: Annotated[Literal["val", "test"], option(help="Default: val.")] = "val",
    data: Annotated[
        str | None,
        option(
            help="Instead, class folders such as ImageNet-A's; or ImageNet-C, CIFAR-10-C or ImageNet-P.", metavar="DIR"
        ),
    ] = None,
    classes: Annotated[str | None, option(help="Names for the numbers in a labels.npy.", metavar="FILE")] = None,
    corruptions: Annotated[bool, _stress("--corruptions", help="15 kinds at 5 severities, and mCE.")] = False,
    perturbations: Annotated[bool, _stress("--perturbations", help="Flips along small changes, and mFR.")] = False,
    attack: Annotated[bool, _stress("--attack", help="Accuracy under FGSM and PGD.")] = False,
    eps: Annotated[
        list[float] | None, _stress(help="An attack's strength, 0 to 255; repeat for more. Default: 2.")
    ] = None,
    pgd_steps: Annotated[int, _stress(help="Default: 10.")] = 10,
    reference: Annotated[str | None, _stress(help="The model that scores 100. Default: the first teacher.")] = None,
    limit: Annotated[
        int | None, _stress(help="The most images to stress. Default: 1,000, or all of a published set.")
    ] = None,
    seed: Seed = 0,
    precision: Precision = "auto",
    device: Device = None,
    batch_size: BatchSize = None,
    store: Store = None,
    json: Json = False,
) -> None:
    """Measure accuracy and robustness on held-out images. Later models are compared with the first, image by image."""
    options = dict(locals())
    call("eval", options, *options.pop("models") or [])
