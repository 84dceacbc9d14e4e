"""Trained models, their scores and verdicts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nslabels.cli.output import Commands, short_path
from nslabels.cli.render.evaluation import print_scores

if TYPE_CHECKING:
    from nslabels.inspection.config import Config
    from nslabels.trainer.demo import Demo
    from nslabels.trainer.run import Outcome
    from nslabels.trainer.train import Trained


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


def run(result: Outcome) -> Commands:
    where = f", in {short_path(result.path)}" if result.path else ""
    print(
        f"Run {result.run} wrote {len(result.iterations):,} iterations in {result.seconds['total']:,.0f} s. "
        f"It ends with {result.best}{where}."
    )
    _verdict(result)
    following = [["report"], ["drift"]]
    if result.verdict in ("not proven", "not checked") and result.split != "test":
        check = ["eval", result.control or result.teacher, result.student, "--split", "test"]
        following += [["add", "TEST", "--as", "test"], check]
    return following


def train(result: Trained) -> Commands:
    lessons = f"{result.labeled:,} labelled" + (
        f" and {result.pseudo_labeled:,} pseudo-labelled" if result.teacher else ""
    )
    print(
        f"Saved {result.name} in {short_path(result.path)}: {result.architecture}, trained on {lessons} images in "
        f"{result.seconds:,.0f} s ({result.waited / max(result.seconds, 1e-9):.0%} of it waiting for data)."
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
    rivals = "its teacher and the control" if result.control else "its teacher"
    caveat = "" if result.control else " With no control, longer training may account for a gain."
    ahead = {pair.baseline: -pair.difference for pair in result.comparisons if pair.verdict == "worse"}
    winner = max(ahead, key=ahead.__getitem__, default="")
    width = max((pair.difference - pair.interval[0] for pair in result.comparisons), default=0)
    meaning = {
        "better": f"{result.student} beats {rivals}.{caveat}",
        "worse": f"{result.student} is beaten by {' and '.join(ahead)}. Use {winner} instead.",
        "not proven": f"These images do not show that {result.student} beats {rivals}. "
        f"With {result.images:,} of them, a gain under about {100 * width:.1f} points can't show.",
        "not checked": "The store has no val or test images, so nothing was checked.",
    }
    print(f"Verdict: {result.verdict}. {meaning[result.verdict]}")


def config(result: Config) -> Commands:
    print(result.toml, end="")
    return []
