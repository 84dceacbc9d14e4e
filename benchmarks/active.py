"""`pick` and `audit` against their rivals on the same features. The person is simulated from the true labels.

The commands' own code runs on features in memory, so that a seed needs no store of its own.
"""

import csv
import resource
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import typer
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

import nslabels
from benchmarks.common import empty_folder, link, photos_in, print_table
from benchmarks.teachers import POOL, TEST, copy_features
from nslabels.active.features import Embedder
from nslabels.active.learner import Learner
from nslabels.active.mistakes import find_mistakes
from nslabels.active.sample import Sample
from nslabels.decisions import record
from nslabels.heads import linear
from nslabels.heads.ensemble import SampleLabels, rank_in_class
from nslabels.options.active import LIKELY, MIN_SCORE
from nslabels.progress import Reporter
from nslabels.sources.lazy import add_unread
from nslabels.store import Store, features
from nslabels.store.images import Images

BUDGETS = (5, 10, 20)  # labels for each class
MULTIPLES = (1, 1.5, 2, 3, 4, 6, 10)  # of the first budget, at which the frozen head is measured
POOL_SHARE = 0.8  # each seed draws its own pool, and scores on the rest
TAIL = 20
MIN_AUDITED_IN_CLASS = 10  # so of a set with many classes, only some are audited
PICKED_ALARMS = "False alarms, picked labels"
ALL_LAYERS = (0, 1, 2, 3)
AUDITED, WRONG, TOP = 300, 30, 45


@dataclass(frozen=True)
class Data:
    """Some images' features, a matrix for each layer, and their classes."""

    layers: list[np.ndarray]
    truth: np.ndarray
    classes: int

    def __getitem__(self, rows: np.ndarray | slice) -> "Data":
        return Data([layer[rows] for layer in self.layers], self.truth[rows], self.classes)

    def __len__(self) -> int:
        return len(self.truth)

    def for_rivals(self, pool: "Data", layers: tuple[int, ...] = (0, -1)) -> np.ndarray:
        """Return layers side by side, centred on the pool: by default the class token and the last mean patch token."""
        ours, theirs = (normalize(np.hstack([each.layers[index] for index in layers])) for each in (self, pool))
        return np.asarray(normalize(ours - theirs.mean(0)))


def embedded(files: list[Path], labels: list[str], earlier: list[Path]) -> Data:
    """Return the default backbone's features of these files, from the `earlier` stores as far as they have them."""
    with empty_folder():
        link(files, Path("pool"))
        nslabels.add("pool")
        for store in earlier:
            copy_features(store)
        ids = nslabels.sql("SELECT id FROM images ORDER BY path")["id"].to_numpy()
        table = Embedder(Store.open(), Reporter(), None, None).features(ids)
        names, truth = np.unique(labels, return_inverse=True)
        return Data([table.take(ids, layer) for layer in table.layers], truth, len(names))


def classify(sample: Sample, pool: Data, rows: np.ndarray) -> tuple[np.ndarray, SampleLabels | None]:
    """Return the classes that the labelled `rows` have, and what they say of the pool."""
    found, labels = np.unique(pool.truth[rows], return_inverse=True)
    return found, sample.classify(rows, labels, len(found)) if len(found) > 1 else None


def pick_more(sample: Sample, pool: Data, rows: np.ndarray, total: int) -> np.ndarray:
    free = ~np.isin(np.arange(len(pool)), rows)
    chosen = sample.choose(total - len(rows), rows, free, classify(sample, pool, rows)[1])
    return np.concatenate([rows, chosen])


def accuracy_with_pool(sample: Sample, pool: Data, rows: np.ndarray, test: Data) -> float:
    """Return the accuracy of the head that `train --frozen` fits to these labels and the pool."""
    found, answer = classify(sample, pool, rows)
    assert answer is not None
    rest = np.setdiff1d(np.arange(len(pool)), rows)
    labels = np.searchsorted(found, pool.truth[rows])
    layer, head = linear.distil(pool[np.concatenate([rows, rest])].layers, labels, answer.probabilities[rest])
    return float((found[head.logits(test.layers[layer]).argmax(1)] == test.truth).mean())


def rival() -> LogisticRegression:
    return LogisticRegression(alpha=0.01, max_iter=200)


def cleanlab_scores(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return how far cleanlab doubts each label, from the cross-validated probabilities of a logistic regression."""
    folds = StratifiedKFold(min(5, np.bincount(labels).max()))
    probabilities = cross_val_predict(rival(), values, labels, cv=folds, method="predict_proba")
    return 1 - np.asarray(get_label_quality_scores(labels, probabilities))


def false_alarms(sample: Sample, pool: Data, rows: np.ndarray) -> float:
    """Return the percentage of these true labels that the audit calls probably wrong."""
    found, labels = np.unique(pool.truth[rows], return_inverse=True)
    return float(100 * (find_mistakes(sample, rows, labels, len(found))[0] >= LIKELY).mean())


def measure_picks(sample: Sample, pool: Data, test: Data, rng: np.random.Generator) -> dict[str, float]:
    """The pool is in random order, so its first rows are the random choice."""
    results = {}
    rows = np.empty(0, np.intp)
    for budget in BUDGETS:
        rows = pick_more(sample, pool, rows, budget * pool.classes)
        results[f"pick {budget}"] = accuracy_with_pool(sample, pool, rows, test)
        results[f"random {budget}"] = accuracy_with_pool(sample, pool, np.arange(len(rows)), test)
    results[PICKED_ALARMS] = false_alarms(sample, pool, rows[: BUDGETS[1] * pool.classes])
    train, held_out = pool.for_rivals(pool), test.for_rivals(pool)
    for multiple in MULTIPLES:
        if (count := int(multiple * BUDGETS[0] * pool.classes)) <= len(pool):
            results[f"head {multiple}"] = rival().fit(train[:count], pool.truth[:count]).score(held_out, test.truth)

    shares = TAIL ** (-rng.permutation(pool.classes) / (pool.classes - 1))
    largest = (np.bincount(pool.truth) / shares).min()
    kept = [np.flatnonzero(pool.truth == each)[: round(largest * share)] for each, share in enumerate(shares)]
    tailed = pool[np.sort(np.concatenate(kept))]
    rows = pick_more(Sample(tailed.layers, 0), tailed, rows[:0], 3 * pool.classes)
    results["found"] = len(set(tailed.truth[rows]))
    results["found at random"] = np.mean([len(set(rng.choice(tailed.truth, len(rows), False))) for _ in range(100)])
    return results


def measure_audit(sample: Sample, pool: Data, rng: np.random.Generator) -> dict[str, float]:
    """Audit labels that are even over the classes, beside the rest of the pool, with and without mistakes."""
    classes = min(pool.classes, AUDITED // MIN_AUDITED_IN_CLASS)
    rows = np.flatnonzero(np.isin(pool.truth, rng.choice(pool.classes, classes, replace=False)))
    rows = rows[np.argsort(rank_in_class(pool.truth[rows]), stable=True)[:AUDITED]]
    truth = np.unique(pool.truth[rows], return_inverse=True)[1]
    labels = truth.copy()
    wrong = rng.choice(AUDITED, WRONG, replace=False)
    labels[wrong] = (truth[wrong] + rng.integers(1, classes, WRONG)) % classes
    scores, suggested = find_mistakes(sample, rows, labels, classes)
    alone, _ = find_mistakes(Sample(pool[rows].layers, classes), np.arange(AUDITED), labels, classes)

    def found(scores: np.ndarray, least: float = 0) -> float:
        top = np.argsort(-scores)[:TOP]
        return float(100 * np.isin(wrong, top[scores[top] >= least]).mean())

    return {
        "`audit`": found(scores, MIN_SCORE),
        "With no pool": found(alone, MIN_SCORE),
        "cleanlab, 2 layers": found(cleanlab_scores(pool[rows].for_rivals(pool), labels)),
        "cleanlab, 4 layers": found(cleanlab_scores(pool[rows].for_rivals(pool, ALL_LAYERS), labels)),
        "Suggestion is right": 100 * (suggested == truth)[wrong].mean(),
        "False alarms": false_alarms(sample, pool, rows),
    }


def labels_to_match(means: dict[str, float]) -> float:
    """Return how many times more random labels the frozen head needs, up to the most that it was given."""
    multiples = [each for each in MULTIPLES if f"head {each}" in means]
    accuracies = np.maximum.accumulate([means[f"head {each}"] for each in multiples])
    return float(np.exp(np.interp(means[f"pick {BUDGETS[0]}"], accuracies, np.log(multiples))))


def compare(folders: list[Path], stores: Path | None, seeds: int) -> None:
    table = {}
    for folder in folders:
        files = list(np.random.default_rng(0).permutation(np.array(photos_in(folder))))
        unused = min(TEST, int(0.3 * len(files)))  # the test images of `benchmarks.teachers`
        files = files[unused : unused + POOL]
        data = embedded(files, [file.parent.name for file in files], stores_of(stores, folder.name))
        results = defaultdict(list)
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            rows, others = np.split(rng.permutation(len(data)), [int(POOL_SHARE * len(data))])
            pool = data[rows]
            sample = Sample(pool.layers, pool.classes)
            audited = measure_audit(sample, pool, rng)
            for name, value in (measure_picks(sample, pool, data[others], rng) | audited).items():
                results[name].append(value)
        table[folder.name] = {name: float(np.mean(values)) for name, values in results.items()}
        table[folder.name] |= {"classes": data.classes, "multiple": labels_to_match(table[folder.name])}

    header = [
        "Data",
        *(f"{each} a class: `pick`, random" for each in BUDGETS),
        "Random labels to match",
        "Classes found",
    ]
    print_table(
        header,
        (
            [
                name,
                *(f"{100 * row[f'pick {each}']:.1f}, {100 * row[f'random {each}']:.1f}" for each in BUDGETS),
                f"{row['multiple']:.1f}x",
                f"{row['found']:.1f}, {row['found at random']:.1f} of {row['classes']}",
            ]
            for name, row in table.items()
        ),
    )
    print(
        f"The median of the random labels to match is {np.median([row['multiple'] for row in table.values()]):.1f}x.\n"
    )
    columns = [*audited, PICKED_ALARMS]
    table["Mean"] = {name: float(np.mean([row[name] for row in table.values()])) for name in columns}
    print_table(["Data", *columns], ([name, *(f"{row[each]:.1f}" for each in columns)] for name, row in table.items()))


def peoples_mistakes(file: Path, stores: Path | None) -> None:
    rows = list(csv.DictReader(file.read_text().splitlines()))
    files = [file.parent / row["path"] for row in rows]
    data = embedded(files, [row["label"] for row in rows], stores_of(stores, file.stem))
    wrong = np.array([row["label"] != row["clean"] for row in rows])
    scores, _ = find_mistakes(Sample(data.layers, data.classes), np.arange(len(data)), data.truth, data.classes)
    theirs = [
        cleanlab_scores(values, data.truth) for values in (data.for_rivals(data), data.for_rivals(data, ALL_LAYERS))
    ]
    ours, two, four = (roc_auc_score(wrong, each) for each in (scores, *theirs))
    print(f"{file.stem}: {wrong.sum():,} of {len(rows):,} labels are wrong.")
    print(f"The AUROC is {ours:.4f}. cleanlab's is {two:.4f} with 2 layers, and {four:.4f} with 4.")
    for least in (LIKELY, MIN_SCORE):
        listed = wrong[scores >= least]
        print(f"{len(listed):,} score {least} or more, and {listed.sum():,} of those are wrong.")


def stores_of(root: Path | None, name: str) -> list[Path]:
    return sorted(path.parent for path in (root / name).rglob("catalog.lance")) if root else []


def speed(images: int, width: int, classes: int = 10) -> None:
    """Time what the labelling page does after a decision. No pixel is read, so the features are made up."""
    rng = np.random.default_rng(0)
    layers = dict.fromkeys(["final", "block6", "block9", "block12"], width)
    made_up = features.Features(
        digest="made-up",
        backbone="made-up",
        preprocessing={},
        layers=layers,
        head_layers=list(layers),
        distance_layer="block6",
        flops=0,
    )
    centres = 0.15 * rng.standard_normal((classes, 4 * width), "f")
    with empty_folder():
        store = Store()
        store.create()
        Path("pool").mkdir()
        folder = f"{Path.cwd()}/pool/"
        batches = (pa.array(f"{folder}{each}.jpg" for each in ids) for ids in batched(range(images), 500_000))
        add_unread(store, folder, batches, Reporter())
        writer = features.FeatureWriter(store, made_up, "fp32")
        for ids in np.array_split(np.arange(images), images * width // 10_000_000 + 1):
            writer.add(
                features.FeatureRows(ids, centres[ids % classes] + rng.standard_normal((len(ids), 4 * width), "f"))
            )
            writer.publish(writer.write())
        nslabels.classes("add", *map(str, range(classes)))
        learner = Learner(Store.open(), Reporter())
        fit = learner.fit(Images(store))
        for total in (50, 300, 2000):
            times = []
            for count in [total - len(Images(store).labeled()), 1, 1, 1, 1, 1]:
                ids = fit.next(count)
                record.label(Store.open(), ids, [str(each % classes) for each in ids])
                started = np.array([time.perf_counter(), time.process_time()])
                fit = learner.fit(Images(Store.open()))
                fit.suggest(fit.next(24), top=5)
                times.append([time.perf_counter(), time.process_time()] - started)
            # The first follows many new labels, so it chooses the head's settings again.
            (first, first_cpu), (wall, cpu) = times[0], np.median(times[1:], axis=0)
            print(
                f"Refit and new queue, {images:,} images, {total:,} labels: {wall:.2f} s ({cpu:.2f} s of CPU time), "
                f"or with a new choice of settings {first:.2f} s ({first_cpu:.2f} s)"
            )
    print(f"This process has needed at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB.")


def main(
    datasets: Annotated[list[Path] | None, typer.Argument(help="Folders of class folders.")] = None,
    noisy: Annotated[Path | None, typer.Option(help="A CSV of people's labels, with path, label and clean.")] = None,
    features_from: Annotated[
        Path | None, typer.Option(help="Has stores with features, in a folder for each set.")
    ] = None,
    seeds: int = 3,
    images: Annotated[int, typer.Option(help="The size of the pool on which a refit is timed, or 0.")] = 100_000,
    width: Annotated[int, typer.Option(help="The width of each of that pool's four layers.")] = 384,
) -> None:
    stores = features_from and features_from.resolve()
    if images:
        speed(images, width)
    if datasets:
        compare([each.resolve() for each in datasets], stores, seeds)
    if noisy:
        peoples_mistakes(noisy.resolve(), stores)


if __name__ == "__main__":
    typer.run(main)
