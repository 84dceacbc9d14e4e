"""Estimating which share of the pool each class really has."""

import numpy as np
from numpy.typing import NDArray

from nslabels.relations.session import Connection
from nslabels.store import tables
from nslabels.store.images import Images
from nslabels.store.labels import translation

# Each class counts as this many more val images that the teacher got right, so a small val split corrects little.
_TRUST = 10
_EM_STEPS = 200


def estimate_shares(db: Connection, images: Images, labels: tables.ById, classes: list[str]) -> NDArray[np.float64]:
    """The teacher's own counts in `pool`, corrected for the mistakes that it makes on val."""
    found = db.sql("SELECT label_id, count(*) AS n FROM pool ANTI JOIN unselectable USING (id) GROUP BY ALL")
    counts = found.fetchnumpy()
    predicted = np.bincount(counts["label_id"], counts["n"], len(classes))

    val = images.read(["true_label"], "split = 'val' AND excluded IS NULL")
    truth = translation(val["true_label"].to_pylist(), classes)
    said = labels.take(val["id"].to_numpy(), ["label_id"])["label_id"].fill_null(-1).to_numpy()
    known = (truth >= 0) & (said >= 0)
    return unmix(predicted / predicted.sum(), truth[known], said[known])


def unmix(predicted: NDArray[np.float64], truth: tables.Ids, said: tables.Ids) -> NDArray[np.float64]:
    """The most likely true shares behind `predicted`, for a teacher that `said` these of images of classes `truth`."""
    size = len(predicted)
    # The confusion matrix, sparse: each entry's true class, predicted class and P(predicted | true).
    pairs, counts = np.unique(np.stack([truth, said]), axis=1, return_counts=True)
    rows, columns = np.hstack([pairs, np.tile(np.arange(size), (2, 1))])
    weights = np.concatenate([counts, np.full(size, _TRUST)])
    confusion = weights / np.bincount(rows, weights)[rows]

    shares = np.full(size, 1 / size)
    for _ in range(_EM_STEPS):
        joint = shares[rows] * confusion
        explained = np.bincount(columns, joint).clip(1e-300)
        shares = np.bincount(rows, joint / explained[columns] * predicted[columns]).astype(np.float64)
    return shares
