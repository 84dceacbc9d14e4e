"""`report`: one HTML file that says whether the pool helped, which classes are worst, and what was taught."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

import pyarrow as pa
from markupsafe import Markup

from nslabels import fs
from nslabels.inspection import charts, drift, gallery, report_classes, report_data, robustness
from nslabels.inspection.report_verdict import StoredPredictions, find_verdict, in_words
from nslabels.inspection.status import status
from nslabels.inspection.tiles import make_tiles
from nslabels.notebook import framed
from nslabels.options.inspection import ReportOptions, StatusOptions
from nslabels.progress import Reporter
from nslabels.relations import catalog
from nslabels.relations.definitions import define_manifest
from nslabels.relations.views import Views
from nslabels.stats import Verdict, calibration_error
from nslabels.store import Store, failures
from nslabels.store.connection import Relation, connect, register
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Manifest

_MAX_FAILURES = 200


@dataclass(frozen=True, kw_only=True)
class Report:
    """The report. In a notebook it displays itself."""

    path: str | None
    iteration: int
    verdict: Verdict | None  # on the student; after a run, that run's
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return framed(self.html)


@dataclass(frozen=True)
class _Chart:
    heading: str
    caption: str  # or, with no `svg`, why there is nothing to draw
    svg: Markup | None = None


def report(options: ReportOptions) -> Report:
    """Make a page that needs no network: the answer, the classes, galleries, charts, failures and lineage."""
    store = Store.open(options.store)
    destination = gallery.check_destination(options.out, (".html",))
    reporter = Reporter(options.progress)
    newest = store.iteration()
    images = Images(store)
    manifest = next(reversed(store.kept_manifests()), None)
    stored = StoredPredictions(images, reporter)
    scored = report_classes.best_scored(stored, newest)
    corrections = gallery.read_corrections(images)
    accuracies = {"val": report_data.accuracies(stored, "val"), "test": report_data.accuracies(stored, "test")}

    with connect() as db:
        views = Views(db, images)
        unselectable = register(db, "_unselectable", images.unselectable.select(["id"]))
        corrected = register(db, "_corrected", corrections.select(["id"]))
        selected = define_manifest(views, manifest) if manifest else None
        first = store.complete_iterations()[0]
        selected_from = store.iteration(manifest.iteration) if manifest else newest
        needed = {iteration.number: iteration for iteration in (first, selected_from, newest)}
        pools = {number: report_data.define_pool_labels(views, each, unselectable) for number, each in needed.items()}
        counts = {
            number: report_data.by_class(db, pools[number], store.classes(needed[number].classes), selected)
            for number in {selected_from.number, newest.number}
        }
        classes = report_classes.class_rows(counts[newest.number], images.class_counts(), scored)
        galleries = report_data.class_galleries(db, pools[newest.number], corrected, selected, classes, corrections)
        drawn = [
            _accuracy_chart(accuracies),
            _reliability_chart(stored, newest),
            _confidence_chart(views, {each.number: pools[each.number] for each in (first, newest)}),
            _balance_chart(counts[selected_from.number], selected_from, manifest),
            *_drift_charts(views, first, newest),
        ]

    confusion = report_classes.confusion(scored, classes) if scored else None
    groups = [*galleries.values(), *gallery.corrections_group(corrections), *(confusion.groups if confusion else [])]
    finding = find_verdict(stored)
    verdict = finding.verdict if finding else None
    html = gallery.render(
        "report.html",
        images,
        make_tiles(images, gallery.ids_in(groups), newest, reporter),
        groups,
        corrections,
        title="Label report",
        made=datetime.now(UTC),
        status=status(StatusOptions(store=options.store)),
        newest=newest,
        verdict=verdict,
        answer=in_words(finding) if finding else None,
        scored=scored,
        classes=classes,
        galleries=galleries,
        confusion=confusion,
        charts=drawn,
        accuracies={split: by_model for split, by_model in accuracies.items() if by_model},
        rules={each.number: report_data.describe_rules(each) for each in store.catalog.all(Manifest)},
        robustness=robustness.grids(catalog.robustness(store)),
        failures=failures.read(store).slice(0, _MAX_FAILURES).to_pylist(),
    )
    if destination:
        fs.write(str(destination), html.encode())
    return Report(path=str(destination) if destination else None, iteration=newest.number, verdict=verdict, html=html)


def _accuracy_chart(accuracies: dict[str, dict[str, tuple[float, float, float]]]) -> _Chart:
    heading = "Accuracy by model"
    split = max(accuracies, key=lambda split: len(accuracies[split]))
    if not accuracies[split]:
        return _Chart(heading, "No stored model has been scored on val or test.")
    return _Chart(heading, f"On {split}, oldest first, with 95% intervals.", charts.accuracy(accuracies[split]))


def _reliability_chart(stored: StoredPredictions, iteration: Iteration) -> _Chart:
    heading = "Reliability"
    scored = report_classes.iteration_on_val(stored, iteration)
    if scored is None:
        return _Chart(heading, "The newest iteration has no val images.")
    confs = scored.rows["conf"].to_numpy()
    correct = scored.rows["correct"].to_numpy()
    caption = (
        f"Iteration {iteration.number} on val: calibration error {calibration_error(confs, correct):.1%}. "
        "Above the line, it is right more often than it says."
    )
    return _Chart(heading, caption, charts.reliability(confs, correct))


def _confidence_chart(views: Views, pools: dict[int, Relation]) -> _Chart:
    shares = {number: report_data.confidence_histogram(views.db, pool) for number, pool in pools.items()}
    return _Chart("Confidence", "The share of the pool at each confidence.", charts.confidences(shares))


def _balance_chart(counts: pa.Table, iteration: Iteration, manifest: Manifest | None) -> _Chart:
    if manifest:
        caption = f"Shares before and after selection: iteration {iteration.number} and manifest {manifest.number}."
    else:
        caption = f"Shares in iteration {iteration.number}. Nothing has been selected yet."
    return _Chart("Class balance", caption, charts.balance(counts))


def _drift_charts(views: Views, first: Iteration, newest: Iteration) -> list[_Chart]:
    if first == newest:
        return [_Chart("Drift", "There is only one iteration so far.")]
    truth = drift.define_truth(views)
    iterations = drift.trend(views, truth).iterations
    trend = _Chart("Labels by iteration", "Flips are against the iteration before.", charts.trend(iterations))
    change = drift.between(views, truth, first, newest)
    if change is None:
        return [trend, _Chart("Drift", "It needs two iterations of the same images.")]
    if not change.flipped:
        return [trend, _Chart("Drift", "No label has changed.")]
    caption = f"The largest flows from iteration {change.a} to {change.b}: {change.flip_rate:.1%} of labels flipped."
    return [trend, _Chart("Drift", caption, charts.flows(change.flows))]
