"""`report`: one HTML file that shows what the student was taught, and what came of it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from nslabels.inspection import charts, drift, gallery, report_data, robustness
from nslabels.inspection.gallery import make_tiles
from nslabels.inspection.status import status
from nslabels.notebook import framed
from nslabels.options.inspection import ReportOptions, StatusOptions
from nslabels.progress import Reporter
from nslabels.relations import catalog
from nslabels.relations.views import Views
from nslabels.stats import calibration_error
from nslabels.store import Store, failures, manifests
from nslabels.store.connection import Relation, connect
from nslabels.store.images import Images
from nslabels.store.records import Iteration, Manifest

_MAX_FAILURES = 200


@dataclass(frozen=True, kw_only=True)
class Report:
    path: str | None
    iteration: int
    verdict: report_data.Verdict | None
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return framed(self.html)


def report(options: ReportOptions) -> Report:
    """Make a page that needs no network: the verdict, charts, a gallery for each class, failures and lineage."""
    opened, destination = Store.open(options.store), gallery.check_destination(options.out, (".html",))
    newest, images = opened.iteration(), Images(opened)
    manifest = next(reversed(opened.kept_manifests()), None)
    with connect() as db:
        views = Views(db, images)
        truth = drift.define_truth(views)
        db.register("_unselectable", images.unselectable.select(["id"]))
        if manifest:
            db.register("_chosen", manifests.open_manifest(opened, manifest))
        drawn = _charts(views, truth, newest, manifest)
        groups, without_gallery = report_data.galleries(views, newest, manifest.number if manifest else None)

    ids = np.unique(np.array([image for group in groups for strip in group.strips for image in strip.ids], np.int64))
    tiles = make_tiles(images, ids, newest, 224 if len(ids) <= 1000 else 128, Reporter(options.progress))
    verdict = report_data.verdict(images)
    html = gallery.render(
        "report.html",
        opened,
        tiles,
        groups,
        title="Label report",
        made=datetime.now(UTC),
        status=status(StatusOptions(store=options.store)),
        newest=newest,
        verdict=verdict,
        robustness=robustness.grids(catalog.robustness(opened)),
        without_gallery=without_gallery,
        failures=failures.read(opened).slice(0, _MAX_FAILURES).to_pylist(),
        **drawn,
    )
    if destination:
        destination.write_text(html, encoding="utf-8")
    return Report(path=str(destination) if destination else None, iteration=newest.number, verdict=verdict, html=html)


def _charts(views: Views, truth: Relation, newest: Iteration, manifest: Manifest | None) -> dict[str, Any]:
    """Each chart, or None where the store has nothing to draw, and the figures in their captions."""
    store = views.store
    first = store.complete_iterations()[0]
    selected_from = store.iteration(manifest.iteration) if manifest else newest
    rounds, bins = report_data.rounds(views.images), report_data.reliability(views, newest)
    change = drift.between(views, truth, first, newest) if first != newest else None
    shares = {iteration.number: report_data.confidences(views, iteration) for iteration in (first, newest)}
    return {
        "accuracy_chart": charts.accuracy(rounds) if len(rounds) else None,
        "trend_chart": charts.trend(drift.trend(views, truth).iterations) if first != newest else None,
        "confidence_chart": charts.confidences(shares),
        "reliability_chart": charts.reliability(bins) if len(bins) else None,
        "calibration_error": calibration_error(
            *(column.to_numpy() for column in bins.select(["conf", "hits", "n"]).columns)
        )
        if len(bins)
        else None,
        "balance_chart": charts.balance(report_data.balance(views, selected_from, bool(manifest))),
        "manifest": manifest,
        "flows_chart": charts.flows(change.flows) if change and change.flipped else None,
        "change": change,
    }
