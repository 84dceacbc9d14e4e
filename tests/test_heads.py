"""Heads on made-up features, whose right answers are known."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge

from nslabels.heads import calibration, ensemble, linear
from nslabels.stats import calibration_error


def clusters(counts, seed=0, noise=1.0, width=48):
    """Gaussian classes, in a random order but for four of each that come first."""
    rng = np.random.default_rng(seed)
    means = 0.45 * np.random.default_rng(100).normal(size=(len(counts), width))
    labels = np.r_[np.tile(np.arange(len(counts)), 4), rng.permutation(np.repeat(np.arange(len(counts)), counts))]
    return (means[labels] + noise * rng.normal(size=(len(labels), width))).astype(np.float32), labels


def fit(layers, labels, known, names=None):
    classes = labels.max() + 1
    answer = ensemble.label_sample(ensemble.make_layers(layers, classes), labels[:known], classes, names)
    return linear.distil(layers, labels[:known], answer.probabilities[known:])


def accuracy(head, counts):
    features, labels = clusters(counts, seed=9)
    return (head.logits(features).argmax(1) == labels).mean()


def test_the_pool_makes_a_few_labels_go_further():
    features, labels = clusters([200] * 5)
    alone, with_pool = (accuracy(fit([features[:rows]], labels, 20)[1], [400] * 5) for rows in (20, None))
    assert 1 - with_pool < 0.6 * (1 - alone)


def test_an_uneven_pool_is_not_forced_into_equal_classes():
    counts = [800, 300, 100, 40, 40]
    features, labels = clusters(counts)
    alone, with_pool = (fit([features[:rows]], labels, 20)[1] for rows in (20, None))
    assert accuracy(with_pool, counts) > accuracy(alone, counts)
    assert accuracy(with_pool, [300] * 5) > accuracy(alone, [300] * 5) - 0.02


def test_the_head_goes_on_the_layer_that_tells_the_classes_apart():
    features, labels = clusters([100] * 5)
    noise = np.random.default_rng(1).normal(size=features.shape).astype(np.float32)
    assert [fit(layers, labels, 20)[0] for layers in ([features, noise], [noise, features])] == [0, 1]


def test_names_count_for_as_much_as_the_labels_bear_them_out():
    features, labels = clusters([100] * 5, noise=1.8)
    layers = ensemble.make_layers([features], 5)

    def with_names(claimed):
        names = None if claimed is None else 4 * np.eye(5, dtype=np.float32)[claimed]
        return (ensemble.label_sample(layers, labels[:20], 5, names).probabilities.argmax(1) == labels).mean()

    assert with_names(labels) > with_names(None) + 0.15
    assert with_names(np.random.default_rng(0).permutation(labels)) > with_names(None) - 0.04


@pytest.mark.parametrize("noise", [0.8, 1.2])
def test_confidence_is_about_the_accuracy(noise):
    features, labels = clusters([200] * 5, noise=noise)
    head = fit([features], labels, 100)[1]
    features, labels = clusters([400] * 5, seed=9, noise=noise)
    probs = softmax(head.logits(features), 1)
    assert calibration_error(probs.max(1), probs.argmax(1) == labels) < 0.08


def test_held_out_scores_are_those_of_a_refit_without_the_fold():
    features, labels = clusters([6] * 3)
    folds = ensemble._folds(labels)
    found = ensemble._fit(features, labels, 3, None, folds, ensemble.Setting([1], 0, 0.3)).held_out
    others = np.setdiff1d(np.arange(len(labels)), folds[0])
    refit = Ridge(0.3, fit_intercept=False).fit(features[others], np.eye(3)[labels[others]] - 1 / 3)
    ours = found[: len(folds[0])] - found[: len(folds[0])].mean(1, keepdims=True)
    assert np.corrcoef(ours.ravel(), refit.predict(features[folds[0]]).ravel())[0, 1] > 0.9999


def test_temperature_scaling_recovers_the_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 4)).astype(np.float32)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert calibration.scale_to_labels(logits / 3, np.eye(4, dtype=np.float32)[labels]) == pytest.approx(3, rel=0.1)
    assert calibration.scale_to_teacher(logits / 3, softmax(logits, 1)) == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("features", [np.eye(3, 8), np.ones((3, 8)), np.ones((40, 8))])
def test_one_label_a_class_or_equal_images_give_an_unsure_head(features):
    features = features.astype(np.float32)
    probs = softmax(fit([features], np.arange(3), 3)[1].logits(features), 1)
    assert np.isfinite(probs).all() and probs.max() < 0.7
