"""Trained models, their scores and verdicts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import Commands, short_path
from nslabels.cli.render.evaluation import print_scores

if TYPE_CHECKING:
    from nslabels.inspection.config import Config
    from nslabels.trainer.demo import Demo
    from nslabels.trainer.plan import Plan
    from nslabels.trainer.run import Outcome
    from nslabels.trainer.train import Trained
    from nslabels.trainer.verdict import Size


def demo(result: Demo) -> Commands:
    images, (first, last) = result.images, result.iterations
    print(
        f"{result.teacher} learnt from {images['labeled']} labelled digits, and {result.student} from those and "
        f"{images['unlabeled']:,} unlabelled ones. That took {result.seconds:.0f} s, and every label of every "
        f"iteration is in {short_path(result.store)}."
    )
    _verdict(result.outcome)
    return [
        ["report"],
        ["drift"],
        [
            "sql",
            f"SELECT label_a, label_b, count(*) AS n FROM drift({first}, {last}) WHERE flipped "
            "GROUP BY ALL ORDER BY n DESC LIMIT 5",
        ],
        ["sql", "SELECT iteration, avg((label = true_label)::INT) AS accuracy FROM labels GROUP BY ALL ORDER BY 1"],
        ["query", "conf > 0.9 AND label = prev_label", "--dry-run"],
    ]


def run(result: Outcome | Plan) -> Commands:
    from nslabels.trainer.plan import Plan

    if isinstance(result, Plan):
        print(result.describe())
        return []
    checked = "" if result.accuracy is None else f", which gets {result.accuracy:.1%} of {result.split} right"
    print(f"Run {result.run} took {result.seconds['total']:,.0f} s and ends with {result.best}{checked}.")
    _verdict(result)
    print("To classify new images, run `nslabels predict FOLDER`.")
    return [["report"], ["export", result.best, f"{result.best}.onnx"]]


def last_line_of_run(result: Outcome | Plan) -> str:
    """Say which model the run ends with, how large it is, and how accurate."""
    from nslabels.trainer.plan import Plan

    if isinstance(result, Plan):
        return "That was a dry run, so nothing was written."
    accuracy = "its accuracy was not checked" if result.accuracy is None else f"{result.accuracy:.1%} on {result.split}"
    role = "" if result.best.startswith(result.best_is) else f" (the {result.best_is})"
    size = _size(result.sizes[result.best])
    return f"The model is {result.best}{role}, in {short_path(result.path)}: {size}; {accuracy}."


def train(result: Trained) -> Commands:
    images = f"{result.labeled:,} labelled"
    if result.pseudo_labeled:
        images += f" and {result.pseudo_labeled:,} pseudo-labelled"
    waiting = f" ({result.waited / result.seconds:.0%} of it waiting for data)" if result.waited else ""
    print(
        f"Saved {result.name} in {short_path(result.path)}: {result.architecture}, trained on {images} images in "
        f"{result.seconds:,.0f} s{waiting}."
    )
    if result.val_accuracy is None:
        print("It was not checked: the store has no val images of its classes.")
        return [["infer"]]
    print(f"Accuracy on val: {result.val_accuracy:.1%}")
    if not result.promoted:
        print("That is worse than its teacher, so it does not become the default model.")
        return [["report"]]
    return [["eval", result.teacher, result.name], ["infer"]] if result.teacher else [["infer"]]


def _verdict(result: Outcome) -> None:
    if result.models:
        print_scores(result)
    # A named student is judged against its control alone, and is shown beside its teacher's size.
    distilled = len(result.sizes) > 1
    if distilled:
        print(f"Its teacher, {result.teacher}, has {_size(result.sizes[result.teacher])}.")
    pairs = [pair for pair in result.comparisons if not distilled or pair.baseline != result.teacher]
    rivals = " and ".join("the control" if pair.baseline == result.control else "its teacher" for pair in pairs)
    if result.verdict == "not checked":
        meaning = "To measure it, add labelled images with `nslabels add FOLDER --as test`, and run `nslabels eval`."
    elif not pairs:
        meaning = f"There is no control to compare {result.student} with."
    elif result.verdict == "better":
        caveat = "" if result.control else " With no control, longer training may account for a gain."
        meaning = f"{result.student} beats {rivals}.{caveat}"
    elif result.verdict == "worse":
        meaning = (
            f"{result.student} is beaten by {' and '.join(pair.baseline for pair in pairs if pair.verdict == 'worse')}."
        )
    else:
        width = max(pair.difference - pair.interval[0] for pair in pairs)
        meaning = (
            f"These images do not show that {result.student} beats {rivals}. "
            f"With {result.images:,} of them, a gain under about {100 * width:.1f} points can't show."
        )
    print(f"Verdict: {result.verdict}. {meaning}")


def _size(size: Size) -> str:
    speed = f"{size.milliseconds:,.0f} ms an image on this CPU"
    return f"{size.parameters / 1e6:.1f}M parameters, {size.megabytes:,.0f} MB, {speed}"


def config(result: Config) -> Commands:
    print(result.toml, end="")
    return []
