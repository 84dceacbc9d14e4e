import shlex
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nslabels
from helpers import add_tiny, peaked, rows, snapshot, store_iteration
from nslabels import NslabelsError
from nslabels.cli import commands
from nslabels.selection import priors
from nslabels.store import Store, manifests
from nslabels.store.targets import Targets

NAMES = list("abcde")


def biased_teacher(counts, val=0, top_k=None, seed=0):
    """A pool of these counts, and a teacher that favours the first classes. Returns the pool's truth."""
    rng = np.random.default_rng(seed)
    truth = np.concatenate([np.repeat(range(5), counts), np.repeat(range(5), val)])
    logits = 1.5 * (2.5 * np.eye(5)[truth] + rng.normal(size=(len(truth), 5))) + [1, 0.5, 0, -0.5, -1]
    pool = sum(counts)
    add_tiny(range(pool))
    if val:
        add_tiny(range(pool, len(truth)), "val", "val", [NAMES[c] for c in truth[pool:]])
    add_tiny(range(10_000, 10_005), "labeled", "labeled", NAMES)
    store_iteration(range(len(truth)), np.exp(logits) / np.exp(logits).sum(1, keepdims=True), NAMES, top_k)
    return truth[:pool]


def accuracy(truth):
    return np.mean([NAMES[truth[image]] == label for image, label in rows("SELECT id, label FROM manifest")])


@pytest.mark.parametrize("val", [0, 100])
@pytest.mark.parametrize("counts", [[200] * 5, [30, 600, 60, 280, 130]])
def test_one_alignment_helps_on_even_and_long_tailed_pools(counts, val):
    truth = biased_teacher(counts, val)
    nslabels.query()
    before = accuracy(truth)
    found = nslabels.query(align="auto").classes["candidates"].to_numpy()
    assert abs(found - counts).sum() / 2 < (0.05 if val else 0.1) * sum(counts)
    assert accuracy(truth) > before + 0.01
    if len(set(counts)) > 1:
        nslabels.query(align="equal")
        assert accuracy(truth) < before


@pytest.mark.parametrize("top_k", [3, 5])
def test_aligned_targets_agree_with_the_manifest_and_a_sum_by_hand(top_k):
    biased_teacher([40] * 5, top_k=top_k)
    assert nslabels.query("conf > 0.6", align="equal").images < 200
    ((factors,),) = rows("SELECT factors FROM manifests")
    ids, labels, confs = map(np.array, zip(*rows("SELECT id, label, conf FROM manifest"), strict=True))
    targets = Targets(Store(), manifests.identify(Store(), "manifest.lance"))(ids)
    assert [NAMES[c] for c in targets.argmax(1)] == list(labels) and (confs > 0.6).all()
    assert np.allclose(targets.max(1), confs, atol=1e-5)
    ((top_ids, top_probs),) = rows(f"SELECT top_ids, top_probs FROM latest WHERE id = {ids[0]}")
    scaled = np.array(top_probs) * np.array(factors)[top_ids]
    assert np.allclose(targets[0, top_ids], scaled / scaled.sum() * sum(top_probs), atol=1e-5)


def test_alignment_leaves_a_persons_label_alone(tmp_path):
    biased_teacher([40] * 5)
    (tmp_path / "fixes.csv").write_text("path,label\ntiny#199,a\n")
    nslabels.correct("fixes.csv")
    nslabels.query(align="equal")
    assert rows("SELECT label, conf FROM manifest WHERE id = 199") == [("a", 1)]


@settings(max_examples=25)
@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=8), st.floats(0, 0.9), st.integers(0, 500))
def test_shrunk_shares_lie_between_the_estimate_and_the_prior(raw, error, checked):
    estimate, prior = np.array(raw) / sum(raw), np.full(len(raw), 1 / len(raw))
    found = priors.shrink_to_prior(estimate, prior, error, checked)
    assert found.sum() == pytest.approx(1) and np.ptp(np.log(found)) <= np.ptp(np.log(estimate)) + 1e-9
    assert np.allclose(priors.shrink_to_prior(estimate, prior, 0, checked), estimate)


def graded():
    """Ten images of class a from 0.99 down to 0.90, and five of b from 0.70 down to 0.62."""
    add_tiny(range(15))
    confs = [0.99 - n / 100 for n in range(10)] + [0.7 - n / 50 for n in range(5)]
    store_iteration(range(15), peaked([0] * 10 + [1] * 5, confs, 2), NAMES[:2])
    return np.array(confs)


def selected():
    return [image for (image,) in rows("SELECT id FROM manifest")]


def test_a_top_share_is_of_each_class():
    graded()
    nslabels.query(top_share=0.3)
    assert selected() == [0, 1, 2, 10, 11]


def test_adaptive_thresholds_are_lower_for_a_class_with_less_mass():
    confs = graded()
    mass = np.array([confs[:10].sum() + (1 - confs[10:]).sum(), confs[10:].sum() + (1 - confs[:10]).sum()])
    least = np.repeat(confs.mean() * mass / mass.max(), [10, 5])
    nslabels.query(adaptive=True)
    assert selected() == np.flatnonzero(confs >= least).tolist() == list(range(15))
    store_iteration(range(15), peaked([0] * 10 + [1] * 5, [0.99] * 5 + [0.7] * 10, 2), NAMES[:2])
    nslabels.query(adaptive=True)
    assert selected() == [*range(5), *range(10, 15)]


def test_a_target_precision_holds_on_the_pool():
    truth = biased_teacher([200] * 5, val=100)
    assert nslabels.query().images == 1000 and accuracy(truth) < 0.9
    documented = (Path(__file__).parents[1] / "docs/selection.md").read_text().split("```sql")[1].split("```")[0]
    assert 500 < nslabels.query(documented.replace("0.9", "0.95")).images < 900
    assert accuracy(truth) == pytest.approx(0.95, abs=0.02)


def test_weights_reach_the_manifest():
    confs = graded()
    nslabels.query(weight="conf * conf -- why", balance=20)
    assert np.allclose([weight for (weight,) in rows("SELECT weight FROM manifest")], confs**2)


def test_explain_prints_the_sql_that_selects_and_the_redo_command_gives_the_same_rows(monkeypatch, capsys):
    biased_teacher([40] * 5, val=20)
    options = {"balance": "auto", "align": "auto", "top_share": 0.5, "adaptive": True}
    made = nslabels.query("conf > 0.3", weight="conf", **options)
    redo = shlex.split(manifests.redo_command(manifests.identify(Store(), "manifest.lance")))
    before = snapshot()
    monkeypatch.setattr(sys, "argv", [*redo, "--explain"])
    commands.app(standalone_mode=False)
    assert capsys.readouterr().out == made.sql and snapshot() == before
    monkeypatch.setattr(sys, "argv", redo)
    commands.app(standalone_mode=False)
    assert rows("SELECT count(*), count(DISTINCT digest) FROM manifests") == [(2, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"align": "even"}, "--align must be one of"),
        ({"align": "labeled"}, "needs labelled images"),
        ({"top_share": 30}, "at most 1"),
        ({"top_share": 0.5, "balance": 10}, "Leave out --top-share"),
        ({"weight": "conf - 0.8"}, "negative, null or not finite for 5 images"),
        ({"weight": "prev_conf"}, "negative, null or not finite for 15 images"),
        ({"weight": "0"}, "0 for every image"),
        ({"weight": "random()"}, "random"),
        ({"weight": "1) AS w FROM pool; COPY pool TO 'x' --"}, "failed"),
        ({"weight": "(SELECT count(*) FROM read_text('secret.txt'))"}, "disabled|Permission"),
    ],
)
def test_bad_rules_write_nothing(options, message):
    graded()
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.query(**options)
    assert snapshot() == before


@pytest.mark.parametrize("before", ["same", "reordered", "removed", "top class only"])
def test_aligned_iterations_that_say_the_same_agree(before):
    add_tiny(range(100))
    probs = np.array([[p, 1 - p] for p in np.linspace(0.41, 0.99, 100)])
    if before == "reordered":
        store_iteration(range(100), probs[:, ::-1], ["b", "a"])
    else:
        store_iteration(range(100), probs, ["a", "b"], top_k=1 if before == "top class only" else 2)
    store_iteration(range(100), probs, ["a", "b"])
    if before == "removed":
        nslabels.gc(1, yes=True)
    agreeing = nslabels.query("label = prev_label AND flips = 0", align="equal", dry_run=True)
    assert agreeing.classes["candidates"].to_pylist() == [pytest.approx(50, abs=3)] * 2 and agreeing.candidates == 100


def test_alignment_counts_flips_between_the_aligned_labels():
    add_tiny(range(100))
    odds = np.exp(np.linspace(-2, 2, 100))
    swapped = np.concatenate([odds[-1:], odds[1:-1], odds[:1]])
    # The second teacher is the first with a bias to one class, and a real change of mind on two images.
    for each in (odds, 3 * swapped):
        store_iteration(range(100), np.stack([each, np.ones(100)], 1) / (each[:, None] + 1), ["a", "b"])
    assert nslabels.query("flips > 0").images > 20
    for changed in ("flips = 1", "label <> prev_label", "abs(conf - prev_conf) > 0.001 OR flips > 0"):
        nslabels.query(changed, align="equal")
        assert selected() == [0, 99]


def test_every_column_follows_the_aligned_probabilities(tmp_path):
    add_tiny(range(50))
    probs = np.random.default_rng(0).dirichlet([3, 1, 1], 50)
    paths = [f"tiny#{number}" for number in range(50)]
    (tmp_path / "classes.txt").write_text("a\nb\nc\n")
    nslabels.import_(pa.table({"path": paths, "probs": list(probs)}), classes="classes.txt")
    nslabels.query(align="equal")
    scaled = probs * rows("SELECT factors FROM manifests")[0][0]
    scaled /= scaled.sum(1, keepdims=True)
    ordered = np.sort(scaled)
    for column, expected in {
        "margin": ordered[:, 2] - ordered[:, 1],
        "entropy": -(scaled * np.log(scaled)).sum(1),
        "top_probs[3]": ordered[:, 0],
        "top_ids[3]": scaled.argmin(1),
    }.items():
        nslabels.query(align="equal", weight=column)
        assert np.allclose([weight for (weight,) in rows("SELECT weight FROM manifest")], expected, atol=1e-4), column


def test_adaptive_thresholds_go_by_the_aligned_masses():
    biased_teacher([40] * 5)
    nslabels.query(align="equal", adaptive=True)
    top_ids, top_probs = map(np.array, zip(*rows("SELECT top_ids, top_probs FROM latest ORDER BY id"), strict=True))
    probs = np.take_along_axis(top_probs, top_ids.argsort(1), 1) * rows("SELECT factors FROM manifests")[0][0]
    probs /= probs.sum(1, keepdims=True)
    thresholds = probs.max(1).mean() * probs.sum(0) / probs.sum(0).max()
    assert selected() == np.flatnonzero(probs.max(1) >= thresholds[probs.argmax(1)]).tolist()


def test_coverage_and_thresholds_count_the_teachers_confidences_and_not_peoples_labels(tmp_path):
    add_tiny(range(20))
    store_iteration(range(20), peaked([0, 1] * 10, [0.85] * 10 + [0.55] * 10, 2), NAMES[:2])
    before = nslabels.query(dry_run=True).thresholds
    (tmp_path / "fixes.csv").write_text("path,label\n" + "".join(f"tiny#{n},{'ab'[n % 2]}\n" for n in range(10, 18)))
    nslabels.correct("fixes.csv")
    assert nslabels.query(dry_run=True).thresholds == before
    nslabels.query(adaptive=True)  # counted as certain, they would lift the mean above 0.85
    assert selected() == list(range(18))
