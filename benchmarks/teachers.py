"""The default `run` against its rivals, on a few labels of several datasets, with no val split."""

import json
import subprocess
import sys
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import nslabels
from benchmarks.accuracy import add_foreign
from benchmarks.common import command, empty_folder, link, photos_in, print_table
from nslabels.options.images import Split
from nslabels.options.inference import DEFAULT_BACKBONE, DEFAULT_TEXT_MODEL
from nslabels.store import Store, features
from nslabels.vision.text import zero_shot_head

POOL = 5000
TEST = 1000  # images, or 30% of a smaller dataset
SPLITS: dict[str, Split] = {"train": "labeled", "pool": "unlabeled", "test": "test"}


@dataclass(frozen=True)
class Draw:
    """One choice of labelled images from a dataset. The test images are the same in every draw."""

    data: Path
    labels: int  # in each class
    seed: int
    tail: float
    tuning: bool

    def link_folders(self) -> None:
        files = np.random.default_rng(0).permutation(np.array(photos_in(self.data)))
        classes = sorted({file.parent.name for file in files})
        test, rest = np.split(files, [min(TEST, int(0.3 * len(files)))])
        rest = rest[: POOL + self.labels * len(classes)]
        if self.tuning:
            test, rest = np.split(rest, [int(0.6 * len(test))])
        rest = np.random.default_rng(self.seed + 1).permutation(rest)
        pool: list[Path] = []
        for rank, name in zip(np.random.default_rng(0).permutation(len(classes)), classes, strict=True):
            train, others = np.split(np.array([file for file in rest if file.parent.name == name]), [self.labels])
            link(train, Path("train", name))
            link([file for file in test if file.parent.name == name], Path("test", name))
            pool += list(others[: round(len(others) * self.tail ** (-rank / (len(classes) - 1)))])
        link(np.random.default_rng(0).permutation(np.array(pool)), Path("pool"))


def copy_features(earlier: Path) -> None:
    """Give the store here the features that an earlier one has of the same images, to save embedding them again."""
    store = Store.open()
    theirs, ours = (nslabels.sql("SELECT hash, id FROM images", store=path) for path in (earlier, store.path))
    pairs = (
        ours.join(theirs.rename_columns(["hash", "their_id"]), "hash", join_type="inner")
        .group_by("id")
        .aggregate([("their_id", "min")])
    )
    ids, their_ids = (column.to_numpy() for column in pairs.sort_by("id").columns)
    for table in features.tables_of(Store.open(earlier)):
        writer = features.FeatureWriter(store, table.record, table.record.precision)
        wanted = table.has(their_ids) & np.isin(ids, writer.missing(ids))
        values = np.hstack([table.take(their_ids[wanted], layer) for layer in table.layers])
        if wanted.any():
            writer.add(features.FeatureRows(ids[wanted], values))
            writer.publish(writer.write())


def cached(backbone: str, split: str, layers: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return a split's features, with the layers side by side, and its labels."""
    table = next(each for each in features.tables_of(Store.open()) if each.backbone == backbone)
    rows = nslabels.sql(f"SELECT id, true_label FROM images WHERE split = '{split}'")
    values = np.hstack([table.take(rows["id"].to_numpy(), layer) for layer in layers])
    return values, np.array(rows["true_label"].to_pylist())


def frozen_head() -> float:
    """Return the accuracy of a logistic regression on DINOv2-S's class token and mean patch token."""
    nslabels.embed(model=DEFAULT_BACKBONE)
    (train, labels), (pool, _), (test, truth) = (
        cached(DEFAULT_BACKBONE, split, ["final", "block12"]) for split in SPLITS.values()
    )
    mean = normalize(np.vstack([train, pool])).mean(0)
    head = LogisticRegression(alpha=0.01, max_iter=200).fit(normalize(normalize(train) - mean), labels)
    return float(head.score(normalize(normalize(test) - mean), truth))


def previous_run(program: Path, seed: int) -> float:
    """Return the accuracy of the model that another release's `run` ends with."""
    for words in (*(["add", folder, "--as", split] for folder, split in SPLITS.items()), ["run", "--no-control"]):
        line = [str(program), *words, "--store", "previous.db", "--json", *(["--seed", str(seed)] * ("run" in words))]
        result = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    return next(float(score["accuracy"]) for score in result["models"] if score["name"] == result["best"])


def our_run(seed: int, options: list[str]) -> dict[str, float]:
    result = command("run", "--no-control", "--seed", seed, *options)
    scores = {score["name"]: score for score in result["models"]}
    return {
        "teacher": scores[result["teacher"]]["accuracy"],
        "student": scores[result["student"]]["accuracy"],
        "ours": result["accuracy"],
        "calibration error": scores[result[result["best_is"]]]["calibration_error"],
        "minutes": result["seconds"]["total"] / 60,
    }


def first_teacher() -> dict[str, float]:
    """Return the accuracy of `train --frozen` on DINOv2-S, which is the teacher that `run` stores first."""
    nslabels.embed(model=DEFAULT_BACKBONE)
    nslabels.train(frozen=True, model=DEFAULT_BACKBONE)
    return _default_models_score()


def last_teacher() -> dict[str, float]:
    """Return the accuracy of the default `run`'s teacher, by stopping the run as its first student starts."""

    def stop(event: nslabels.Progress | nslabels.Notice) -> None:
        if isinstance(event, nslabels.Notice):
            print(event.text, file=sys.stderr)
            if event.text.startswith("Round 1"):
                raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        nslabels.run(control=False, progress=stop)
    return _default_models_score()


def _default_models_score() -> dict[str, float]:
    score = nslabels.eval(split="test").models[0]
    return {"ours": score.accuracy, "calibration error": score.calibration_error or 0}


def names_alone() -> dict[str, float]:
    """Return the accuracy of `infer --classes`, and that of its model's plain zero-shot classifier."""
    classes = sorted(path.name for path in Path("test").iterdir())
    score = command("eval", command("infer", "--classes", ",".join(classes))["teacher"], "--split", "test")["models"][0]
    command("embed", "--model", DEFAULT_TEXT_MODEL)
    test, truth = cached(DEFAULT_TEXT_MODEL, "test", ["final"])
    weight, bias = zero_shot_head(Store.open(), DEFAULT_TEXT_MODEL, dict.fromkeys(classes))
    zero_shot = (np.array(classes)[(test @ weight.T + bias).argmax(1)] == truth).mean()
    return {"zero-shot": float(zero_shot), "ours": score["accuracy"], "calibration error": score["calibration_error"]}


def main(
    context: typer.Context,
    datasets: Annotated[str, typer.Argument(help="FOLDER:LABELS,.. with class folders, and the labels in each class.")],
    draws: Annotated[int, typer.Option(help="How many times to draw the labels.")] = 3,
    previous: Annotated[Path | None, typer.Option(help="The nslabels program of 0.3.0, for the first draw.")] = None,
    tail: Annotated[float, typer.Option(help="Cut the pool's classes by factors from 1 to this.")] = 1,
    foreign: Annotated[Path | None, typer.Option(help="Photos with which to make up 30% of the pool.")] = None,
    measure: Annotated[
        Literal["run", "teacher", "first-teacher", "names"],
        typer.Option(help="All of `run`, its last or first teacher, or `infer --classes` with no labels."),
    ] = "run",
    tuning: Annotated[bool, typer.Option(help="Score a part of the pool, and leave the test images alone.")] = False,
    features_from: Annotated[
        Path | None, typer.Option(help="A folder that --keep left, whose features to use.")
    ] = None,
    keep: Annotated[Path | None, typer.Option(help="A new folder in which to leave the stores.")] = None,
) -> None:
    """Any other options go to `run`. The minutes are those of the first draw, since later ones reuse its features."""
    chosen = [(Path(each.rpartition(":")[0]).resolve(), int(each.rpartition(":")[2])) for each in datasets.split(",")]
    previous, foreign, features_from = (path and path.resolve() for path in (previous, foreign, features_from))
    names = measure == "names"
    parts = {"teacher": last_teacher, "first-teacher": first_teacher, "names": names_alone}
    table: dict[str, dict[str, Any]] = {}
    with empty_folder(keep):
        for data, labels in chosen:
            results: list[dict[str, float]] = []
            for seed in range(1 if names else draws):
                earlier = [each for root in (features_from, Path.cwd()) if root for each in _stores(root / data.name)]
                Path(data.name, str(seed)).mkdir(parents=True)
                with chdir(Path(data.name, str(seed))):
                    Draw(data, labels, seed, tail, tuning).link_folders()
                    if foreign:
                        add_foreign(foreign, 0.3, 0)
                    for folder, split in SPLITS.items():
                        nslabels.add(folder, as_="unlabeled" if names and folder == "train" else split)
                    for store in earlier:
                        copy_features(store)
                    ours = our_run(seed, context.args) if measure == "run" else parts[measure]()
                    results.append(ours if names else ours | {"head": frozen_head()})
                    if previous and not seed:
                        results[0]["0.3.0"] = previous_run(previous, seed)
                print(data.name, seed, json.dumps(results[-1]), flush=True)
            table[data.name] = _summary(results)
    print_table(["Data", *next(iter(table.values()))], ([name, *row.values()] for name, row in table.items()))


def _stores(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/nslabels.db"))


def _summary(results: list[dict[str, float]]) -> dict[str, str]:
    means = {name: float(np.mean([each[name] for each in results if name in each])) for name in results[0]}
    rival = max(means.get(name, 0) for name in ("head", "0.3.0", "zero-shot"))
    means["errors against the rival"] = (1 - means["ours"]) / max(1 - rival, 1e-9)
    return {name: f"{results[0][name]:.1f}" if name == "minutes" else f"{mean:.1%}" for name, mean in means.items()}


if __name__ == "__main__":
    app = typer.Typer()
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
