"""Each command's result in words: what it wrote, and what to run next."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from nslabels.cli.formats import print_json, print_table
from nslabels.errors import listing

if TYPE_CHECKING:
    from nslabels.exchange.correcting import Corrected
    from nslabels.exchange.exporting import Exported
    from nslabels.exchange.importing import Imported
    from nslabels.overview import Status
    from nslabels.selection.querying import Selection
    from nslabels.sources.adding import Added
    from nslabels.sources.retiring import Retired
    from nslabels.trainer.digits import Demo
    from nslabels.trainer.training import Trained
    from nslabels.vision.evaluation import Comparison, Evaluation
    from nslabels.vision.inference import Inferred

Commands = list[list[str]]
_MOST_CLASSES = 30
_QUERY = ["query", "conf > 0.3", "--balance", "auto"]


def show(command: str, result: Any, *, as_json: bool, store: str | None) -> None:
    if as_json:
        print_json(result)
        return
    following = _RENDERERS[command](result)
    lines = [_typed(["nslabels", *words, *(["--store", store] if store else [])]) for words in following]
    if lines:
        print(f"Next: {lines[0]}" if len(lines) == 1 else "\n  ".join(["Next:", *lines]))


def _typed(words: list[str]) -> str:
    plain = [not set(word) & set('"$`\\!') for word in words]
    return " ".join(f'"{w}"' if safe and " " in w else shlex.quote(w) for w, safe in zip(words, plain, strict=True))


def _near(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative


def _add(result: Added) -> Commands:
    parts = [f"Added {result.added:,} images to {_near(result.store)} as {result.split}."]
    if result.held_out:
        parts.append(f"Held {result.held_out:,} out as val.")
    if result.known:
        parts.append(f"{result.known:,} were known already.")
    if result.failed:
        parts.append(f"{result.failed:,} failed.")
    if result.ignored:
        kinds = listing(f"{count:,} {kind}" for kind, count in result.ignored.items())
        parts.append(f"Ignored {sum(result.ignored.values()):,} other files: {kinds}.")
    print(" ".join(parts))
    return [["sql", "FROM failures"]] * bool(result.failed) + [["status"]]


def _train(result: Trained) -> Commands:
    lessons = f"{result.labeled:,} labelled" + (
        f" and {result.pseudo_labeled:,} pseudo-labelled" if result.teacher else ""
    )
    print(
        f"Saved {result.name} in {_near(result.path)}: {result.architecture}, trained on {lessons} images in "
        f"{result.seconds:,.0f} s ({result.waited / result.seconds:.0%} of it waiting for data)."
    )
    if result.val_accuracy is None:
        print("It was not checked: the store has no val images of its classes.")
        return [["infer"]]
    print(f"Accuracy on val: {result.val_accuracy:.1%}")
    return [["eval", result.teacher, result.name], ["infer"]] if result.teacher else [["infer"]]


def _infer(result: Inferred) -> Commands:
    if result.added:
        _add(result.added)
    print(
        f"Wrote iteration {result.iteration}: {result.images:,} images labelled by {result.teacher}, top "
        f"{result.top_k} classes each ({(result.images - result.resumed) / result.seconds:,.0f} images/s on "
        f"{result.device} in {result.precision})."
    )
    return [_QUERY]


def _import(result: Imported) -> Commands:
    added = f" {result.added:,} of them are new to the pool." if result.added else ""
    print(
        f"Wrote iteration {result.iteration}: {result.images:,} images labelled by {result.teacher}, "
        f"over {result.classes:,} classes.{added}"
    )
    return [_QUERY]


def _export(result: Exported) -> Commands:
    print(f"Wrote {result.rows:,} rows to {_near(result.path)}.")
    return []


def _correct(result: Corrected) -> Commands:
    print(
        f"Recorded {result.labeled:,} labels and {result.rejected:,} rejections, and took back {result.withdrawn:,} "
        f"earlier corrections. {result.unchanged:,} rows changed nothing."
    )
    return [["sql", "FROM corrections"], _QUERY]


def _retire(result: Retired) -> Commands:
    print(f"{'Would retire' if result.dry_run else 'Retired'} {result.retired:,} pool images.")
    return [] if result.dry_run else [_QUERY]


def _query(result: Selection) -> Commands:
    classes = result.classes
    if len(classes) > _MOST_CLASSES:
        classes = classes.sort_by([("candidates", "descending")])
    print_table(classes, most=_MOST_CLASSES)
    print(
        f"{result.candidates:,} of {result.pool:,} pool images in iteration {result.iteration} are candidates. "
        f"Left out beforehand: {result.leaks:,} copies of labelled, val or test images, "
        f"and {result.copies:,} copies within the pool."
    )
    size = f"{result.images:,} images, {result.samples:,} samples with repeats"
    if result.path is None:
        print(f"Dry run, so nothing was written. The manifest would have {size}.")
        return []
    print(f"Wrote manifest {result.manifest} to {_near(result.path)}: {size}.")
    return [["train", _near(result.path)]]


def _points(comparison: Comparison) -> str:
    low, high = (100 * end for end in comparison.interval)
    return (
        f"{comparison.model} against {comparison.baseline}: {100 * comparison.difference:+.1f} points "
        f"(95% interval {low:+.1f} to {high:+.1f}; fixed {comparison.fixed:,}, broke {comparison.broke:,}): "
        f"{comparison.verdict}."
    )


def _eval(result: Evaluation) -> Commands:
    first = result.models[0].classes
    if len(first) <= _MOST_CLASSES and all(score.classes["label"] == first["label"] for score in result.models):
        recalls = [score.classes["recall"] for score in result.models]
        names = [f"recall of {score.name}" for score in result.models]
        print_table(pa.table([first["label"], first["n"], *recalls], names=["label", "n", *names]))
    for score in result.models:
        low, high = score.interval
        print(
            f"{score.name}: {score.accuracy:.1%} on {result.images:,} {result.split} images "
            f"(95% interval {low:.1%} to {high:.1%})"
        )
    for comparison in result.comparisons:
        print(_points(comparison))
    return [["status"]]


def _status(result: Status) -> Commands:
    print(f"Store {_near(result.store)} (format {result.format}), {len(result.classes):,} classes")
    print("Images: " + ", ".join(f"{count:,} {split}" for split, count in result.images.items()))
    print(
        f"Kept out of training: {result.leaks:,} leaks, {result.copies:,} copies, {result.rejected:,} rejected, "
        f"{result.retired:,} retired. Failures: {result.failures:,}"
    )
    for title, table, columns in (
        ("Iterations", result.iterations, "iteration teacher images complete precision"),
        ("Manifests", result.manifests, "manifest iteration predicate balance images samples"),
        ("Models", result.models, "name architecture init manifest teacher val_accuracy"),
    ):
        if len(table):
            print(f"\n{title}" + (f" (the last {_MOST_CLASSES})" if len(table) > _MOST_CLASSES else ""))
            print_table(table.select(columns.split()).slice(max(0, len(table) - _MOST_CLASSES)))
    print()
    return [_next_step(result)]


def _next_step(result: Status) -> list[str]:
    labelled = [row for row in result.iterations.to_pylist() if row["complete"]]
    selections = result.manifests.to_pylist()
    if not result.promoted and not labelled:
        if result.images["labeled"]:
            return ["train"]
        return ["add", "FOLDER", "--as", "labeled"]
    if not result.images["unlabeled"]:
        return ["add", "FOLDER"]
    if result.promoted and result.promoted not in [row["teacher"] for row in labelled]:
        return ["infer"]
    if not selections or selections[-1]["iteration"] != labelled[-1]["iteration"]:
        return _QUERY
    return ["train", _near(os.path.join(result.store, f"{selections[-1]['table_name']}.lance"))]


def _demo(result: Demo) -> Commands:
    images, (first, last) = result.images, result.iterations
    print(f"Accuracy on {images['test']:,} test digits, after {result.seconds:.0f} s:")
    print(f"  teacher ({result.teacher}, {images['labeled']} labels): {result.teacher_accuracy:.1%}")
    print(
        f"  student ({result.student}, the same and {images['unlabeled']:,} unlabelled): {result.student_accuracy:.1%}"
    )
    print(_points(result.comparison))
    print(f"Every label of every round is in {_near(result.store)}.")
    return [
        ["status"],
        [
            "sql",
            f"SELECT label_a, label_b, count(*) AS n FROM drift({first}, {last}) WHERE flipped "
            "GROUP BY ALL ORDER BY n DESC LIMIT 5",
        ],
        [
            "sql",
            "SELECT iteration, avg((label = true_label)::INT) AS accuracy FROM labels GROUP BY ALL ORDER BY 1",
        ],
        ["query", "conf > 0.9 AND label = prev_label", "--dry-run"],
    ]


_RENDERERS: dict[str, Callable[[Any], Commands]] = {
    "add": _add,
    "correct": _correct,
    "demo": _demo,
    "eval": _eval,
    "export": _export,
    "import_": _import,
    "infer": _infer,
    "query": _query,
    "retire": _retire,
    "status": _status,
    "train": _train,
}
