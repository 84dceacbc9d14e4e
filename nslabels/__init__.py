"""A pseudo-label store and toolkit for Noisy Student training.

Each command is a function here, with the same name and options. `nslabels.options` declares those. A function checks
them first, and only then imports the code that does the work, so a program that reads the store never waits for torch.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from nslabels.errors import NslabelsError
from nslabels.maintenance.jobs import writes
from nslabels.options.active import AuditOptions, PickOptions
from nslabels.options.base import Location, command, variadic
from nslabels.options.decisions import ClassesOptions, CorrectOptions, ReleaseOptions, RetireOptions, UndoOptions
from nslabels.options.evaluation import EvalOptions, PredictOptions
from nslabels.options.exchange import ExportOptions, ImportOptions
from nslabels.options.hardware import DoctorOptions
from nslabels.options.images import AddOptions
from nslabels.options.inference import EmbedOptions, InferOptions
from nslabels.options.inspection import DriftOptions, ReportOptions, ShowOptions, SimilarOptions, StatusOptions
from nslabels.options.label_page import LabelOptions
from nslabels.options.maintenance import GcOptions, VerifyOptions
from nslabels.options.selection import QueryOptions, SqlOptions
from nslabels.options.shared import DeviceOptions, Precision
from nslabels.options.training import ConfigOptions, DemoOptions, RunOptions, TrainOptions
from nslabels.progress import Notice, Progress

if TYPE_CHECKING:
    import pyarrow as pa

    from nslabels.active.audit import Audited
    from nslabels.active.pick import Picked
    from nslabels.decisions.classes import Classes
    from nslabels.decisions.release import Released
    from nslabels.decisions.undo import Undone
    from nslabels.exchange.correct import Corrected
    from nslabels.exchange.export import Exported, ExportedModel
    from nslabels.exchange.import_ import Imported
    from nslabels.inspection.config import Config
    from nslabels.inspection.contact_sheet import Sheet
    from nslabels.inspection.drift import Drift, Trend
    from nslabels.inspection.report import Report
    from nslabels.inspection.status import Status
    from nslabels.label_page.label import Labelling
    from nslabels.maintenance.gc import Collected
    from nslabels.maintenance.verify import Verified
    from nslabels.selection.query import Selection
    from nslabels.sources.add import Added
    from nslabels.sources.retire import Retired
    from nslabels.trainer.demo import Demo
    from nslabels.trainer.plan import Plan
    from nslabels.trainer.run import Outcome
    from nslabels.trainer.train import Trained
    from nslabels.vision.dataset import ManifestDataset
    from nslabels.vision.doctor import Diagnosis
    from nslabels.vision.embed import Embedded
    from nslabels.vision.eval import Evaluation
    from nslabels.vision.infer import Inferred
    from nslabels.vision.loaded_model import LoadedModel
    from nslabels.vision.predict import Predicted

__version__ = "0.4.0"
__all__ = [
    "ManifestDataset",
    "Notice",
    "NslabelsError",
    "Progress",
    "add",
    "audit",
    "classes",
    "config",
    "correct",
    "demo",
    "doctor",
    "drift",
    "embed",
    "eval",
    "export",
    "gc",
    "import_",
    "infer",
    "label",
    "load_model",
    "pick",
    "predict",
    "query",
    "release",
    "report",
    "retire",
    "run",
    "show",
    "similar",
    "sql",
    "status",
    "train",
    "undo",
    "verify",
]

# Lance otherwise warns on stderr of every table that it creates.
os.environ.setdefault("LANCE_LOG", "error")


@command(AddOptions)
@writes
def add(options: AddOptions) -> Added:
    from nslabels.sources.add import add

    return add(options)


@variadic
@command(RetireOptions)
@writes
def retire(options: RetireOptions) -> Retired:
    from nslabels.sources.retire import retire

    return retire(options)


@variadic
@command(ReleaseOptions)
@writes
def release(options: ReleaseOptions) -> Released:
    from nslabels.decisions.release import release

    return release(options)


@variadic
@command(ClassesOptions)
def classes(options: ClassesOptions) -> Classes:
    from nslabels.decisions.classes import classes

    return classes(options)


@command(PickOptions)
def pick(options: PickOptions) -> Picked:
    from nslabels.active.pick import pick

    return pick(options)


@command(AuditOptions)
def audit(options: AuditOptions) -> Audited:
    from nslabels.active.audit import audit

    return audit(options)


@command(LabelOptions)
def label(options: LabelOptions) -> Labelling:
    from nslabels.label_page.label import label

    return label(options)


@command(DemoOptions)
@writes
def demo(options: DemoOptions) -> Demo:
    from nslabels.trainer.demo import demo

    return demo(options)


@command(RunOptions)
@writes
def run(options: RunOptions) -> Outcome | Plan:
    from nslabels.trainer.run import run

    return run(options)


@command(TrainOptions)
@writes
def train(options: TrainOptions) -> Trained:
    from nslabels.trainer.train import train

    return train(options)


@command(ConfigOptions)
def config(options: ConfigOptions) -> Config:
    from nslabels.inspection.config import config

    return config(options)


@variadic
@command(EvalOptions)
def eval(options: EvalOptions) -> Evaluation:
    from nslabels.vision.eval import eval

    return eval(options)


@variadic
@command(PredictOptions)
def predict(options: PredictOptions) -> Predicted:
    from nslabels.vision.predict import predict

    return predict(options)


def load_model(
    name: Location | None = None,
    *,
    store: Location | None = None,
    device: str | None = None,
    precision: Precision = "fp32",
) -> LoadedModel:
    """Return a model that classifies paths, PIL images or arrays in this process.

    `name` is a stored model, a model's folder (which needs no store) or a pretrained one. By default it is the store's
    newest promoted model.
    """
    options = DeviceOptions(store=store, device=device, precision=precision)
    from nslabels.vision.loaded_model import LoadedModel

    return LoadedModel(None if name is None else os.fspath(name), options)


@command(EmbedOptions)
@writes
def embed(options: EmbedOptions) -> Embedded:
    from nslabels.vision.embed import embed

    return embed(options)


@command(InferOptions)
@writes
def infer(options: InferOptions) -> Inferred:
    from nslabels.vision.infer import infer

    return infer(options)


@command(QueryOptions)
def query(options: QueryOptions) -> Selection:
    from nslabels.selection.query import query

    return query(options)


@command(ImportOptions)
@writes
def import_(options: ImportOptions) -> Imported:
    from nslabels.exchange.import_ import import_

    return import_(options)


@command(CorrectOptions)
@writes
def correct(options: CorrectOptions) -> Corrected:
    from nslabels.exchange.correct import correct

    return correct(options)


@command(UndoOptions)
@writes
def undo(options: UndoOptions) -> Undone:
    from nslabels.decisions.undo import undo

    return undo(options)


@command(ExportOptions)
def export(options: ExportOptions) -> Exported | ExportedModel:
    from nslabels.exchange.export import export

    return export(options)


@command(SqlOptions)
def sql(options: SqlOptions) -> pa.Table:
    from nslabels.relations.sql import sql

    return sql(options)


@command(DriftOptions)
def drift(options: DriftOptions) -> Drift | Trend:
    from nslabels.inspection.drift import drift

    return drift(options)


@command(ShowOptions)
def show(options: ShowOptions) -> Sheet:
    from nslabels.inspection.show import show

    return show(options)


@command(SimilarOptions)
def similar(options: SimilarOptions) -> Sheet:
    from nslabels.inspection.similar import similar

    return similar(options)


@command(ReportOptions)
def report(options: ReportOptions) -> Report:
    from nslabels.inspection.report import report

    return report(options)


@command(StatusOptions)
def status(options: StatusOptions) -> Status:
    from nslabels.inspection.status import status

    return status(options)


@command(DoctorOptions)
def doctor(options: DoctorOptions) -> Diagnosis:
    from nslabels.vision.doctor import doctor

    return doctor(options)


@command(VerifyOptions)
def verify(options: VerifyOptions) -> Verified:
    from nslabels.maintenance.verify import verify

    return verify(options)


@variadic
@command(GcOptions)
def gc(options: GcOptions) -> Collected:
    from nslabels.maintenance.gc import gc

    return gc(options)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "ManifestDataset":
            raise AttributeError(f"module 'nslabels' has no attribute {name!r}")
        from nslabels.vision.dataset import ManifestDataset

        return ManifestDataset


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
