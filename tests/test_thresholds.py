"""The promise of --min-precision, on simulated models whose true precision at every threshold is known."""

import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from nslabels import NslabelsError
from nslabels.thresholds import find_threshold, images_needed

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks.predict.promise import MODELS, simulate

TRIALS = 300


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("images", "precision"), [(60, 0.95), (400, 0.9), (1500, 0.98)])
def test_the_promise_is_broken_at_most_5_times_in_100(model, images, precision):
    assert simulate(model, images, precision, TRIALS).broken * TRIALS <= binom.ppf(0.999, TRIALS, 0.05)


def test_the_simulation_catches_a_threshold_that_has_no_confidence_bound():
    assert simulate("calibrated", 1500, 0.98, TRIALS).broken_without_bound > 0.3


def test_a_good_model_gets_most_of_its_images_accepted():
    outcome = simulate("calibrated", 5000, 0.95, 20)
    assert outcome.found == 1
    assert outcome.accepted > 0.9 * outcome.possible


def test_the_fewest_images_are_enough_if_all_are_right():
    assert images_needed(0.98) == 149
    confs = np.linspace(0.5, 1, 149)
    assert find_threshold(confs, np.ones(149, bool), 0.98).conf == 0.5
    with pytest.raises(NslabelsError, match="at least 149 held-out labelled images, and there are 148"):
        find_threshold(confs[1:], np.ones(148, bool), 0.98)


def test_one_wrong_label_at_the_top_does_not_end_the_search():
    correct = np.arange(1000) > 0
    assert find_threshold(np.linspace(1, 0.5, 1000), correct, 0.98).accepted == 1000


def test_images_that_tie_are_accepted_or_refused_together():
    confs = np.repeat([1.0, 0.9], [200, 800])
    threshold = find_threshold(confs, np.arange(1000) < 600, 0.95)
    assert (threshold.conf, threshold.accepted, threshold.correct) == (1, 200, 200)


def test_a_refusal_says_what_can_be_proven_and_how_many_images_would_do():
    confs = np.linspace(1, 0.5, 200)
    with pytest.raises(NslabelsError, match=r"do prove --min-precision 0\.96.* about [\d,]+ would be enough"):
        find_threshold(confs, np.arange(200) % 100 != 50, 0.98)
    with pytest.raises(NslabelsError, match="wrong too often"):
        find_threshold(confs, np.arange(200) % 5 > 0, 0.98)
