"""Each command's result in words: what it wrote, and what to run next."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import nslabels
from nslabels.cli.formats import print_json, print_table
from nslabels.errors import listing

if TYPE_CHECKING:
    from nslabels.comparison import Comparison
    from nslabels.exchange.correcting import Corrected
    from nslabels.exchange.exporting import Exported
    from nslabels.exchange.importing import Imported
    from nslabels.inspection.contact import Sheet
    from nslabels.inspection.drifting import Drift, Trend
    from nslabels.inspection.reporting import Report
    from nslabels.overview import Status
    from nslabels.selection.querying import Selection
    from nslabels.sources.adding import Added
    from nslabels.sources.retiring import Retired
    from nslabels.trainer.digits import Demo
    from nslabels.trainer.training import Trained
    from nslabels.vision.evaluation import Evaluation
    from nslabels.vision.inference import Inferred

Commands = list[list[str]]
_MOST_CLASSES = 30
_QUERY = ["query", "conf > 0.3", "--balance", "auto"]


def show(command: str, result: Any, *, as_json: bool, store: str | None) -> None:
    if as_json:
        print_json({name: value for name, value in vars(result).items() if name != "html"})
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
    return [["sql", "FROM failures"]] * bool(result.failed) + [_next_step(nslabels.status(store=result.store))]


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


def _percentages(table: pa.Table, *names: str) -> pa.Table:
    for name in names:
        texts = [None if value is None else f"{value:6.1%}" for value in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, pa.array(texts, pa.string()))
    return table


def _with_interval(table: pa.Table) -> pa.Table:
    if "precision" not in table.column_names:
        return table
    rows = table.select(["low", "high"]).to_pylist()
    intervals = [None if row["low"] is None else f"{row['low']:.0%} to {row['high']:.0%}" for row in rows]
    table = _percentages(table, "precision").drop_columns(["low", "high"])
    return table.append_column("95% interval", pa.array(intervals, pa.string()))


def _drift(result: Drift | Trend) -> Commands:
    from nslabels.inspection.drifting import Drift

    following: Commands = []
    if isinstance(result, Drift):
        following = _between(result)
    else:
        print_table(_percentages(result.iterations, "flip_rate", "accuracy"))
    if len(result.restless):
        print("\nImages that keep flipping")
        print_table(result.restless, most=10)
        following.append(["show", "flips > 1", "--order", "flips"])
    print()
    return [*following, ["report"]]


def _between(result: Drift) -> Commands:
    print(
        f"From iteration {result.a} to {result.b}, {result.flipped:,} of {result.images:,} labels flipped "
        f"({result.flip_rate:.1%}). Mean confidence went from {result.conf_a:.3f} to {result.conf_b:.3f}, and the mean "
        f"total variation is {result.tv:.3f}."
    )
    if result.only_in_a or result.only_in_b:
        print(f"Not compared: {result.only_in_a:,} images only in the first, {result.only_in_b:,} only in the second.")
    if result.known:
        print(f"Of {result.known:,} images with a true label, flips fixed {result.fixed:,} and broke {result.broke:,}.")
    for title, table in (("Flows", result.flows), ("Classes", result.classes)):
        if len(table):
            print(f"\n{title}")
            print_table(table, most=15)
    return [["show", "label <> prev_label", "--iteration", str(result.b)]] if result.flipped else []


def _sheet(result: Sheet) -> Commands:
    if result.path:
        print(f"Wrote {len(result.images):,} of {result.matches:,} images to {_near(result.path)}.")
    return [["correct", "corrections.csv"]] if result.path and result.path.endswith(".html") else []


def _similar(result: Sheet) -> Commands:
    print_table(result.images)
    return _sheet(result)


def _report(result: Report) -> Commands:
    if result.verdict:
        print(_points(result.verdict.comparison))
    print(f"Wrote {_near(str(result.path))}. Open it in a browser; to correct a label, click its image and then save.")
    return [["correct", "corrections.csv"]]


def _query(result: Selection) -> Commands:
    classes = result.classes
    if len(classes) > _MOST_CLASSES:
        classes = classes.sort_by([("candidates", "descending")])
    print_table(_with_interval(classes), most=_MOST_CLASSES)
    if result.thresholds is not None:
        print("\nWith `conf > threshold` alone:")
        print_table(_with_interval(_percentages(result.thresholds, "coverage")))
        print()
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
        f"Kept out of training: {result.leaks:,} leaks, {result.near_copies:,} near-copies, "
        f"{result.copies:,} copies, {result.rejected:,} rejected, "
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


_RENDERERS: dict[str, Callable[[Any], Commands]] = {
    "add": _add,
    "correct": _correct,
    "demo": _demo,
    "drift": _drift,
    "eval": _eval,
    "export": _export,
    "import_": _import,
    "infer": _infer,
    "query": _query,
    "report": _report,
    "retire": _retire,
    "show": _sheet,
    "similar": _similar,
    "status": _status,
    "train": _train,
}
